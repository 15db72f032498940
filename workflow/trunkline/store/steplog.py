"""What is logged of each step of a fine-tune, and the file in which its job can follow that."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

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

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """A step with None for each figure that is not finite, since JSON has no NaN."""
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
    """The steps as a stored result has them: a status, and a list for each of `SERIES`."""
    series = {key: [getattr(step, name) for step in steps] for name, key in SERIES.items()}
    return {"status": "diverged" if steps and steps[-1].diverged else "completed", **series}


def long_row_words(step: int, row: Mapping[str, Any]) -> str:
    """Of a step that ran out of memory: its longest row, and whether that is the cause."""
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
    """The first step with the lowest validation loss. Step 0 has not been trained."""
    pairs = zip(validation["losses"], validation["steps"], strict=True)
    return min(
        (Validated(loss, step) for loss, step in pairs if step and loss is not None), default=None
    )


def validation_loss(result: Mapping[str, Any]) -> float:
    """A fine-tune's best validation loss, or NaN if it diverged or held nothing out."""
    is_known = result["status"] == "completed" and "validation" in result
    best = best_validation(result["validation"]) if is_known else None
    return best.loss if best else math.nan


def append(folder: Path, step: Step) -> None:
    with (folder / FILE).open("a") as file:
        file.write(json.dumps(vars(step)) + "\n")


def read(folder: Path, offset: int = 0) -> tuple[list[Step], int]:
    """The steps that are wholly written from a byte on, and the byte at which they end."""
    try:
        with (folder / FILE).open("rb") as file:
            file.seek(offset)
            *lines, _ = file.read().split(b"\n")
    except FileNotFoundError:
        return [], offset
    steps = [Step(**json.loads(line)) for line in lines]
    return steps, offset + sum(len(line) + 1 for line in lines)
