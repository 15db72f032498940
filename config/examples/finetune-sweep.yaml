# A sweep of lr against LoRA rank on a real pretrained model, on a CPU. It needs the Hub and 4 GB of
# memory for each core. docs/finetuning.md walks through it.
#   snakemake --configfile config/examples/finetune-sweep.yaml
demonstration: true

evaluations:
  # Text of another kind than the rows, to see what the model forgets.
  prose: {builtin: python-prose, limit: 16}

finetune:
  model: {hub: HuggingFaceTB/SmolLM2-135M-Instruct}
  data: {builtin: python-stdlib, max_rows: 48, validation_fraction: 0.25}
  epochs: 2
  schedule: {kind: cosine, warmup_percent: 10}
  validations: 4
  batch_size: 2
  max_length: 160
  loss: chunked_nll
  gradient_checkpointing: false
  # Each rank finds its own best rate.
  lines:
    rank-4: {lora: {rank: 4}}
    rank-16: {lora: {rank: 16}}
  grid:
    lr: [2e-4, 1e-3, 5e-3]
