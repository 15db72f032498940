# Code against prose, a blend of both, and code that is annealed on prose. It needs no network, and
# takes a few minutes on two cores. docs/data.md walks through it.
demonstration: true

evaluations:
  code: {corpus: code}
  prose: {corpus: prose}
  # The pairs of sentences in this file were written and labelled by a language model.
  word order: {files: config/examples/word-order.jsonl, metric: multiple_choice}

horizon:
  corpora:
    code: {builtin: python-code}
    prose: {builtin: python-prose, validation_fraction: 0.05}
  mixes:
    code: {weights: {code: 1}}
    prose: {weights: {prose: 1}}
    blend: {weights: {code: 7, prose: 3}}
    anneal: {weights: {code: 1}, decay_weights: {code: 1, prose: 1}}
  model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 64}
  horizons: {tokens: [300k, 600k, 1.2M]}
  grid: {lr: [0.001, 0.003, 0.01]}
  seeds: [1]
  winner_seeds: [2, 3, 4]
  choose_by: prose
