# Muon, SOAP and schedule-free AdamW against AdamW, each with five rates to choose from. It needs
# the `optimizers` extra and no network, and takes a few minutes on two cores. docs/comparing.md
# walks through it.
demonstration: true

horizon:
  data: {builtin: python-stdlib}
  tokenizer: {vocab_size: 512}
  evaluation_tokens: 20k
  model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 64}
  horizons: {tokens: [50k, 100k, 200k, 400k]}
  optimizers: {adamw: , muon: , soap: , schedule_free: }
  baseline: adamw
  grid: {lr: [0.003, 0.01, 0.03, 0.09, 0.27]}
  seeds: [1]
  winner_seeds: [2, 3, 4] # Gaps and speed-ups are taken on these alone.
