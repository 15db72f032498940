"""How a fine-tune's keys become the config of one of TRL's trainers. None of this imports TRL.

A field of that config has one of three owners. Some have a key of ours, to which `options` hands
them on. Some decide where and when things are written, and are Trunkline's. The rest are the
user's.
"""

import re
from typing import Any

from trunkline.spec.recipes import FinetuneRecipe

# The module and the prefix of each objective's trainer and config.
TRAINERS = {"dpo": "trl:DPO", "kto": "trl:KTO", "grpo": "trl:GRPO"}
# TRL's default, since ours for plain fine-tuning is far too high for these.
USUAL_LR = 1e-6
REWARDS = ("exact_match",)
# The fields that have a key of ours, with its dotted name.
OUR_KEYS = {
    "learning_rate": "optimizer.lr",
    "adam_beta1": "optimizer.beta1",
    "adam_beta2": "optimizer.beta2",
    "adam_epsilon": "optimizer.eps",
    "weight_decay": "optimizer.weight_decay",
    "max_grad_norm": "optimizer.clip",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulation",
    "gradient_checkpointing": "gradient_checkpointing",
    "max_length": "max_length",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
}
# The fields that are Trunkline's, with the key that does their job if one does.
TRUNKLINES = {
    "seed": "seed",
    "bf16|fp16": "precision",
    "use_cpu": "device",
    "save_.*": "checkpoint_seconds",
    "eval_(strategy|steps|on_start|delay)|do_.*": "validations",
    "report_to": "tensorboard",
    "deepspeed|fsdp.*|local_rank|ddp_backend|parallelism_config": "ranks",
    "output_dir|logging_.*|push_to_hub|.*hub_.*|resume_from_checkpoint|ignore_data_skip": "",
    "load_best_model_at_end|trust_remote_code|auto_find_batch_size|enable_jit_checkpoint": "",
}


def refuse_ours(field: str) -> None:
    for pattern, key in TRUNKLINES.items():
        if re.fullmatch(pattern, field):
            other = f' The study\'s key for it is "{key}".' if key else ""
            raise ValueError(f'Trunkline itself sets "{field}" in TRL\'s config.{other}')


def config_of(recipe: FinetuneRecipe) -> dict[str, Any]:
    """Give the fields of the config that decide a run's result."""
    assert recipe.trl
    config: dict[str, Any] = {}
    for field, key in OUR_KEYS.items():
        owner, _, name = key.rpartition(".")
        config[field] = getattr(recipe.optimizer if owner else recipe, name)
    del config["num_train_epochs" if recipe.epochs is None else "max_steps"]
    if recipe.trl.objective == "grpo":
        del config["max_length"]
    schedule, kind = recipe.schedule, recipe.schedule.kind
    # Below 1, it is a share of the steps.
    config["warmup_steps"] = schedule.warmup_steps or min(schedule.warmup_percent / 100, 1 - 1e-9)
    config["lr_scheduler_type"] = "constant_with_warmup" if kind == "constant" else kind
    config["per_device_eval_batch_size"] = recipe.batch_size
    config |= {"seed": recipe.seed, "bf16": recipe.precision == "bf16"}
    if not recipe.dropout:
        config["disable_dropout"] = True
    return config | recipe.trl.options
