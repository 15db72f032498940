"""Generated studies whose truth is known: their intervals hold it, and their sentences say it."""

import pytest

from tests.support import known_truth
from tests.support.known_truth import evaluations_study, outcomes, sweep_study
from trunkline.analysis import comparison
from trunkline.studies.evaluations import tables


def test_intervals_hold_the_truth_and_few_verdicts_are_wrong():
    found = outcomes(range(90))
    weights = found["intervals"] / found["intervals"].sum()
    assert 0.92 <= (found["held"] * weights).sum() <= 0.99
    assert (found["held"] >= 0.8).all(), found
    judged = found.dropna(subset="wrong")
    assert (judged["wrong"] * judged["intervals"]).sum() <= 0.05 * judged["intervals"].sum()


def changed_scale(**changes):
    real = tables.scale_of
    return lambda *arguments: real(*arguments)._replace(**changes)


@pytest.mark.parametrize(
    ("study", "module", "name", "fault"),
    [
        (sweep_study, comparison, "judging_runs", lambda won: won),
        (sweep_study, known_truth, "seed_until_decided", lambda *_: None),
        (evaluations_study, tables, "scale_of", changed_scale(unit="nats")),
        (evaluations_study, tables, "scale_of", changed_scale(least=-9, most=9)),
    ],
    ids=["the tuning seed counts", "seeds stop early", "an error rate in nats", "out of range"],
)
def test_it_finds_a_fault_that_is_put_back(study, module, name, fault, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    with pytest.raises(AssertionError):
        outcomes(range(60), [study])
