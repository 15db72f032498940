"""A logged run: the form that the readers of all log formats produce.

A reader collects each metric's points in the file's order, and calls `assemble`. That gives the
common metrics their usual names, such as `train_loss`. It also splits the points into attempts
wherever the step goes back, as it does when a job resumes from a checkpoint.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.base.errors import InputError
from trunkline.importing.column_names import TOKENS
from trunkline.importing.foreign import fits_pattern, plain_name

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
    "lr": ("(train_)?(lr|learning_rate)", "lr_(adamw?|sgd)|learning_rate_learning_rate"),
    "grad_norm": (
        "(train_)?(grad|gradient)_norm",
        "grad_2_0_norm_total|(optim_total|grad_norm)_grad_norm",
    ),
    "tokens": (
        "(train_)?(tokens|num_tokens|tokens_seen|num_input_tokens_seen|total_tokens)",
        TOKENS[1],
    ),
}
# A training loss that keeps its name, and is preferred to others such as a z-loss.
MAIN_LOSS = re.compile(r"(.+_)?(ce_loss|crossentropyloss|lm_loss|global_avg_loss)")
# With one of these words, a metric is no loss itself.
ABOUT_A_LOSS = {"scale", "scaler", "weight", "coef", "sd", "std", "gap", "ppl", "perplexity"}
ABOUT_A_LOSS |= {"count", "counts", "num", "spikes", "skipped", "patience", "threshold"}
CROSS_ENTROPY = re.compile(r"cross_?entropy(_?loss)?|(?<![a-z])(xent|nll|ce|losses)(?![a-z])")
HELD_OUT = re.compile(r"(^|_)(val|valid|validation|eval|test|dev)(_|$)")


class NotALogError(InputError):
    """Among a folder's files, this one is passed over without a word."""


class Reading(NamedTuple):
    """What the user has said of how to read some logs."""

    patterns: Sequence[re.Pattern[str]] = ()
    # The name of the number that is the step. With "none", the points are counted.
    step: str | None = None
    ignore: Sequence[str] = ()

    def ignores(self, name: str | None) -> bool:
        return name is not None and any(
            fits_pattern(name, own) if "*" in own else plain_name(name) == plain_name(own)
            for own in self.ignore
        )


class Logged(NamedTuple):
    """One metric as it stands in a file. `places` rise through the file."""

    places: Ints
    steps: Ints
    values: Floats

    def where(self, kept: Any) -> "Logged":
        return Logged(*(column[kept] for column in self))

    def by_step(self) -> "Logged":
        return self.where(np.argsort(self.steps, kind="stable"))


class Total(NamedTuple):
    """A figure that a file gives for the whole run, and what its other figures imply for it."""

    name: str
    given: float
    source: str
    implied: float


class Points(NamedTuple):
    """One metric of a run, with the attempt that logged each point."""

    attempts: Ints
    steps: Ints
    values: Floats

    def where(self, kept: Any) -> "Points":
        return Points(*(column[kept] for column in self))

    def surviving(self) -> "Points":
        """Drop the points of steps that a later attempt has done again."""
        if not len(self.steps) or self.attempts[0] == self.attempts[-1]:
            return self
        starts = np.flatnonzero(np.diff(self.attempts, prepend=0))
        # For each attempt, the earliest step at which it or a later one starts.
        earliest = np.minimum.accumulate(self.steps[starts][::-1])[::-1]
        redone_from = np.append(earliest[1:], 2**62)
        lengths = np.diff(starts, append=len(self.steps))
        return self.where(self.steps < np.repeat(redone_from, lengths))


@dataclass
class LoggedRun:
    name: str
    metrics: dict[str, Points]
    # The steps that it was to take, and whether a file that ends sooner may be a mere checkpoint.
    planned_steps: int | None = None
    checkpoint: bool = False
    # The last step that its progress bar shows.
    reached: int = 0
    # A line of its log that says why it ended.
    ending: str = ""
    # False where the file numbers no steps, so that they only count its points.
    numbered: bool = True
    # Whether the file says that it leaves out the rest.
    preview: bool = False
    # A row of a list of runs has only its last values. Its settings tell it from the others.
    settings: dict[str, Any] | None = None
    totals: list[Total] = field(default_factory=list)
    # The last step before it reads other data, on which its loss has another level.
    mix_changes_after: int | None = None

    @property
    def loss_name(self) -> str | None:
        """The name of the training loss: the usual one, or the fullest that is not held out."""
        if "train_loss" in self.metrics:
            return "train_loss"
        names = [n for n in self.metrics if is_loss(n) and n not in self.validation_names]
        main = [name for name in names if MAIN_LOSS.fullmatch(plain_name(name))]
        return max(main or names, key=lambda name: len(self.metrics[name].steps), default=None)

    @property
    def validation_names(self) -> list[str]:
        return [n for n in self.metrics if is_loss(n) and is_held_out(n)]

    @property
    def last_step(self) -> int:
        return max((int(points.steps[-1]) for points in self.metrics.values()), default=0)

    @property
    def has_a_reward(self) -> bool:
        return any("reward" in metric.lower() for metric in self.metrics)


