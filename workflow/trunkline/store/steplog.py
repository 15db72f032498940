"""The figures of each step of a fine-tune, and the stored result that they make.

A run appends each `Step` as a line of JSON, which its job and the dashboards follow. In the record,
each figure becomes a list. The other functions work on such a result: they find its best validation
loss, cut it short for a run that stops early, or restate it as `train_stats.json`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from trunkline.spec.recipes import FinetuneRecipe
from trunkline.store.store import Record, Store

FILE = "steps.jsonl"
# A row of this many times the median length is taken for the cause of a lack of memory.
RARE_LENGTH = 2
# A step's fields, and the names of their lists in a stored result.
SERIES = {
    "loss": "losses",
    "grad_norm": "grad_norms",
    "seconds": "step_seconds",
    "lr": "lrs",
    "tokens": "step_tokens",
    "token_accuracy": "token_accuracies",
    "tokens_per_second": "step_tokens_per_second",
    "memory_mib": "step_memory_mib",
    "power_watts": "step_power_watts",
}


@dataclass(frozen=True)
class Step:
    """One step's figures. Over the ranks, tokens and power are sums, and memory is the largest."""

    step: int = 0
    loss: float | None = None
    grad_norm: float | None = None
    lr: float = 0.0
    tokens: int = 0
    token_accuracy: float | None = None
    seconds: float = 0.0
    tokens_per_second: float = 0.0
    memory_mib: float = 0.0
    power_watts: float | None = None
    # Only after the steps that are validated.
    val_loss: float | None = None
    # What a mixture of experts has added to the loss that it is trained on.
    aux_loss: float | None = None

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """Make a step with None for each figure that is not finite, since JSON has no NaN."""
        known: dict[str, Any] = {k: v if math.isfinite(v) else None for k, v in fields.items()}
        return cls(**known)

    @property
    def diverged(self) -> bool:
        return self.loss is None or self.grad_norm is None


def describe(step: Step) -> str:
    forms = {
        "loss": "loss {:.4f}",
        "val_loss": "validation {:.4f}",
        "grad_norm": "norm {:.3g}",
        "lr": "lr {:.3g}",
        "tokens": "{:,} tokens",
        "token_accuracy": "accuracy {:.3f}",
        "tokens_per_second": "{:,.0f} tokens/s",
        "memory_mib": "{:,.0f} MiB",
        "power_watts": "{:,.0f} W",
    }
    values = {name: value for name, value in vars(step).items() if value is not None}
    return "  ".join(form.format(values[name]) for name, form in forms.items() if name in values)


def as_result(steps: Sequence[Step]) -> dict[str, Any]:
    """Convert steps to a stored result: a status, and a list for each of `SERIES`."""
    series = {key: [getattr(step, name) for step in steps] for name, key in SERIES.items()}
    result = {"status": "diverged" if steps and steps[-1].diverged else "completed", **series}
    added = [step.aux_loss for step in steps]
    return result | {"logged": {"aux_loss": added}} if any(added) else result


def long_row_words(step: int, row: Mapping[str, Any]) -> str:
    """Describe the longest row of a step that ran out of memory, and if it is the cause."""
    words = f"The longest row of step {step:,} has {row['tokens']:,} tokens ({row['place']})"
    times = row["tokens"] / row["usual_tokens"]
    if times < RARE_LENGTH:
        return f"{words}, and the usual one {row['usual_tokens']:,}."
    return (
        f"{words}, which is {times:.0f} times the usual {row['usual_tokens']:,}. "
        "A lower max_length would cut it to fit."
    )


class Validated(NamedTuple):
    loss: float
    step: int


def best_validation(validation: Mapping[str, Any]) -> Validated | None:
    """Find the first step with the lowest validation loss, leaving out the untrained step 0.

    Of a run that keeps the weights of its last step, as TRL and scripts do, only that one counts.
    """
    pairs = list(zip(validation["losses"], validation["steps"], strict=True))
    pairs = pairs[-1:] if validation.get("keeps_the_last") else pairs
    return min(
        (Validated(loss, step) for loss, step in pairs if step and loss is not None), default=None
    )


def validation_loss(result: Mapping[str, Any]) -> float:
    """Get a fine-tune's best validation loss, or NaN if it diverged or held nothing out."""
    is_known = result["status"] == "completed" and "validation" in result
    best = best_validation(result["validation"]) if is_known else None
    return best.loss if best else math.nan


def append(folder: Path, step: Step) -> None:
    with (folder / FILE).open("a") as file:
        file.write(json.dumps(vars(step)) + "\n")


def read(folder: Path, offset: int = 0) -> tuple[list[Step], int]:
    """Read the complete steps from the byte `offset` on, and the byte at which they end."""
    try:
        with (folder / FILE).open("rb") as file:
            file.seek(offset)
            *lines, _ = file.read().split(b"\n")
    except FileNotFoundError:
        return [], offset
    steps = [Step(**json.loads(line)) for line in lines]
    return steps, offset + sum(len(line) + 1 for line in lines)


# A fine-tune that stops on the way is the beginning of any longer one, and need not be trained.


def longer_run(store: Store, recipe: FinetuneRecipe) -> Record | None:
    """Find a stored run of the same fine-tune that has gone past this one's stop."""
    if not (recipe.stop_after and recipe.validations):
        return None
    for stop in (*range(recipe.stop_after + 1, recipe.validations), None):
        identity = recipe.model_copy(update={"stop_after": stop}).identity
        if store.has(identity):
            return store.read(identity)
    return None


def cut_short(result: dict[str, Any], recipe: FinetuneRecipe) -> dict[str, Any]:
    """Cut a longer run's result back to how it stood at this recipe's stop."""
    last = recipe.last_step(result["planned_steps"])
    if len(result["losses"]) <= last:
        return result
    count = sum(step <= last for step in result["validation"]["steps"])
    validation = {key: values[:count] for key, values in result["validation"].items()}
    series = {key: result[key][:last] for key in SERIES.values()}
    if "logged" in result:
        series["logged"] = {name: values[:last] for name, values in result["logged"].items()}
    return result | series | {"status": "completed", "validation": validation}


def train_stats(record: Record, base: str | None = None) -> dict[str, Any]:
    """Restate a single fine-tune's record under the keys of the published `train_stats.json`."""
    recipe, result = record.recipe, record.result
    tokens = sum(result["step_tokens"])
    seconds = sum(result["step_seconds"])
    losses = result["losses"]
    parallel = recipe.get("parallel", "ddp" if recipe["world_size"] > 1 else "single")
    extras = [name for name in ("ulysses", "lora") if name in recipe]
    optimizer = recipe["optimizer"].get("name", "AdamW fused")
    reduction = ", fp32 grad reduce" if recipe["world_size"] > 1 else ""
    return {
        "base": base or result["base"],
        "method": "-".join([parallel, *extras, "trunkline"]),
        "n_rows": result["rows"]["conversations"],
        # The source does not say what this counts.
        "n_self": None,
        "n_sequences": result["sequences"],
        "n_tokens": tokens,
        "world": recipe["world_size"],
        "micro_batch": recipe["batch_size"],
        "accum": recipe["accumulation"],
        "steps": len(losses),
        "lr": recipe["optimizer"]["lr"],
        "optim": f"{optimizer}, fp32 master, {recipe['precision']} compute{reduction}",
        "loss_curve": losses,
        "loss_first": losses[:1],
        "loss_last": losses[-1:],
        "train_seconds": seconds,
        "tokens_per_second": tokens / seconds if seconds else None,
        "resumed_from": result["resumed_from"],
    }
