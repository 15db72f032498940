# A model that has learnt code is continued on prose, with and without replay of the code. It needs
# no network, and takes some minutes on two cores. docs/data.md walks through it.
demonstration: true

evaluations:
  code: {corpus: code}
  prose: {corpus: prose}

stages:
  first:
    horizon:
      data: {builtin: python-code}
      model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 64}
      horizons: {tokens: [1.2M]}
      grid: {lr: [0.01]}
      seeds: [1]
      winner_seeds: [2, 3, 4]

horizon:
  # For a published model, write {hub: NAME, context: 1024}.
  model: {stage: first, context: 64}
  corpora:
    code: {builtin: python-code}
    prose: {builtin: python-prose, validation_fraction: 0.05}
  mixes:
    plain: {weights: {prose: 1}}
    replay: {weights: {prose: 3, code: 1}}
  baseline: plain
  horizons: {tokens: [150k, 300k, 600k]}
  grid: {lr: [0.003, 0.01, 0.03]}
  choose_by: prose
