# The six published configurations of RLVRAMBench, as verl commands for two 40 GB cards.
# NOT RUN BY US. They were written from the source's settings and verl's documented keys, and
# Trunkline has only planned them. They need an environment with verl and vLLM, and each dataset as
# data/NAME/{train,test}.parquet from verl's examples/data_preprocess.
device: cuda
hardware: a100-40gb

oom:
  base:
    # python: verl-env/bin/python
    ranks: 2
    steps: 1
    timeout_seconds: 3600
    sources: ["data/{dataset}/*.parquet"]
    # verl prints its metrics only as a step ends, so all that its log can tell apart is start-up.
    # For every phase, have its trainer write to the marker file: see docs/oom.md.
    phases: {training: Training Progress}
    hub_models: ["{model}"]
    # Slurm sets ROCR_VISIBLE_DEVICES beside CUDA's own, which verl refuses. And Ray would count all
    # of a node's CPUs, so `cpus` is the job's: ranks times threads.
    command: >-
      env -u ROCR_VISIBLE_DEVICES
      {python} -m verl.trainer.main_ppo
      algorithm.adv_estimator=grpo
      data.train_files=data/{dataset}/train.parquet
      data.val_files=data/{dataset}/test.parquet
      data.train_batch_size={prompts}
      data.max_prompt_length={prompt_length}
      data.max_response_length={response_length}
      data.filter_overlong_prompts=true
      ++data.seed={seed}
      actor_rollout_ref.model.path={model}
      actor_rollout_ref.model.lora_rank=64
      actor_rollout_ref.model.lora_alpha=32
      actor_rollout_ref.model.enable_gradient_checkpointing=true
      actor_rollout_ref.actor.optim.lr=3e-6
      actor_rollout_ref.actor.ppo_mini_batch_size={prompts}
      actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu={actor_micro_batch}
      actor_rollout_ref.actor.use_kl_loss=true
      actor_rollout_ref.actor.kl_loss_coef=0.001
      actor_rollout_ref.actor.kl_loss_type=low_var_kl
      actor_rollout_ref.actor.fsdp_config.param_offload={param_offload}
      actor_rollout_ref.actor.fsdp_config.optimizer_offload=false
      actor_rollout_ref.rollout.name=vllm
      actor_rollout_ref.rollout.load_format=safetensors
      actor_rollout_ref.rollout.n={samples}
      actor_rollout_ref.rollout.tensor_model_parallel_size=1
      actor_rollout_ref.rollout.gpu_memory_utilization={engine_fraction}
      actor_rollout_ref.rollout.max_num_seqs={max_sequences}
      actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu={old_micro_batch}
      actor_rollout_ref.rollout.free_cache_engine={release}
      actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu={reference_micro_batch}
      trainer.n_gpus_per_node={ranks}
      trainer.nnodes=1
      ray_kwargs.ray_init.num_cpus={cpus}
      trainer.total_training_steps={steps}
      trainer.val_before_train=false
      trainer.test_freq=-1
      trainer.save_freq=-1
      trainer.resume_mode=disable
      trainer.logger=[console]
    settings:
      {actor_micro_batch: 16, old_micro_batch: 8, reference_micro_batch: 8, param_offload: false,
       cpus: 16}
    risk_tier: near_boundary
  configurations:
    1.5b-gsm8k:
      settings:
        {model: Qwen/Qwen2.5-1.5B-Instruct, dataset: gsm8k, engine_fraction: 0.7, max_sequences: 64,
         samples: 2, prompts: 32, prompt_length: 1024, response_length: 2048}
    1.5b-math:
      settings:
        {model: Qwen/Qwen2.5-1.5B-Instruct, dataset: math, engine_fraction: 0.7, max_sequences: 128,
         samples: 2, prompts: 64, prompt_length: 512, response_length: 512}
    3b-gsm8k:
      settings:
        {model: Qwen/Qwen2.5-3B-Instruct, dataset: gsm8k, engine_fraction: 0.65, max_sequences: 256,
         samples: 5, prompts: 128, prompt_length: 256, response_length: 1024}
    3b-gsm8k-safe:
      settings:
        {model: Qwen/Qwen2.5-3B-Instruct, dataset: gsm8k, engine_fraction: 0.3, max_sequences: 64,
         samples: 2, prompts: 32, prompt_length: 1024, response_length: 2048,
         actor_micro_batch: 1, old_micro_batch: 4, reference_micro_batch: 4, param_offload: true}
      risk_tier: safe_margin
    3b-math:
      settings:
        {model: Qwen/Qwen2.5-3B-Instruct, dataset: math, engine_fraction: 0.65, max_sequences: 256,
         samples: 5, prompts: 128, prompt_length: 1792, response_length: 1024}
    3b-math-safe:
      settings:
        {model: Qwen/Qwen2.5-3B-Instruct, dataset: math, engine_fraction: 0.35, max_sequences: 256,
         samples: 5, prompts: 128, prompt_length: 1792, response_length: 1024,
         actor_micro_batch: 2, param_offload: true}
      risk_tier: safe_margin
  seeds: [81, 82, 83]
  threads: 8
