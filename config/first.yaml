# Does Muon need fewer tokens than AdamW? This takes under two minutes on two cores.
# `make` runs it first.
results: results/first
demonstration: true

horizon:
  data: {builtin: python-stdlib} # or {files: corpus.txt}
  model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 64}
  evaluation_tokens: 20k
  horizons: {tokens: [100k, 200k]}
  optimizers: {adamw: , muon: }
  grid: {lr: [0.001, 0.003, 0.01, 0.03, 0.1]}
  seeds: [1]
  winner_seeds: [2, 3, 4]
