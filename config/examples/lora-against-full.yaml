# LoRA against full fine-tuning of a real pretrained model, on a CPU. Each finds its own learning
# rate, and fresh seeds give the gap its interval. It needs the Hub and 5 GB of memory for each core.
#   snakemake --configfile config/examples/lora-against-full.yaml
demonstration: true
keep: {weights: winners}

finetune:
  model: {hub: HuggingFaceTB/SmolLM2-135M-Instruct}
  data: {builtin: python-stdlib, max_rows: 32, validation_fraction: 0.25}
  epochs: 1
  validations: 1
  batch_size: 2
  max_length: 128
  loss: chunked_nll
  gradient_checkpointing: false
  lines:
    full: {grid: {lr: [1e-4, 3e-4]}}
    lora: {lora: {rank: 8}, grid: {lr: [1e-3, 3e-3]}}
  baseline: full
  extend: [lr]
  seeds: [1]
  winner_seeds: [2, 3, 4]
