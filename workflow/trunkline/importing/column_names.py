"""What other people's tables call a run's tokens, size, compute, loss and settings.

Each pattern is matched against a column's plain name, which is in lower case with underscores
between its words. Where a quantity has several patterns, the likeliest comes first.
"""

import re

from trunkline.importing.foreign import Foreign, plain_name
from trunkline.spec.settings import SETTING_COLUMNS
from trunkline.spec.suggestions import SYNONYMS

# What stands before a name, as in `throughput/total_tokens`.
ANY = r"(.+_)?"
TOKENS = (
    r"(n|num|total|train|training|trained|consumed)_tokens|tokens_(seen|trained)|token_count",
    ANY + r"((num|total|train|trained|consumed)_tokens|tokens_(seen|trained))",
)
# Patterns for a column's plain name, the likeliest first.
PATTERNS = {
    "tokens": (
        "tokens",
        TOKENS[0],
        "d",
        TOKENS[1],
        r"(train|throughput|config)_tokens|data(set)?_size",
    ),
    "loss": ("loss", "loss_mean", r"(.+_)?(val|valid|validation|eval|test)_loss", r".+_loss|l"),
    "params": (
        *("params", r"((n|num|total|model)_)?param(eter)?s|model_size", "n"),
        ANY + r"((n|num|total|model)_param(eter)?s|param(eter)?s?_count|model_size)",
        r"(non_?embed(ding)?|config|model)_param(eter)?s|params_(no|non)_embed(ding)?",
    ),
    "seed": ("seed", r".+_seed"),
}
FLOPS = (
    "flops",
    r"(total|train|training)_flops|compute",
    ANY + r"total_flops?|(training_)?flop|flops?_budget|c",
)
GIGAFLOPS = ANY + "total_gflops"
TUNED_NAMES = {name: name for name in SETTING_COLUMNS.values()} | {
    **dict.fromkeys(("peak_lr", "max_lr", "peak_learning_rate"), "lr"),
    **dict.fromkeys(("bs", "bsz", "batch", "batch_tokens", "tokens_per_batch"), "batch_size"),
    **{f"{kind}_batch_size": "batch_size" for kind in ("global", "total", "train")},
    **{word: name for word, name in SYNONYMS.items() if name in SETTING_COLUMNS},
}
# These are measured as a run goes, and are no settings of it.
MEASURED = ("train", "eval", "val", "optim", "throughput")


def setting_in(column: str) -> str | None:
    """Find our name for a column's setting, also behind a prefix such as `optimizer.`."""
    first, *rest = re.split(r"[/.]", column)
    behind = plain_name(rest[-1]) if rest and plain_name(first) not in MEASURED else None
    return TUNED_NAMES.get(plain_name(column)) or TUNED_NAMES.get(behind or "")


def columns_like(table: Foreign, patterns: tuple[str, ...]) -> list[str]:
    names = {column: plain_name(column) for column in table.cells.columns}
    return [column for p in patterns for column, name in names.items() if re.fullmatch(p, name)]
