"""What a sweep ranks its runs by, where `choose_by` replaces their validation loss.

An evaluation's name alone stands for bits per byte wherever it gives that, since that holds across
tokenizers. The searches and the analyses all look for the lowest value, so they see a measure of
which more is better through `Measure.as_loss`.
"""

import math
import operator
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from trunkline.base.errors import InputError
from trunkline.plan.evaluations import PlannedEvaluation
from trunkline.spec.base import unknown_name
from trunkline.store.evaluations import chosen_value, has_evaluation, read_evaluation
from trunkline.store.store import Store
from trunkline.sweep.keys import ChooseBy, ChosenMetric

BITS_PER_BYTE = "bits_per_byte"
# Between the names of the evaluations or metrics of a mean.
MEAN = " and "
# The columns that say what a table's runs are ranked by.
MEASURE_COLUMNS = ("measure", "unit", "higher_is_better")
# Lines that differ in one of these have validation losses that cannot be compared.
DATA_PARTS = ("mix", "tokenizer")


# The metrics that are shares of the items, also under the names that the harness's have here.
SHARE = re.compile(r"(.*/)?(acc|acc_norm|exact_match)(,.*)?")
# Of a function's metric with such a name, less is better.
LOWER = re.compile(r"(?i)loss|err|bits|perplexity|ppl|nll")
TITLES = {"bits_per_byte": "bits per byte", "acc": "accuracy", "acc_norm": "accuracy by length"}
TITLES["exact_match"] = "exact match"
Value = TypeVar("Value")


class Measure(NamedTuple):
    """One metric of one evaluation, or the mean of several."""

    evaluation: str
    metric: str
    # Whether a function of the user's gives it. What that calls `loss` can be in any unit.
    is_own: bool = False
    higher_is_better: bool = False
    # Of a mean: each evaluation and metric.
    mean_of: Sequence[Sequence[str]] = ()

    @property
    def parts(self) -> Sequence[Sequence[str]]:
        return self.mean_of or [(self.evaluation, self.metric)]

    @property
    def unit(self) -> str:
        if self.metric == BITS_PER_BYTE:
            return "bits per byte"
        return "nats" if self.metric == "loss" and not self.is_own else ""

    @property
    def better(self) -> int:
        """The sign of a change for the better."""
        return 1 if self.higher_is_better else -1

    @property
    def title(self) -> str:
        """What its values are called."""
        return "loss" if self.unit else TITLES.get(self.metric, self.metric)

    @property
    def loss_title(self) -> str:
        """What the values of `as_loss` are called."""
        if not self.higher_is_better:
            return self.title
        return (
            f"error rate (1 - {self.title})"
            if SHARE.fullmatch(self.metric)
            else f"negated {self.title}"
        )

    def as_loss(self, score: Value) -> Value:
        """Turn scores into values of which less is better, or such values back into scores."""
        if not self.higher_is_better:
            return score
        return operator.sub(1 if SHARE.fullmatch(self.metric) else 0, score)


def _usual_metric(evaluation: PlannedEvaluation, several_tokenizers: bool, place: str) -> str:
    spec, known = evaluation.spec, list(evaluation.metrics)
    if spec.function:
        listed = spec.higher_is_better or []
        return listed[0] if len(listed) == 1 else BITS_PER_BYTE if several_tokenizers else "loss"
    if not known or len(spec.harness or ()) > 1:
        raise InputError(f'{place}: name its "metric". It has: {", ".join(known) or "none"}.')
    return known[0]


def one_measure(
    choice: str | ChosenMetric,
    several_tokenizers: bool,
    evaluations: Mapping[str, PlannedEvaluation],
    place: str,
) -> Measure:
    name, metric = (choice, None) if isinstance(choice, str) else (choice.evaluation, choice.metric)
    if name not in evaluations:
        raise InputError(f"{place}: {unknown_name('evaluation', name, evaluations)}")
    evaluation = evaluations[name]
    metric = metric or _usual_metric(evaluation, several_tokenizers, place)
    is_own = bool(evaluation.spec.function)
    if not is_own and metric not in evaluation.metrics:
        known = ", ".join(evaluation.metrics)
        raise InputError(f'{place}: "{name}" has no metric "{metric}". It has: {known}.')
    if metric == "loss" and several_tokenizers and not is_own:
        raise InputError(
            f'{place}: a loss per token cannot rank tokenizers. Use "{BITS_PER_BYTE}".'
        )
    better = evaluation.directions.better(metric) or -bool(LOWER.search(metric))
    if not better:
        raise InputError(
            f'{place}: it is not known whether more "{metric}" is better. If so, add '
            f'"higher_is_better: [{metric}]" to "{name}", and otherwise "higher_is_better: []".'
        )
    return Measure(name, metric, is_own, better > 0)


def chosen_measure(
    choice: ChooseBy | None,
    several_tokenizers: bool,
    evaluations: Mapping[str, PlannedEvaluation],
    place: str,
) -> Measure | None:
    """Find the measure of `choose_by`, and refuse an evaluation's tokens that cannot fit."""
    for evaluation in evaluations.values():
        if evaluation.spec.tokens and several_tokenizers:
            raise InputError(
                f'{evaluation.scored.place}: "tokenizers" need text, and it has tokens'
            )
    if choice is None:
        return None
    place, choices = f"{place}.choose_by", choice if isinstance(choice, list) else [choice]
    first, *others = (one_measure(c, several_tokenizers, evaluations, place) for c in choices)
    if not others:
        return first
    for other in others:
        if (other.better, other.unit) != (first.better, first.unit):
            raise InputError(
                f'{place}: "{first.metric}" and "{other.metric}" differ in their unit or in which '
                "way is better, so their mean would say nothing"
            )
    parts = [(each.evaluation, each.metric) for each in (first, *others)]
    names, metrics = (dict.fromkeys(each) for each in zip(*parts, strict=True))
    return first._replace(evaluation=MEAN.join(names), metric=MEAN.join(metrics), mean_of=parts)


def stored_score(
    store: Store, run: str, evaluations: Mapping[str, str | None], measure: Measure
) -> float | None:
    """Read a run's value of a measure: NaN if it diverged, and None if it is not scored yet.

    `evaluations` has the identities of the run's scores, by their names.
    """
    if not store.has(run):
        return None
    if store.read(run).result["status"] != "completed":
        return math.nan
    values = []
    for name, metric in measure.parts:
        identity = evaluations[name]
        if not (identity and has_evaluation(store, run, identity)):
            return None
        result = read_evaluation(store, run, identity).result
        values.append(chosen_value(result, metric, f"evaluations.{name}"))
    return statistics.fmean(values)


def sweep_cells(names: Mapping[str, Any]) -> dict[str, Any]:
    """Pick those of a planned row's cells that every sweep's table of runs has."""
    kept = (
        "winner_seed",
        "baseline",
        "prune",
        "validated_on",
        "grid_configs",
        "margin",
        "most_seeds",
    )
    return {name: names[name] for name in kept if name in names}


def score_cells(store: Store | None, identity: str, names: Mapping[str, Any]) -> dict[str, Any]:
    """Make the cells that `choose_by` adds to a run's row."""
    if "choose_by" not in names:
        return {}
    assert store
    measure = Measure(*names["choose_by"])
    score = stored_score(store, identity, names["evaluations"], measure)
    named: dict[str, Any] = {"measure": f"{measure.evaluation}: {measure.metric}"}
    named |= {"unit": measure.unit, "higher_is_better": measure.higher_is_better}
    return named | {"score": math.nan if score is None else score}
