# AdamW against an optimizer of your own, over horizons, on a CPU. See docs/own-code.md.
#   snakemake --configfile config/examples/muon.yaml
demonstration: true

horizon:
  data: {builtin: python-stdlib}
  tokenizer: {vocab_size: 320, sample_bytes: 500_000}
  model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 32}
  schedule: {warmup_steps: 10}
  evaluation_tokens: 50k
  horizons: [2, 4, 8, 16]
  grid: {lr: [0.0025, 0.005, 0.01, 0.02, 0.04, 0.08]}
  optimizers:
    adamw:
    muon:
      function: config.examples.muon:muon # the file config/examples/muon.py
      options: {momentum: 0.95} # or under grid, to tune it
