"""Runs that differ only in their decay share a trunk, and equal their runs from scratch."""

import shutil
from pathlib import Path

import pytest

from tests.support.corpora import mixed
from tests.support.studies import (
    as_json,
    command,
    horizon,
    job_file,
    outcome,
    plan,
    prepared,
    train,
    write,
)
from trunkline.base.errors import InputError
from trunkline.data.run_data import RunData
from trunkline.spec.steps import series_of
from trunkline.store.states import saved_states

WEB = {"weights": {"web": 1}}
ANNEAL = WEB | {"decay_weights": {"web": 1, "math": 2}}
TOKENS = {"tokens": [40 * 64]}
TRAINER = """
from trunkline.trainer import Request

request = Request()
for step in range(request.start_step + 1, request.steps + 1):
    request.log(step, int(request.batch(step).sum()))
    if step == request.fork_step:
        with request.saving(step) as folder:
            (folder / "state").write_text("")
request.finish(1 + sum(rows[:, 1:].size for rows in request.validation()) / 1000)
"""


def alone(job, store):
    """The same recipe in a store that has nothing but the data."""
    from trunkline.store.store import Store
    from trunkline.worker.runner import run_job

    shutil.copytree(job.store / "data", f"{store}/data")
    run_job(job_file(job.model_copy(update={"store": Path(store).absolute(), "shorter": None})))
    record = Store(Path(store)).read(job.identity)
    assert record.result["start_tokens"] == 0
    return outcome(record, store)


def test_every_decay_of_a_trunk_equals_its_run_from_scratch():
    grid = {"decay_percent": [10, 50], "decay_shape": ["sqrt", "cosine"]}
    study = mixed({"web": WEB, "anneal": ANNEAL}, horizons=TOKENS, grid=grid)
    planned = plan(study).runs
    records = train(study)
    assert len({record.result["loss"] for record in records}) == 8
    trained = [record.result["tokens"] - record.result["start_tokens"] for record in records]
    assert trained == [run.tokens_to_train for run in planned]
    assert sum(trained) == (36 + 4 * 20 + 4 * 4) * 64
    for number, (run, record) in enumerate(zip(planned, records, strict=True)):
        assert outcome(record) == alone(run.job, f"alone-{number}")


@pytest.mark.parametrize(
    "changes", [{"mixes": {"anneal": ANNEAL}}, {"schedule": {"decay_percent": 30}}]
)
def test_a_run_killed_in_its_decay_from_a_shared_trunk_ends_as_from_scratch(gate, changes):
    base = {"mixes": {"web": WEB}, "horizons": TOKENS, "schedule": {"decay_percent": 50}}
    (plain,) = train(mixed(**base))
    study = mixed(**base | changes)
    planned = prepared(study, checkpoint_seconds=0)
    (run,) = planned.runs
    assert run.tokens_to_train == 20 * 64
    job = gate.run_to(35, command("run", job_file(run.job)))
    job.kill()
    job.wait()
    killed_at = saved_states(planned.store, run.identity)[-1].step
    (record,) = train(study)
    assert record.result["start_tokens"] == killed_at * 64 > run.job.recipe.rates.fork * 64
    assert outcome(record) == alone(run.job, "alone") != outcome(plain)


def test_ten_annealing_mixes_cost_less_than_two_runs():
    mixes = {f"m{n}": WEB | {"decay_weights": {"web": 10, "math": n}} for n in range(1, 11)}
    write(mixed(mixes, horizons={"tokens": 6400}))
    cost = as_json("plan", "--configfile", "study.yaml")["horizon"]
    assert (cost["tokens_to_train"], cost["tokens_from_scratch"]) == (1.9 * 6400, 10 * 6400)


def test_a_budget_pays_for_a_shared_trunk_once():
    changes = {"horizons": {"tokens": [1280, 2560, 6400]}, "grid": {"decay_percent": [10, 20, 50]}}
    needed = plan(horizon(**changes)).sections["horizon"].cost()["tokens_to_train"]
    assert needed == 5760 + 0.8 * (1280 + 2560 + 6400)
    assert len(plan(horizon(**changes, budget={"tokens": needed})).runs) == 9
    assert len(plan(horizon(**changes, budget={"tokens": needed - 1})).runs) < 9


