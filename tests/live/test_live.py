"""Runs in TensorBoard and Trackio while they train, as those tools' own readers see them."""

import json
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.starts import until
from tests.support.studies import (
    command,
    finetune,
    horizon,
    identities,
    job_file,
    oom,
    outcome,
    prepared,
    train,
    trunkline,
    variants,
)
from tests.trial.test_commands import outside
from tests.worker.test_own_code import TRAINER
from trunkline.base.errors import InputError
from trunkline.studies.horizon.audit import read_history

LIVE = {"tensorboard": "live"}
COUNTING_MODEL = """
import torch
from torch import nn

class Counting(nn.Sequential):
    def __init__(self, vocab_size, width):
        head = nn.Linear(width, vocab_size)
        super().__init__(nn.Embedding(vocab_size, width), nn.Dropout(), head)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens):
        self.calls += 1
        return super().forward(tokens) / (1 + self.calls / 100)
"""


@pytest.fixture(autouse=True)
def _own_trackio(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))


def events():
    """Each run's points by tag. Nothing is purged, so a doubled step would show."""
    runs = {}
    for folder in sorted(Path("live").glob("*")):
        reader = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
        tags = reader.Tags()["scalars"]
        runs[folder.name] = {t: [(e.step, e.value) for e in reader.Scalars(t)] for t in tags}
    return runs


def steps_in_events(tag="loss"):
    return [step for run in events().values() for step, _ in run.get(tag, ())]


def trackio_rows():
    """The steps and values in Trackio's database, and in the inbox that it has on NFS."""
    inbox = sorted(Path("trackio").rglob("*.jsonl"))
    records = [json.loads(line) for path in inbox for line in path.read_text().splitlines()]
    rows = [(record["step"], record["metrics"]) for record in records]
    if Path("trackio/tests.db").exists():
        with closing(sqlite3.connect("trackio/tests.db")) as database:
            if database.execute("select 1 from sqlite_master where name = 'metrics'").fetchone():
                stored = database.execute("select step, metrics from metrics").fetchall()
                rows += [(step, json.loads(values)) for step, values in stored]
    return sorted(rows, key=lambda row: row[0])


@pytest.mark.parametrize("storage", ["sqlite", "jsonl"])
def test_a_run_is_seen_before_it_ends_and_a_resumed_one_doubles_no_step(gate, storage, monkeypatch):
    monkeypatch.setenv("TRACKIO_STORAGE_MODE", storage)
    study = horizon(horizons=[1]) | LIVE | {"trackio": "tests"}
    planned = prepared(study)
    (run,) = planned.runs
    job = gate.run_to(30, command("run", job_file(run.job)))
    until(lambda: 30 in steps_in_events() and len(trackio_rows()) >= 30)
    assert not planned.store.has(run.identity)
    assert steps_in_events("val_loss_sample") == [10, 20, 30]
    job.kill()
    job.communicate()

    # Nothing was saved, so it does the first thirty steps again.
    (record,) = train(study)
    losses = list(enumerate(read_history(planned.store, run.identity)["loss"].tolist(), 1))
    ((name, shown),) = events().items()
    assert name == f"sync horizon=1 lr=0.01 seed=42 {run.identity[:8]}"
    assert shown["loss"] == losses
    assert shown["val_loss"] == [(48, pytest.approx(record.result["loss"]))]
    assert [(step, values["loss"]) for step, values in trackio_rows()] == losses


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"methods": ["awc4"], "horizons": [1]},
        {"optimizer": {"function": "schedule_free"}, "horizons": [1]},
        {"ranks": 2, "horizons": [1]},
        {"model": {"function": "net:Counting", "parameters": 5100}, "horizons": [1]},
    ],
    ids=["chained", "packed", "schedule-free", "two ranks", "a model with a memory"],
)
def test_showing_a_run_changes_no_identity_and_no_bit(changes):
    Path("net.py").write_text(COUNTING_MODEL)
    study = horizon(**changes)
    assert identities(study | LIVE) == identities(study)
    shown = [outcome(record, "shown") for record in train(study | LIVE, store="shown")]
    assert shown == [outcome(record) for record in train(study)]
    for run in events().values():
        assert [step for step, _ in run["loss"]] == list(range(1, run["val_loss"][0][0] + 1))
        assert len(run["val_loss_sample"]) >= 5
    assert len(events()) == len(shown)


def test_every_kind_of_run_is_shown():
    Path("trainer.py").write_text(TRAINER.replace("loss(rows))\n", "loss(rows), speed=7)\n"))
    trainer = {"trainer": {"command": "{python} trainer.py"}, "horizons": [1]}
    validated = finetune(data={"validation_fraction": 0.2})
    train(horizon(**trainer) | validated | variants() | oom({"steps": 2}) | LIVE)
    train(outside() | LIVE)
    tags = [set(run) for run in events().values()]
    wanted = [{"speed", "val_loss"}, {"token_accuracy", "val_loss"}, {"token_accuracy"}]
    wanted += [{"reward"}, {"peak_mib"}]
    assert [sum(some <= each for each in tags) for some in wanted] == [1, 1, 3, 2, 2]


def test_dashboards_that_fail_cost_no_run(capfd):
    Path("live").write_text("a file, where a folder should be")
    Path("trackio").write_text("and another")
    (record,) = train(horizon(horizons=[1]) | LIVE | {"trackio": "tests"})
    said = capfd.readouterr().err
    assert record.result["status"] == "completed"
    assert "tensorboard failed, and training goes on" in said
    # Trackio says so in its own words.
    assert str(Path("trackio").absolute()) in said


def test_watching_shows_progress_time_left_and_leaders_until_the_end(gate):
    study = horizon(grid={"lr": [0.0001, 0.01]})
    train(horizon(grid={"lr": [0.0001, 0.01]}, horizons=[1]))
    slow, fast = (run for run in prepared(study).runs if not run.cached)
    job = gate.run_to(60, command("run", job_file(slow.job)))
    watch = command("status", "--watch", "--every", "0.2", "--configfile", "study.yaml")
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
        first = "".join(iter(watcher.stdout.readline, "\n"))
        gate.open_at(60)
        job.communicate()
        record = next(r for r in train(study) if r.identity == fast.identity)
        last = watcher.stdout.read().split("\n\n")[-2]
    assert "2 done, 1 running, 0 failed, 1 waiting" in first
    assert "left, with as many jobs as run now" in first
    assert "3,072 tokens with lr 0.01, the best of 2 run(s)" in first
    assert f"validation loss {record.result['loss']:.4f} after 6,144 tokens with lr 0.01" in last
    assert watcher.returncode == 0


def test_a_switch_in_place_of_a_folder_is_refused():
    with pytest.raises(InputError, match="tensorboard: expected a folder"):
        identities(horizon() | {"tensorboard": True})


def test_status_in_a_folder_without_a_study_says_whose_it_shows():
    assert "so this is Trunkline's default study" in trunkline("status").stderr
