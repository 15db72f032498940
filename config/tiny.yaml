# The default study's three sections, made small enough to run in about three minutes. It shows that
# an install works, and the tests run it.
demonstration: true
published: true

horizon:
  data: {builtin: python-stdlib}
  tokenizer: {vocab_size: 320, sample_bytes: 500_000}
  model: {layers: 1, width: 16, heads: 2, ffn_width: 48, context: 32}
  schedule: {warmup_steps: 10}
  horizons: [5, 10, 20, 40]
  grid:
    lr: [0.003, 0.01, 0.03, 0.1]
  seeds: [42]

variants:
  base:
    data: {builtin: python-stdlib}
    tokenizer: {vocab_size: 4096, sample_bytes: 1_000_000}
    model: {architecture: llama, layers: 1, width: 32, heads: 2, ffn_width: 64}
    steps: 6
    max_length: 128
    optimizer: {lr: 0.003}
  changes:
    baseline: {}
    packing: {packing: true, accumulation: 2}

oom:
  base:
    model: {layers: 2, width: 128, heads: 4, ffn_width: 352}
    response_length: 32
    engine_fraction: 0.5
    cap_mib: 48
  configurations:
    micro-batch-2: {actor_micro_batch: 2}
    micro-batch-32: {actor_micro_batch: 32}
