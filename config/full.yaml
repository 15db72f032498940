# The published sweep: a 20M-parameter Llama on C4, from the WSD study of WangZesen/tiny-llm.
# It needs GPUs, the Hub, and the data extra. See what it costs first:
#   trunkline plan --configfile config/full.yaml
device: cuda
hardware: gpu # name your card
keep: {weights: winners, states: last} # every fork of every trunk would take over 1 TB
published: true

horizon:
  data:
    hub: allenai/c4
    subset: en
    revision: 1588ec454efa1a09f29cd18ddd04fe05fc8653a2
    validation_split: validation
  tokenizer:
    hub: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
    revision: 59f6f375b26bde864a6ca194a9a3044570490064
    vocab_size: 32000
  model: {layers: 8, width: 320, heads: 5, ffn_width: 896, context: 1024}
  batch_size: 128 # 131,072 tokens a step
  micro_batch: 64
  loss_chunk: 8192
  precision: bf16
  compile: true
  threads: 4
  optimizer: {eps: 1e-8, weight_decay: 0.1, clip: 1.0}
  schedule: {warmup_steps: 312, decay_percent: 10}
  methods:
    sync:
    awc8:
      grid: {lr: [0.002, 0.003, 0.004, 0.006, 0.008, 0.01]}
  horizons: [20, 40, 80, 120, 160]
  grid:
    lr: [0.002, 0.003, 0.004, 0.006, 0.008]
    beta1: [0.9, 0.95]
    beta2: [0.9, 0.98, 0.999]
  seeds: [42, 43, 44]
  prune: lr_ceiling # the source's rule; race takes a quarter of its tokens
