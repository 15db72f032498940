# A sweep that is trained by a program of your own, here the Transformers Trainer, on a CPU:
#   trunkline check --configfile config/examples/hf-trainer.yaml
#   snakemake --configfile config/examples/hf-trainer.yaml
demonstration: true

horizon:
  trainer: {command: "{python} config/examples/hf_trainer.py"}
  data: {builtin: python-stdlib}
  tokenizer: {vocab_size: 320, sample_bytes: 500_000}
  model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 32}
  schedule: {warmup_steps: 10}
  evaluation_tokens: 50k
  horizons: [2, 4, 8, 16]
  grid: {lr: [0.0025, 0.005, 0.01, 0.02, 0.04]}
