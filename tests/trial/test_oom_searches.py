"""Both searches, against trying every case for real."""

import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.studies import identities, oom, plan, report
from tests.trial.test_commands import outside
from tests.trial.test_pairs import SIZED
from trunkline.base.errors import InputError
from trunkline.spec.cases import arm_of, cases, recipe_of
from trunkline.trial.launcher import launching
from trunkline.trial.searches import first_true

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory caps need Linux")
SMALL = SIZED | {"prompts": 4, "response_length": 48, "actor_micro_batch": 16}


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 400), st.integers(1, 400), st.integers(1, 300))
def test_from_any_guess_both_sides_of_the_answer_are_tried(boundary, guess, most):
    tried = []
    found = first_true(lambda n: tried.append(n) or n >= boundary, guess, most)
    assert found == (boundary if boundary <= most else None)
    assert {boundary - 1, boundary} & set(range(1, most + 1)) <= set(tried)
    assert len(tried) == len(set(tried)) <= 2 * most.bit_length() + 1


def test_the_boundary_is_that_of_trying_every_cap():
    search = {"step_mib": 8, "up_to_mib": 64, "steps": 2, "repeats": 1}
    found = report(study := oom(SMALL, pairs=False, boundary=search), "oom")
    job, caps = plan(study).runs[0].job, range(8, 65, 8)
    release, resident = rows = found["oom_boundary"].to_dict("records")
    with launching(job, Path(), 1) as launcher:
        for (arm, recipe), row in zip(job.arms.items(), rows, strict=True):
            trials = (launcher.run(arm, recipe.model_copy(update={"cap_mib": n})) for n in caps)
            fits = [trial["status"] == "completed" for trial in trials]
            assert fits == [cap >= row["fits_from_mib"] for cap in caps]
            assert (row["confirmed"], row["fails_at_mib"]) == (True, row["fits_from_mib"] - 8)
    assert release["fits_from_mib"] < resident["fits_from_mib"]
    assert f"resident fits from {resident['fits_from_mib']} MiB" in found["text"]


def check_against_every_case(study, table):
    job = plan(study).runs[0].job
    with launching(job, Path(), 1) as launcher:
        every = (launcher.run(arm_of(c), recipe_of(job.recipe, c)) for c in cases(job.recipe))
        assert [t["status"] == "completed" for t in every] == list(table["status"] == "completed")
    assert not table["tried"].all()


def test_the_settings_that_fit_are_those_of_trying_every_case():
    axes = {"actor_micro_batch": [16, 2, 8], "engine_fraction": [0.02, 0.3, 0.8]}
    study = oom(SMALL | {"cap_mib": 36}, pairs=False, search={"settings": axes, "steps": 3})
    found = report(study, "oom")
    check_against_every_case(study, table := found["oom_search"])
    safe = table[table["safe"]]
    assert (safe["headroom_mib"] >= 0.05 * 36).all()
    assert not safe["growing"].any()
    (best,) = table[table["fastest_safe"]].to_dict("records")
    assert best["step_seconds"] == safe["step_seconds"].min()
    assert set(table["failed_phase"]) >= {"", "initializing", "actor_update"}
    assert "the fastest safe settings are" in found["text"]

    reordered = {"engine_fraction": ["8e-1", 0.3, 0.02], "actor_micro_batch": [2, 8, 16]}
    search = {"settings": reordered, "steps": 3, "headroom_percent": 20}
    other = oom(SMALL | {"cap_mib": 36, "actor_micro_batch": 3}, pairs=False, search=search)
    assert identities(other) == identities(study)


def test_a_commands_settings_are_searched_and_a_growing_peak_is_not_safe():
    axes = {"batch": [100, 10, 120], "fault": ["leak", "none"], "release": "false"}
    study = outside("{fault}", {"settings": {"fault": ""}}, pairs=False, search={"settings": axes})
    found = report(study, "oom")
    check_against_every_case(study, table := found["oom_search"])
    leaking, steady = table.head(2).to_dict("records")
    assert (leaking["growing"], leaking["safe"], steady["fastest_safe"]) == (True, False, True)
    assert leaking["growth_mib"] == pytest.approx(3, abs=0.5)
    assert "grows by 3" in found["text"]


def test_a_commands_boundary_is_what_it_allocates():
    study = outside(
        base={"settings": {"batch": 50}}, pairs=False, boundary={"step_mib": 2, "steps": 2}
    )
    release, resident = report(study, "oom")["oom_boundary"]["fits_from_mib"]
    assert 50 < release < 66
    assert resident - release == pytest.approx(40, abs=2)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"micro_batch": [1]}, 'unknown key "micro_batch"'),
        ({"engine_fraction": [0.5, 2]}, "settings.engine_fraction: expected less than 1"),
        ({"engine_fraction": ["0.5", "5e-1"]}, "a value is listed twice"),
        ({"release": "maybe"}, "expected true, false, or both"),
        ({"max_sequences": list(range(1, 600))}, "1,198 cases, and the limit is 1,000"),
    ],
)
def test_a_bad_search_is_refused_at_planning(axes, message):
    with pytest.raises(InputError, match=message):
        plan(oom(search={"settings": axes}))
