# How much memory does GRPO need, and which settings fit under a cap? This runs both searches on the
# tiny study's model, with no network. docs/oom.md explains them.
#   snakemake --configfile config/examples/oom-searches.yaml
demonstration: true

oom:
  base:
    model: {layers: 2, width: 128, heads: 4, ffn_width: 352}
    response_length: 32
    actor_micro_batch: 32
    cap_mib: 48
  boundary: {} # how much memory does each arm need?
  search: # which settings fit into 48 MiB, and which is fastest?
    settings:
      actor_micro_batch: [2, 8, 32]
      engine_fraction: [0.3, 0.6, 0.8]
      release: [true, false]
