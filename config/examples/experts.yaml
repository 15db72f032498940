# A dense model against a mixture of experts at equal FLOPs, both as Transformers builds them. It
# needs no network, and takes some minutes on two cores. docs/comparing.md walks through it.
demonstration: true

horizon:
  data: {builtin: python-stdlib}
  model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 64}
  architectures:
    dense: {architecture: qwen3}
    sparse:
      architecture: qwen3_moe
      config:
        num_experts: 8
        num_experts_per_tok: 2
        moe_intermediate_size: 48
        norm_topk_prob: true
        router_aux_loss_coef: 0.01
  baseline: dense
  horizons: {flops: [4e10, 8e10, 1.6e11]}
  grid: {lr: [0.003, 0.01, 0.03]}
  extend: [lr]
  seeds: [1]
  winner_seeds: [2, 3, 4]
  evaluation_tokens: 50k
  metrics: "config.examples.expert_load:load"
