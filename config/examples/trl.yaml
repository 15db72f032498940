# A pair of trials of an outside program: TRL's GRPOTrainer. It needs `pip install trl` and the Hub:
#   snakemake --configfile config/examples/trl.yaml
demonstration: true

oom:
  base:
    command: >-
      {python} config/examples/trl_grpo.py --model {model} --release {release} --seed {seed}
      --steps {steps} --full-length {full_length} --micro-batch {micro_batch}
      --cache-tokens {cache_tokens}
    settings: {model: HuggingFaceTB/SmolLM2-135M-Instruct, micro_batch: 4, cache_tokens: 1024}
    hub_models: ["{model}"]
    libraries: [trl]
    cap_mib: 3000
    timeout_seconds: 900
    model_family: SmolLM2-135M-Instruct
    dataset: sums
  threads: 2
