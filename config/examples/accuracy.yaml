# A fine-tune whose learning rate is chosen by accuracy. The task is to name the highest of four digits.
# It needs no network, and takes about a minute on two cores.
demonstration: true

evaluations:
  dev: {files: config/examples/pipeline/dev.jsonl, metric: generate, max_new_tokens: 3}
  test: {files: config/examples/pipeline/test.jsonl, metric: generate, max_new_tokens: 3}

finetune:
  model: {layers: 2, width: 32, heads: 2, ffn_width: 96} # or {hub: NAME}, or {folder: PATH}
  data: {files: config/examples/pipeline/rows.jsonl}
  max_length: 64
  batch_size: 16
  steps: 200
  gradient_checkpointing: false
  grid: {lr: [3e-4, 3e-3, 3e-2]}
  choose_by: dev