def test_states_under_a_released_name_serve_other_decays_and_are_found_by_gc_and_forget():
    study = horizon(horizons=TOKENS, schedule={"decay_percent": 50})
    train(study)
    planned = plan(study)
    recipe, store = planned.runs[0].job.recipe, planned.store
    released = store.states_path(series_of(recipe.plain()))
    store.states_path(recipe.trunk).rename(released)

    other = horizon(horizons=TOKENS, schedule={"decay_percent": 25})
    (run,) = plan(other).runs
    assert as_json("gc", "--configfile", "study.yaml")["items"] == []
    (record,) = train(other)
    assert record.result["start_tokens"] == run.tokens_to_train == 20 * 64
    assert outcome(record) == alone(run.job, "alone")
    as_json("forget", record.identity, "--configfile", "study.yaml")
    assert not list(store.root.glob("states/*/*"))


def test_a_decay_without_steps_has_no_shape_and_no_mix():
    grid = {"decay_percent": [0, 10], "decay_shape": ["linear", "square"]}
    assert (
        len(plan(mixed({"web": WEB, "anneal": ANNEAL}, horizons=TOKENS, grid=grid)).runs) == 1 + 4
    )
    with pytest.raises(InputError, match='"decay_weights" needs a decay'):
        plan(mixed({"anneal": ANNEAL}, schedule={"decay_percent": 0}))


@pytest.mark.parametrize(("keep", "forks"), [("last", [24, 72]), ("none", [])])
def test_under_pruning_each_length_of_decay_keeps_a_fork_to_go_on_from(keep, forks):
    changes = {"grid": {"decay_percent": [10, 70]}, "horizons": {"tokens": [1280, 2560, 5120]}}
    study = horizon(**changes, prune="lr_ceiling") | {"keep": {"states": keep}}
    assert [record.result["start_tokens"] for record in train(study)].count(0) == 1
    left = [int(path.name[5:]) for path in sorted(Path("results/store/states").glob("*/*"))]
    assert left == forks or keep == "none"
    garbage = [item["path"] for item in as_json("gc", "--configfile", "study.yaml")["items"]]
    assert len(left) - len(garbage) == len(forks)


def test_an_annealed_run_inherits_its_trunks_divergence_with_its_own_passes():
    study = mixed({"web": WEB, "anneal": ANNEAL}, horizons=TOKENS, grid={"lr": 1e12})
    run = plan(study).runs[1]
    _, inherited = train(study)
    assert inherited.result["train_seconds"] == 0
    assert outcome(inherited) == alone(run.job, "alone")
    assert inherited.result["corpus_passes"] == RunData(run.job).counts(0)["corpus_passes"]


def test_two_ranks_read_the_mix_of_one():
    mixes = {"m": {"weights": {"web": 2, "math": 1}, "decay_weights": {"math": 1}}}
    one, two = (train(mixed(mixes, horizons=TOKENS, ranks=ranks))[0] for ranks in (1, 2))
    assert two.result["loss"] == pytest.approx(one.result["loss"], abs=1e-4)


def test_a_users_trainer_gets_the_mix_and_the_shared_trunk():
    from trunkline.studies.horizon.audit import read_history

    Path("train.py").write_text(TRAINER)
    blend = {"weights": {"web": 2, "math": 1}}
    mixes = {"blend": blend, "anneal": blend | {"decay_weights": {"math": 1}}}
    study = mixed(mixes, horizons=TOKENS, trainer={"command": "{python} train.py"})
    _, annealed = train(study)
    planned = plan(study)
    data = RunData(planned.runs[1].job)
    sums = data.samples.take(0, 160).reshape(40, -1).sum(axis=1)
    assert read_history(planned.store, annealed.identity)["loss"].tolist() == sums.tolist()
    assert annealed.result["start_tokens"] == 36 * 64
    assert annealed.result["loss"] == 1 + data.validation_targets / 1000
