"""What an error says of a key that the study file does not have at that place.

A key is suggested only if it means what the user wrote: it is that word with a slip in it, or our
name for another tool's. Where another key does the job in another way, the error says how.
"""

from collections.abc import Iterable

from trunkline.base.spelling import misspelt

# Other tools' names for our keys. Those of settings are also read in the columns of a table.
SYNONYMS = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "path": "files",
    "max_grad_norm": "clip",
    "hidden_size": "width",
    "seq_len": "context",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "lr_scheduler_type": "schedule",
    "warmup_ratio": "warmup_percent",
    "gradient_accumulation_steps": "accumulation",
    "world_size": "ranks",
    "peft": "lora",
    "r": "rank",
    "lora_alpha": "alpha",
    "target_modules": "targets",
}
# These are only suggested.
FURTHER_SYNONYMS = {
    "filter": "where",
    "dataset": "data",
    **dict.fromkeys(("eval", "evals"), "evaluations"),
    **dict.fromkeys(("num_layers", "num_hidden_layers", "n_layer", "depth"), "layers"),
    **dict.fromkeys(("num_heads", "num_attention_heads", "n_head"), "heads"),
    **dict.fromkeys(("d_model", "n_embd", "dim"), "width"),
    **dict.fromkeys(("block_size", "context_length"), "context"),
    "num_key_value_heads": "kv_heads",
    "intermediate_size": "ffn_width",
    "hidden_act": "activation",
    "rope_theta": "rope_base",
    "grad_clip": "clip",
    "epsilon": "eps",
}
# For a word, by a key that tells where it stands: what does its job there.
INSTEAD = {
    "warmup_percent": {
        "warmup_steps": 'Give the warm-up in steps, as "warmup_steps".',
        "horizons": 'Give the warm-up in steps, as "warmup_steps" under "schedule".',
    },
    "warmup_steps": {
        "warmup_percent": 'Give the warm-up as a part of all steps, as "warmup_percent".',
        "horizons": 'It goes under "schedule".',
    },
    "weights": dict.fromkeys(("mixes", "slow_weight"), 'The weights of corpora go under "mixes".'),
    "steps": {"horizons": 'The length of a run is given under "horizons".'},
    "epochs": {"horizons": 'Give "horizons" in tokens, and the corpus "max_tokens".'},
    "rank": {"lora": 'The rank of LoRA goes under "lora". "ranks" counts processes.'},
    "betas": {"beta1": 'Give "beta1" and "beta2".'},
    **{
        key: {"optimizer": 'It goes under "optimizer", or under "grid" to be tuned.'}
        for key in ("lr", "weight_decay", "clip", "beta1", "beta2", "eps")
    },
    **{
        key: {"horizons": 'It goes under "model".'}
        for key in ("layers", "width", "heads", "ffn_width", "context", "activation")
    },
}


def hint_for(key: str, known: Iterable[str]) -> str:
    keys, word = list(known), key.lower()
    meant = (SYNONYMS | FURTHER_SYNONYMS).get(word, word)
    hints = (hint for beside, hint in INSTEAD.get(meant, {}).items() if beside in keys)
    nearest = misspelt(meant, keys) or misspelt(key, keys)
    usual = f'Did you mean "{nearest}"?' if nearest else f"The keys here are {', '.join(keys)}."
    return usual if nearest == meant else next(hints, usual)
