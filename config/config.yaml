# The default study: a pretraining sweep, variants of a fine-tune and OOM trials. It is sized for a
# laptop's CPU, and needs no network.
# config/README.md describes every key, and docs/own-study.md walks through a study of your own.
store: results/store
device: cpu
hardware: cpu
demonstration: true # the summary then says that this is one; remove it from a study of your own
published: true # also draw the published results

# How does the best loss fall as the token budget grows?
horizon:
  data: {builtin: python-stdlib} # or {files: [corpus.jsonl]}
  tokenizer: {vocab_size: 512}
  model: {layers: 2, width: 24, heads: 2, ffn_width: 64, context: 64}
  batch_size: 16
  schedule: {warmup_steps: 20, decay_percent: 10}
  methods: [sync, awc8] # synchronous, and eight workers that average with one peer a step
  horizons: [4, 8, 16, 24, 32] # tokens per parameter: a fifth of the published ones
  grid:
    lr: [0.0025, 0.005, 0.01, 0.02, 0.04]
  seeds: [42, 43]
  prune: none

# Does the chunked loss train like the plain one, and what does it save?
variants:
  base:
    data: {builtin: python-stdlib}
    tokenizer: {vocab_size: 8192}
    model: {architecture: llama, layers: 2, width: 64, heads: 4, ffn_width: 176}
    steps: 12
    batch_size: 8
    max_length: 128
    optimizer: {lr: 0.003}
  arms:
    a: {loss: nll}
    b: {loss: chunked_nll}
  changes:
    baseline: {}
    gaccum: {accumulation: 4}
    packing: {packing: true}
    long-seq: {max_length: 384}
    untied-emb: {untie_head: true}
    no-gc: {gradient_checkpointing: false}
  seeds: [42]

# Does releasing the rollout engine's memory let a GRPO step fit?
oom:
  base:
    model: {layers: 4, width: 192, heads: 4, ffn_width: 512}
    task: {builtin: arithmetic, largest: 4}
    steps: 2
    prompts: 8
    samples: 4
    response_length: 40
    engine_fraction: 0.5
    cap_mib: 128
  configurations:
    micro-batch-2: {actor_micro_batch: 2}
    micro-batch-16: {actor_micro_batch: 16}
    long-responses: {actor_micro_batch: 32, response_length: 64}
  seeds: [42, 43]
