# Pretraining, SFT, DPO and GRPO in one study, on a toy task: to name the highest of four
# digits. It needs the extra `trl` and no network, and takes some minutes on two cores. docs/post-training.md walks
# through it.
#   snakemake --configfile config/examples/pipeline.yaml
demonstration: true

evaluations:
  dev: {files: config/examples/pipeline/dev.jsonl, metric: generate, max_new_tokens: 3}
  test: {files: config/examples/pipeline/test.jsonl, metric: generate, max_new_tokens: 3}

horizon:
  data: {files: config/examples/pipeline/text.jsonl, allow_repeats: true}
  model: {layers: 2, width: 48, heads: 4, ffn_width: 128, context: 32}
  schedule: {warmup_steps: 20}
  batch_size: 16
  horizons: {tokens: [1M]}
  grid: {lr: [0.005]}
  seeds: [1, 2, 3]

finetune:
  model: {stage: horizon}
  data: {files: config/examples/pipeline/demonstrations.jsonl}
  max_length: 32
  gradient_checkpointing: false
  batch_size: 16
  steps: 800
  optimizer: {lr: 0.001}

stages:
  dpo:
    finetune:
      model: {stage: finetune}
      objective: dpo
      data: {files: config/examples/pipeline/pairs.jsonl}
      max_length: 32
      gradient_checkpointing: false
      batch_size: 16
      steps: 10
      optimizer: {lr: 5e-5}
      grid: {beta: [0.1, 5]}
      choose_by: dev
  grpo:
    finetune:
      model: {stage: dpo}
      objective: grpo
      reward: exact_match
      data: {files: config/examples/pipeline/prompts.jsonl}
      options: {num_generations: 8, max_completion_length: 3}
      max_length: 32
      gradient_checkpointing: false
      batch_size: 64
      steps: 60
      optimizer: {lr: 3e-4}
