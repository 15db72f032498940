"""Keep-policies, gc, forget, costs and partial results."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

from tests.support.studies import (
    horizon,
    job_file,
    oom,
    plan,
    prepared,
    train,
    trunkline,
    writable,
    write,
)
from trunkline.plan.allocation import section_cost
from trunkline.store.attempts import Attempt, recording
from trunkline.worker.runner import run_job
from trunkline.worker.runners import runner_of

STUDY = ("--configfile", "study.yaml")
STORE = Path("results/store")


def as_json(*arguments):
    done = trunkline(*arguments, *STUDY, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def names(pattern):
    return sorted(path.name for path in STORE.glob(pattern))


def cost(study, **overrides):
    planned = plan(study, **overrides)
    return section_cost(planned.store, planned.sections["horizon"])


@pytest.mark.parametrize(
    ("keep", "forks", "weights"),
    [
        ({}, [43, 86, 129], 3),
        ({"states": "last"}, [129], 3),
        ({"states": "none", "weights": "none"}, [], 0),
    ],
)
def test_a_keep_policy_frees_disk_as_planned_and_never_breaks_a_chain(keep, forks, weights):
    study = horizon(horizons=[1, 2, 3]) | {"keep": keep}
    prepared(study)
    planned = cost(study)["disk_bytes"]
    records = train(study)
    assert [record.result["start_tokens"] // 64 for record in records] == [0, 43, 86]
    assert names("states/*/*") == [f"fork-{step:09}" for step in forks]
    assert len(names("weights/*")) == weights
    assert planned == pytest.approx(
        sum(f.stat().st_size for f in STORE.rglob("*.safetensors")), rel=0.2
    )


def test_gc_is_dry_by_default_and_spares_results_and_what_the_study_can_use():
    old = horizon(tokenizer={"vocab_size": 290})
    train(old)
    train(horizon())
    abandoned, recent = (STORE / "runs" / f".tmp-run-{digit * 32}" for digit in "12")
    for folder in (abandoned, recent):
        folder.mkdir()
    os.utime(abandoned, (1, 1))
    before = sorted(STORE.rglob("*"))
    assert len(as_json("gc")["items"]) == 2 + 1 + 1
    assert [item["path"] for item in as_json("gc", "--also", write(old, "old.yaml"))["items"]] == [
        str(abandoned.absolute())
    ]
    assert sorted(STORE.rglob("*")) == before

    assert as_json("gc", "--delete")["bytes"] > 100_000
    assert [len(names(f"{kind}/[!.]*")) for kind in ("runs", "weights", "tokenizers", "data")] == [
        4,
        4,
        2,
        1,
    ]
    assert names("runs/.*") == [recent.name]
    assert train(horizon(horizons=[3]))[0].result["start_tokens"] == 86 * 64


def test_gc_spares_what_another_studys_running_job_uses():
    train(other := horizon(tokenizer={"vocab_size": 290}, horizons=[1]))
    planned = plan(other)
    job = planned.runs[0].job
    write(oom())
    with (
        planned.store.lock("x"),
        recording(planned.store, Attempt("x", "", "cpu", 1, None, runner_of(job).uses())),
    ):
        assert as_json("gc")["items"] == []
    assert len(as_json("gc")["items"]) == 2


def test_gc_keeps_the_winners_weights_once_the_sweep_is_complete():
    keep = {"keep": {"weights": "winners"}}
    records = train(horizon(grid={"lr": [1e-5, 0.01]}) | keep)
    write(horizon(grid={"lr": [1e-5, 0.01, 0.02]}) | keep)
    assert as_json("gc")["items"] == []
    write(horizon(grid={"lr": [1e-5, 0.01]}) | keep)
    as_json("gc", "--delete")
    assert names("weights/*") == sorted(record.identity for record in records[2:])


def test_forget_where_keeps_to_the_study_unless_told_otherwise():
    (other,) = train(horizon(horizons=[1], seeds=[7]))
    records = train(horizon(grid={"lr": [0.001, 0.01]}))
    where = ("forget", "--where", "lr=1e-2", "--where", "horizon=1")
    assert as_json(*where, "--dry-run") == {"would_forget": [records[2].identity]}
    assert as_json(*where) == {"forgotten": [records[2].identity]}
    assert "Add --whole-store" in trunkline(*where, *STUDY).stderr
    assert as_json(*where, "--whole-store") == {"forgotten": [other.identity]}
    assert len(names("runs/*")) == len(names("weights/*")) == 3
    assert len(names("states/*")) == 1
    assert (
        'unknown key "sed". Did you mean "seed"?'
        in trunkline("forget", "--where", "sed=1", *STUDY).stderr
    )


def test_hours_come_from_a_guess_then_a_pilot_then_a_run_with_evaluation_included():
    study = horizon(seeds=[1, 2], threads=2)
    assert cost(study)["rate_sources"] == ["a guess from the model's size"]
    planned = prepared(study)
    run_job(job_file(planned.runs[0].job.as_pilot()))
    assert names("runs/*") == names("states/*") == []
    (rate,) = (json.loads(path.read_text()) for path in STORE.glob("rates/*"))
    piloted = cost(study)
    seconds = (
        piloted["tokens_to_train"] / rate["tokens_per_second"] + 4 * rate["evaluation_seconds"]
    )
    assert (piloted["cpu_hours"], piloted["gpu_hours"]) == (pytest.approx(2 * seconds / 3600), 0)
    assert piloted["rate_sources"][0].startswith("measured by a pilot on ")
    run_job(job_file(planned.runs[0].job))
    assert cost(study)["rate_sources"][0].startswith("measured by a run on ")
    on_gpus = cost(study, device="cuda")
    assert on_gpus["gpu_hours"] > 0
    assert on_gpus["rate_sources"][0].startswith("a guess, at 20% of the A100's peak")


def test_a_pilot_finds_damaged_data():
    job = prepared(horizon()).runs[0].job.as_pilot()
    (stream,) = STORE.glob("data/*/*/train.bin")
    # As a disk would damage it, with no trace in its time.
    written = stream.stat().st_mtime_ns
    writable(stream).write_bytes(stream.read_bytes()[::-1])
    os.utime(stream, ns=(written, written))
    done = trunkline("run", job_file(job))
    assert done.returncode == 2
    assert "train.bin is damaged" in done.stderr


def test_partial_results_are_kept_apart_and_marked():
    write(horizon() | oom())
    assert "no run has finished yet" in trunkline("partial", *STUDY).stderr
    train(horizon(horizons=[1, 2, 3]))
    train(horizon(horizons=[1], seeds=[43]))
    write(horizon(horizons=[1, 2, 3, 4], seeds=[42, 43]) | oom())
    assert as_json("partial")["finished"] == {"horizon": "4 of 8 runs", "oom": "0 of 1 runs"}
    tables = sorted(Path("results/partial/tables").glob("*.csv"))
    assert {mark for path in tables for mark in pd.read_csv(path)["partial"]} == {"4 of 8 runs"}
    typeset = Path("results/partial/tables/horizon_best.tex").read_text()
    assert "{l}{Partial: 4 of 8 runs}" in typeset
    assert "**These results are partial**" in Path("results/partial/summary.md").read_text()
    assert Path("results/partial/figures/horizon.pdf").exists()
    assert not Path("results/tables").exists()
