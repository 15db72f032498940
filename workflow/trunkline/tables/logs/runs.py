"""A logged run: its metrics under their usual names, attempt by attempt."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.base.errors import InputError
from trunkline.tables.foreign import plain_name

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
# Each usual name, with patterns for what tools call it, the surest first.
USUAL = {
    "train_loss": (
        *("(train|training)_loss_step", "(train|training)_loss|loss_(train|training)"),
        "loss(_step)?",
    ),
    "val_loss": (
        "(val|valid|validation|eval)_loss|loss_(val|valid|validation|eval)",
        "(val|valid|validation)_loss_epoch",
    ),
    "lr": ("(train_)?(lr|learning_rate)", "lr_(adamw?|sgd)"),
    "grad_norm": ("(train_)?(grad|gradient)_norm", "grad_2_0_norm_total"),
    "tokens": ("(train_)?(tokens|num_tokens|tokens_seen|num_input_tokens_seen|total_tokens)",),
}
HELD_OUT = re.compile(r"(^|_)(val|valid|validation|eval|test|dev)(_|$)")


class NotALogError(InputError):
    """Among a folder's files, this one is passed over without a word."""


class Logged(NamedTuple):
    """One metric as it stands in a file. `places` rise through the file."""

    places: Ints
    steps: Ints
    values: Floats


class Points(NamedTuple):
    attempts: Ints
    steps: Ints
    values: Floats

    def where(self, kept: Any) -> "Points":
        return Points(*(column[kept] for column in self))

    def surviving(self) -> "Points":
        """Without the steps that a later attempt has done again."""
        if not len(self.steps) or self.attempts[0] == self.attempts[-1]:
            return self
        starts = np.flatnonzero(np.diff(self.attempts, prepend=0))
        later = np.append(np.minimum.accumulate(self.steps[starts][::-1])[::-1][1:], 2**62)
        return self.where(self.steps < np.repeat(later, np.diff(starts, append=len(self.steps))))


@dataclass
class LoggedRun:
    name: str
    metrics: dict[str, Points]
    # The steps that it was to take, and whether a file that ends sooner may be a mere checkpoint.
    planned_steps: int | None = None
    checkpoint: bool = False
    # A line of its log that says why it ended.
    ending: str = ""
    # False where the file numbers no steps, so that they only count its points.
    numbered: bool = True
    # Whether the file says that it leaves out the rest.
    preview: bool = False
    # A row of a list of runs has only its last values. Its settings tell it from the others.
    settings: dict[str, Any] | None = None
    # What the file says of the whole run: each figure, by name, and what its other figures give.
    totals: list[tuple[str, float, str, float]] = field(default_factory=list)

    @property
    def loss_name(self) -> str | None:
        """Its training curve: the usual one, or else the fullest loss that is not held out."""
        if "train_loss" in self.metrics:
            return "train_loss"
        names = [n for n in self.metrics if is_loss(n) and n not in self.validation_names]
        return max(names, key=lambda name: len(self.metrics[name].steps), default=None)

    @property
    def validation_names(self) -> list[str]:
        return [n for n in self.metrics if is_loss(n) and HELD_OUT.search(plain_name(n))]

    @property
    def last_step(self) -> int:
        return max((int(points.steps[-1]) for points in self.metrics.values()), default=0)


def is_loss(name: str) -> bool:
    words = plain_name(name).split("_")
    return "loss" in words and not {"scale", "scaler", "weight", "coef", "sd", "std", "gap"} & set(
        words
    )


def usual_names(names: Iterable[str]) -> dict[str, str]:
    """A metric keeps its own name, unless it is the best one for a usual name."""
    plain = {name: plain_name(name) for name in names}
    renamed = {name: f"{name} (as logged)" if name in USUAL else name for name in plain}
    for usual, patterns in USUAL.items():
        found = (name for p in patterns for name in plain if re.fullmatch(p, plain[name]))
        if name := next(found, None):
            renamed[name] = usual
    return renamed


def _attempts(own: Logged, lead: Logged, restarts: Ints) -> Ints:
    """`restarts` are the lead's last points before its step goes back."""
    back = np.diff(own.steps, prepend=own.steps[0]) < 0
    if back.sum() == len(restarts) or not len(restarts):
        return 1 + np.cumsum(back) * bool(len(restarts))
    passed = np.searchsorted(lead.places[restarts], own.places)
    # What stands between two attempts belongs to the first if it carries on from its last step.
    last = restarts[np.maximum(passed - 1, 0)]
    trailing = (own.places < lead.places[last + 1]) & (own.steps >= lead.steps[last])
    return np.maximum.accumulate(1 + passed - (trailing & (passed > 0)))


def _closing_mean(logged: Mapping[str, Logged]) -> str | None:
    """The Transformers Trainer ends with a `train_loss` that is the whole run's mean."""
    plain = {
        plain_name(name).replace("train_train_", "train_"): name
        for name in logged
        if "train_" in name
    }
    if {"train_loss", "train_runtime"} <= set(plain):
        mean, runtime = (logged[plain[name]] for name in ("train_loss", "train_runtime"))
        return plain["train_loss"] if len(mean.steps) <= len(runtime.steps) else None
    return None


def assemble(
    name: str, logged: Mapping[str, Logged], sortable: bool = False, **facts: Any
) -> LoggedRun:
    """A new attempt begins wherever the step of the training loss goes back."""
    logged = {key: own for key, own in logged.items() if len(own.steps)}
    if closing := _closing_mean(logged):
        logged["run_mean"] = logged.pop(closing)
    names = usual_names(logged)
    logged = {names[key]: own for key, own in logged.items()}
    if not logged:
        return LoggedRun(name, {}, **facts)
    lead = logged.get("train_loss") or max(logged.values(), key=lambda own: len(own.steps))
    restarts = np.flatnonzero(np.diff(lead.steps) < 0)
    jumbled = sortable and 4 * len(restarts) > len(lead.steps)
    if jumbled and len(np.unique(lead.steps)) == len(lead.steps):
        # No step comes twice, so these are rows that were sorted by something else.
        orders = {key: np.argsort(own.steps, kind="stable") for key, own in logged.items()}
        logged = {key: Logged(*(c[orders[key]] for c in own)) for key, own in logged.items()}  # type: ignore[arg-type]
        restarts = restarts[:0]
    metrics = {k: Points(_attempts(own, lead, restarts), *own[1:]) for k, own in logged.items()}
    return LoggedRun(name, metrics, **facts)


def whole_steps(steps: NDArray[Any], place: str) -> Ints:
    for step in steps[~((np.abs(steps) < 2**53) & (np.floor(steps) == steps))][:1]:
        raise InputError(f"{place}: a step must be a whole number, not {step:g}")
    return steps.astype(np.int64)


def counted(values: Iterable[float]) -> Logged:
    """Points that have no steps of their own."""
    own = np.array(values, float)
    return Logged(places := np.arange(1, len(own) + 1), places, own)
