# A tied head against an untied one with QK-norm, at four sizes and three budgets of compute. One
# trunk for each size serves every budget. It needs no network, and takes a few minutes on two
# cores. docs/comparing.md walks through it.
demonstration: true

horizon:
  data: {builtin: python-stdlib}
  tokenizer: {vocab_size: 512}
  evaluation_tokens: 20k
  model: {layers: 1, heads: 2, context: 64, parametrization: mup, base_width: 16}
  models:
    w8: {width: 8, ffn_width: 24}
    w16: {width: 16, ffn_width: 48}
    w24: {width: 24, ffn_width: 72}
    w40: {width: 40, ffn_width: 120}
  architectures:
    plain:
    untied: {untie_head: true, qk_norm: true}
  baseline: plain
  horizons: {flops: [1e10, 2e10, 4e10]}
  grid: {lr: [0.003, 0.01, 0.03, 0.09, 0.27]}
  seeds: [1]
  winner_seeds: [2, 3]