def name_words(name: str) -> list[str]:
    """Split a metric's name into its words, with "loss" for each word that means one."""
    return [word for word in CROSS_ENTROPY.sub("_loss_", plain_name(name)).split("_") if word]


def is_loss(name: str) -> bool:
    words = name_words(name)
    return "loss" in words and ABOUT_A_LOSS.isdisjoint(words)


def is_held_out(name: str) -> bool:
    return bool(HELD_OUT.search(plain_name(name)))


def as_a_count(name: str) -> str:
    """Rename a metric that has "loss" in its name and only counts something."""
    return f"{name} (count)"


def usual_names(names: Iterable[str]) -> dict[str, str]:
    """Map each metric to its usual name if it is the best match for one, else to its own."""
    plain = {name: plain_name(name) for name in names}
    renamed = {name: f"{name} (as logged)" if name in USUAL else name for name in plain}
    for usual, patterns in USUAL.items():
        found = (name for p in patterns for name in plain if re.fullmatch(p, plain[name]))
        best = next(found, None)
        if best:
            renamed[best] = usual
    return renamed


def _attempts(metric: Logged, lead: Logged, restarts: Ints) -> Ints:
    """Number the attempt of each of a metric's points, from 1.

    `lead` is the metric that defines the attempts, and `restarts` are its last points before its
    step goes back.
    """
    if not len(restarts):
        return np.ones(len(metric.steps), np.int64)
    back = np.diff(metric.steps, prepend=metric.steps[0]) < 0
    if back.sum() == len(restarts):
        return 1 + np.cumsum(back)
    passed = np.searchsorted(lead.places[restarts], metric.places)
    # What stands between two attempts belongs to the first if it carries on from its last step.
    last = restarts[np.maximum(passed - 1, 0)]
    trailing = (metric.places < lead.places[last + 1]) & (metric.steps >= lead.steps[last])
    return np.maximum.accumulate(1 + passed - (trailing & (passed > 0)))


def _closing_mean(logged: Mapping[str, Logged]) -> str | None:
    """Find the `train_loss` that ends a Trainer's log and is the run's mean, if there is one."""
    plain = {
        plain_name(name).replace("train_train_", "train_"): name
        for name in logged
        if "train_" in name
    }
    if {"train_loss", "train_runtime"} <= set(plain):
        mean, runtime = (logged[plain[name]] for name in ("train_loss", "train_runtime"))
        return plain["train_loss"] if len(mean.steps) <= len(runtime.steps) else None
    return None


def _checked(name: str, metric: Logged) -> dict[str, Logged]:
    """Rename a loss that is a count, and take from a held-out one what follows its last step.

    A second score at the last step is of something else, such as the best checkpoint or an average.
    """
    if not is_loss(name):
        return {name: metric}
    steps, values = metric.steps, metric.values
    is_whole = np.isfinite(values) & (values == values.round())
    if name not in USUAL and len(values) > 2 and values.any() and is_whole.all():
        return {as_a_count(name): metric}
    if is_held_out(name) and len(steps) > 2 and steps[-1] == steps[-2] != steps[0]:
        end = int(np.flatnonzero(steps != steps[-1])[-1]) + 2
        if np.diff(steps[:end]).all() and (values[end:] != values[end - 1]).any():
            later = metric.where(slice(end, None))
            return {name: metric.where(slice(end)), f"{name} (afterwards)": later}
    return {name: metric}


def assemble(
    name: str, logged: Mapping[str, Logged], sortable: bool = False, **facts: Any
) -> LoggedRun:
    """Make a run from its metrics, under their usual names.

    A new attempt begins wherever the step of the training loss goes back. `sortable` says that the
    file's rows may be in any order.
    """
    logged = {key: metric for key, metric in logged.items() if len(metric.steps)}
    closing = _closing_mean(logged)
    if closing:
        logged["run_mean"] = logged.pop(closing)
    names = usual_names(logged)
    checked = (_checked(names[key], metric) for key, metric in logged.items())
    logged = {key: metric for parts in checked for key, metric in parts.items()}
    if not logged:
        return LoggedRun(name, {}, **facts)
    lead = logged.get("train_loss") or max(logged.values(), key=lambda metric: len(metric.steps))
    restarts = np.flatnonzero(np.diff(lead.steps) < 0)
    jumbled = sortable and 4 * len(restarts) > len(lead.steps)
    if jumbled and len(np.unique(lead.steps)) == len(lead.steps):
        # No step comes twice, so these are rows that were sorted by something else.
        logged = {key: metric.by_step() for key, metric in logged.items()}
        restarts = restarts[:0]
    metrics = {
        key: Points(_attempts(metric, lead, restarts), metric.steps, metric.values)
        for key, metric in logged.items()
    }
    return LoggedRun(name, metrics, **facts)


def whole_steps(steps: NDArray[Any], place: str) -> Ints:
    whole = (np.abs(steps) < 2**53) & (np.floor(steps) == steps)
    if not whole.all():
        raise InputError(f"{place}: a step must be a whole number, not {steps[~whole][0]:g}")
    return steps.astype(np.int64)


def counted(values: Sequence[float] | Floats) -> Logged:
    """Make points from values that have no steps of their own, numbered from 1."""
    places = np.arange(1, len(values) + 1)
    return Logged(places, places, np.array(values, float))
