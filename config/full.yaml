# The published studies at their own scale. They need GPUs, the Hub, and the data extra.
# See what they cost first, and name a target to run only one of them:
#   trunkline plan --configfile config/full.yaml
device: cuda
hardware: gpu # name your card, such as h100
keep: {weights: winners, states: last} # every fork of every trunk would take over 1 TB
published: true

# A 20M-parameter Llama on C4, from the WSD study of WangZesen/tiny-llm.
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
  prune: lr_ceiling # the source's rule; `prune: model` needs a sixth of the tokens

# The chunked loss, from TRL's pull requests 5575 and 5676. The batch, the decay, the clip, and most
# variants' settings are inferred from the runs' names and TRL's defaults.
variants:
  base:
    model: {hub: Qwen/Qwen3-1.7B, revision: 70d244cc86ccca08cf5af4e1e306ecf908b1ad5e}
    data: {hub: trl-lib/Capybara, revision: e235e846458bff3398a88aed812347f7f0756520}
    steps: 100
    batch_size: 8
    max_length: 1024
    precision: bf16
    loss_chunk: 2048
    optimizer: {lr: 2e-5}
  changes:
    baseline: {}
    gaccum: {accumulation: 8}
    packing: {packing: true}
    long-seq: {max_length: 2048} # the source's length is unknown
    # Torch's own build of FlashAttention-2. With the flash-attn package, use flash_attention_2.
    flash-attn2: {attention: flash}
    untied-emb: {untie_head: true}
    fp32: {precision: fp32}
    no-gc: {gradient_checkpointing: false}
    ddp4: {ranks: 4}
    fsdp2: {ranks: 4, parallel: fsdp2}
    fsdp2-noreshard: {ranks: 4, parallel: fsdp2, reshard: false}
    fsdp2-accelerate-1.14:
      ranks: 4
      parallel: fsdp2
      libraries: [accelerate] # the table then says which version this really is
      # python: upgraded/bin/python
    ulysses: {ranks: 4, ulysses: 4}
    peft: {lora: &lora {rank: 16, alpha: 32, targets: [q_proj, k_proj, v_proj, o_proj]}}
    peft-2048: {lora: *lora, max_length: 2048}
    peft-4096: {lora: *lora, max_length: 4096}
    peft-8192: {lora: *lora, max_length: 8192}
  longest: {changes: [baseline, peft], step: 512}
  threads: 4

# The 18 pairs of RLVRAMBench, on Trunkline's own engine. config/examples/verl.yaml has them for
# verl and vLLM, which the source ran. It does not name LoRA's targets, so these are verl's default.
oom:
  base:
    model: {hub: Qwen/Qwen2.5-1.5B-Instruct, revision: 989aa7980e4cf806f80c7fef2b1adb7bc71aa306}
    task: {hub: openai/gsm8k, subset: main, revision: 740312add88f781978c0658806c59bc2815b9866}
    lora:
      rank: 64
      alpha: 32
      targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
    optimizer: {lr: 3e-6}
    kl: 0.001
    gradient_checkpointing: true
    precision: bf16
    ranks: 2
    steps: 1
    cap_mib: 38912 # what a 40 GB A100 leaves beside the driver and NCCL
    actor_micro_batch: 16
    old_micro_batch: 8
    reference_micro_batch: 8
    risk_tier: near_boundary
  configurations:
    1.5b-gsm8k:
      <<: &long {samples: 2, prompt_length: 1024, response_length: 2048, prompts: 32, max_sequences: 64}
      engine_fraction: 0.7
    1.5b-math:
      task: &math
        hub: DigitalLearningGmbH/MATH-lighteval
        revision: 0530c78699ea5e8eb5530600900e1f328b48acad
      <<: {samples: 2, prompt_length: 512, response_length: 512, prompts: 64, max_sequences: 128}
      engine_fraction: 0.7
    3b-gsm8k:
      model: &large {hub: Qwen/Qwen2.5-3B-Instruct, revision: aa8e72537993ba99e69dfaafa59ed015b17504d1}
      <<: &many {samples: 5, response_length: 1024, prompts: 128, max_sequences: 256}
      prompt_length: 256
      engine_fraction: 0.65
    3b-gsm8k-safe:
      <<: *long
      model: *large
      actor_micro_batch: 1
      old_micro_batch: 4
      reference_micro_batch: 4
      engine_fraction: 0.3
      param_offload: true
      risk_tier: safe_margin
    3b-math: {<<: *many, model: *large, task: *math, prompt_length: 1792, engine_fraction: 0.65}
    3b-math-safe:
      <<: *many
      model: *large
      task: *math
      prompt_length: 1792
      actor_micro_batch: 2
      engine_fraction: 0.35
      param_offload: true
      risk_tier: safe_margin
  seeds: [81, 82, 83]
  threads: 4
