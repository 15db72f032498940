# Does the chunked loss train like the plain one, and what does it save? This needs no network, and
# takes about a minute on two cores.
demonstration: true

variants:
  base:
    data: {builtin: python-stdlib}
    tokenizer: {vocab_size: 4096, sample_bytes: 1_000_000}
    model: {architecture: llama, layers: 1, width: 32, heads: 2, ffn_width: 64}
    steps: 6
    max_length: 128
  arms:
    a: {loss: nll}
    b: {loss: chunked_nll}
  changes:
    baseline: {}
    packing: {packing: true}
    fsdp2: {ranks: 2, parallel: fsdp2}
