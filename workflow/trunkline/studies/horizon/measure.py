"""What a sweep ranks its runs by: the validation loss, or the evaluation that `choose_by` names."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trunkline.base.errors import InputError
from trunkline.plan.evaluations import PlannedEvaluation
from trunkline.spec.base import unknown_name
from trunkline.store.evaluations import chosen_value, has_evaluation, read_evaluation
from trunkline.store.store import Store
from trunkline.studies.horizon.lines import Line
from trunkline.studies.horizon.spec import HorizonStudy

BITS_PER_BYTE = "bits_per_byte"
# Lines that differ in one of these have validation losses that cannot be compared.
DATA_PARTS = ("mix", "tokenizer")


class Measure(NamedTuple):
    """One metric of one evaluation. Lower is better."""

    evaluation: str
    metric: str

    @property
    def unit(self) -> str:
        return "bits per byte" if self.metric == BITS_PER_BYTE else "nats"


def chosen_measure(
    name: str | None,
    several_tokenizers: bool,
    evaluations: Mapping[str, PlannedEvaluation],
    place: str,
) -> Measure | None:
    """The measure of `choose_by`, if there is one. This also refuses tokens that cannot fit."""
    for evaluation in evaluations.values():
        if evaluation.spec.tokens and several_tokenizers:
            raise InputError(
                f'{evaluation.scored.place}: "tokenizers" need text, and it has tokens'
            )
    if name is None:
        return None
    if name not in evaluations:
        raise InputError(f"{place}.choose_by: {unknown_name('evaluation', name, evaluations)}")
    spec = evaluations[name].spec
    has_only_a_loss = spec.tokens or (spec.function and not several_tokenizers)
    return Measure(name, "loss" if has_only_a_loss else BITS_PER_BYTE)


def stored_loss(store: Store, identity: str) -> float | None:
    """A run's validation loss: NaN if it diverged, and None if it has not run."""
    if not store.has(identity):
        return None
    loss = store.read(identity).result["loss"]
    return math.nan if loss is None else loss


def stored_score(store: Store, run: str, evaluation: str, measure: Measure) -> float | None:
    """A run's value of a measure: NaN if it diverged, and None if it has not been scored."""
    if not store.has(run):
        return None
    if store.read(run).result["status"] != "completed":
        return math.nan
    if not has_evaluation(store, run, evaluation):
        return None
    result = read_evaluation(store, run, evaluation).result
    return chosen_value(result, measure.metric, f"evaluations.{measure.evaluation}")


def unshared_measure(
    study: HorizonStudy, lines: Sequence[Line], evaluations: Mapping[str, PlannedEvaluation]
) -> Iterator[str]:
    """What to add, if lines read different data and nothing says how to rank them."""
    kinds = {tuple(line.names.get(part) for part in DATA_PARTS) for line in lines}
    if study.choose_by or len(kinds) == 1:
        return
    cause = "its lines read different data or tokens, so their validation losses are not compared"
    if evaluations:
        name = next(iter(evaluations))
        yield f'{cause}. To pick winners and fit on a shared evaluation, add "choose_by: {name}".'
    else:
        yield (
            f"{cause}. To rank them, add held-out text that they share, as in "
            '"evaluations: {shared: {files: held_out.jsonl}}", and "choose_by: shared" here.'
        )
