"""A chained run equals the run from scratch, bit for bit."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.studies import command, horizon, job_file, outcome, plan, prepared, report, train
from trunkline.store.states import saved_states
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks


def from_scratch(length, **changes):
    store = f"scratch-{length}"
    (record,) = train(horizon(**changes | {"horizons": [length]}), store=store)
    assert record.result["start_tokens"] == 0
    return outcome(record, store)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batch": 3, "loss": "nll"},
        {"schedule": {"decay_percent": 0}},
        {"precision": "bf16"},
        {"methods": "awc8", "batch_size": 8, "model": {"context": 8}},
        {"methods": "atc2-ring", "micro_batch": 2},
    ],
)
def test_chained_run_equals_run_from_scratch(changes):
    planned = plan(horizon(horizons=[1, 2, 3], **changes)).runs
    records = train(horizon(horizons=[1, 2, 3], **changes))
    assert outcome(records[2]) == from_scratch(3, **changes)
    assert set(outcome(records[2])[3]) == {"weights.safetensors", "history.safetensors"}
    trained = [record.result["tokens"] - record.result["start_tokens"] for record in records]
    assert trained == [run.tokens_to_train for run in planned]
    assert records[2].result["start_tokens"] == planned[1].job.recipe.rates.fork * 64


def test_a_horizon_added_in_the_middle_starts_from_the_fork_before_it():
    train(horizon(horizons=[1, 4]))
    _, middle, _ = train(horizon(horizons=[1, 2, 4]))
    assert middle.result["start_tokens"] == 43 * 64
    assert outcome(middle) == from_scratch(2)


def test_a_cosine_run_shares_nothing_and_leaves_no_state():
    _, long = train(horizon(schedule={"kind": "cosine"}), checkpoint_seconds=0)
    assert long.result["start_tokens"] == 0
    assert outcome(long) == from_scratch(2, schedule={"kind": "cosine"})
    assert not list(Path("results/store/states").glob("*/*"))


def test_chaining_holds_when_the_corpus_repeats():
    changes = {"data": {"allow_repeats": True}, "batch_size": 32}
    _, long = train(horizon(horizons=[12, 24], **changes))
    assert long.result["passes"] > 2
    assert outcome(long) == from_scratch(24, **changes)


def test_a_run_killed_in_its_decay_harms_no_longer_one_and_resumes(gate):
    changes = {"schedule": {"decay_percent": 90}}
    planned = prepared(horizon(horizons=[4], **changes), checkpoint_seconds=0)
    (short,) = planned.runs
    job = gate.run_to(40, command("run", job_file(short.job)))
    job.kill()
    job.wait()
    assert not planned.store.has(short.identity)
    fork = short.job.recipe.rates.fork
    killed_at = saved_states(planned.store, short.identity)[-1].step
    assert killed_at > fork

    (long,) = train(horizon(horizons=[7], **changes))
    assert long.result["start_tokens"] == fork * 64
    assert outcome(long) == from_scratch(7, **changes)
    (resumed,) = train(horizon(horizons=[4], **changes))
    assert resumed.result["start_tokens"] == killed_at * 64
    assert outcome(resumed) == from_scratch(4, **changes)


def test_only_forks_outlast_a_run():
    train(horizon(), checkpoint_seconds=0)
    states = sorted(path.name for path in Path("results/store/states").glob("*/*"))
    assert states == ["fork-000000043", "fork-000000086"]


def test_a_damaged_state_falls_back_to_an_earlier_one(capsys):
    train(horizon())
    (latest,) = Path("results/store/states").glob("*/fork-000000086/state.safetensors")
    latest.write_bytes(latest.read_bytes()[:-1] + b"!")
    (record,) = train(horizon(horizons=[3]))
    assert "state.safetensors is damaged" in capsys.readouterr().err
    assert record.result["start_tokens"] == 43 * 64
    assert outcome(record) == from_scratch(3)


def test_lost_states_and_data_cost_only_time():
    train(horizon())
    for name in ("states", "data"):
        shutil.rmtree(f"results/store/{name}")
    assert outcome(train(horizon(horizons=[3]))[0]) == from_scratch(3)


@pytest.mark.parametrize("lr", [1e12, 15.0], ids=["not finite", "finite"])
def test_a_diverged_chain_equals_the_diverged_run_from_scratch(lr):
    changes = {"grid": {"lr": [lr]}, "optimizer": {"weight_decay": 0.1 if lr > 100 else 0}}
    _, long = train(horizon(**changes), checkpoint_seconds=0)
    assert long.result["status"] == "diverged"
    assert outcome(long) == from_scratch(2, **changes)


@pytest.mark.parametrize("targets", [10**9, 101])
def test_the_result_is_the_mean_over_every_validation_token_up_to_the_limit(targets):
    (record,) = train(study := horizon(horizons=[1], evaluation_tokens=targets))
    run = Pretraining(plan(study).runs[0].job, torch.device("cpu"), Ranks())
    run.model.load_state_dict(
        load_file(f"results/store/weights/{record.identity}/weights.safetensors")
    )
    (path,) = Path("results/store/data").glob("*/*/validation.bin")
    stream = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.int16)[: targets + 1]
    losses = []
    for inputs, targets in zip(stream[:-1].split(16), stream[1:].split(16), strict=True):
        logits = run.model.embed_tokens(run.model(inputs[None].long()))[0]
        losses += torch.nn.functional.cross_entropy(
            logits, targets.long(), reduction="none"
        ).tolist()
    assert record.result["validation_tokens"] == len(losses) == len(stream) - 1
    assert record.result["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)


def test_a_trunk_that_diverged_is_not_trained_again_and_is_no_error_in_a_run_that_lost():
    study = horizon(grid={"lr": [0.01, 1e12]}, horizons=[1, 2, 3])
    train(horizon(grid={"lr": [1e12]}, horizons=[1]))
    assert [run.tokens_to_train for run in plan(study).runs[4:]] == [0, 0]
    found = report(study, "horizon")
    inherited = train(study)[-1]
    (alone,) = train(horizon(grid={"lr": [1e12]}, horizons=[3]), store="other")
    assert outcome(inherited) == outcome(alone, "other")
    assert inherited.result["train_seconds"] == 0
    for key in ("diverged_at", "tokens", "passes"):
        assert inherited.result[key] == pytest.approx(alone.result[key])
    assert "error" not in set(found["horizon_audit"]["severity"])
