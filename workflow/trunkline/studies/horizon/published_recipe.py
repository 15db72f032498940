"""The recipe of the published sweep, as far as it decides a loss by more than rounding.

A run that has exactly these fields, beside the free ones, is marked `published_recipe` in the table
of runs, so that it can be set beside the published results.
"""

from typing import Any

from trunkline.spec.base import leaves

PARAMETERS = 20_403_520
# On one GH200.
TOKENS_PER_SECOND = {"sync": 1.745e6, "awc8": 1.522e6}
RECIPE = {
    "model": {"layers": 8, "width": 320, "heads": 5, "ffn_width": 896, "context": 1024},
    "vocab_size": 32_000,
    "data": {
        "corpus": {
            "hub": "allenai/c4",
            "revision": "1588ec454efa1a09f29cd18ddd04fe05fc8653a2",
            "subset": "en",
            "split": "train",
            "text_field": "text",
            "validation_split": "validation",
            "validation_documents": None,
        },
        "tokenizer": {
            "hub": "TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T",
            "revision": "59f6f375b26bde864a6ca194a9a3044570490064",
        },
    },
    "optimizer": {"eps": 1e-8, "weight_decay": 0.1, "clip": 1.0},
    "schedule": {"warmup_steps": 312, "decay_percent": 10},
    "batch_size": 128,
    "precision": "bf16",
}
# The fields that the published sweep varied, and those that change a loss only by rounding.
FREE_FIELDS = {
    *("method", "horizon", "seed", "optimizer.lr", "optimizer.beta1", "optimizer.beta2"),
    *("micro_batch", "loss", "loss_chunk", "device", "deterministic", "world_size", "compile"),
    *("kind", "numerics", "data.kind", "data.numerics", "parameters"),
}
FIXED_FIELDS = leaves(RECIPE)


def is_published(recipe: dict[str, Any]) -> bool:
    """Say whether a recipe is one of the published sweep's. With an unknown field it is not."""
    fields = {name: value for name, value in leaves(recipe).items() if name not in FREE_FIELDS}
    return fields == FIXED_FIELDS
