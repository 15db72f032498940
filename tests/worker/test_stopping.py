"""Ctrl-C, a job's deadline, running out of memory on one rank, and what a job leaves behind."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support.corpora import evaluations
from tests.support.project import RUNS, Project
from tests.support.studies import (
    command,
    finetune,
    horizon,
    job_file,
    outcome,
    plan,
    prepared,
    train,
    trunkline,
)
from trunkline.base import deadline
from trunkline.base.errors import InfrastructureError, InputError
from trunkline.store.attempts import JOURNAL, all_attempts, attempts
from trunkline.store.store import Store
from trunkline.worker import task
from trunkline.worker.runner import run_job

SGD = "import torch\n\ndef sgd(model, lr):\n    return torch.optim.SGD(model.parameters(), lr)\n"
# On the second rank, as a card with little memory would.
TIGHT = """
import torch

def sgd(model, lr):
    def limit(layer, arguments):
        if len(arguments[0]) > 1 and torch.distributed.get_rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.norm.register_forward_pre_hook(limit)
    return torch.optim.SGD(model.parameters(), lr)
"""


def interrupted(gate, step, words, ranks=1, **options):
    """Start a command, press Ctrl-C when its run is at this step, and return what it printed."""
    gate.close_at(step)
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # As from a terminal: in a group of its own, and even if the tests run in the background.
    process = subprocess.Popen(
        words,
        env=os.environ | gate.variables,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )
    gate.processes.append(process)
    gate.wait_at(step, process, ranks)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=120)[0]
    assert process.returncode != 0
    assert "Traceback" not in output, output
    return output


def test_ctrl_c_in_snakemake_saves_a_state_and_is_no_failure(gate, tmp_path):
    project = Project.create(tmp_path / "project")
    project.set_study(study := horizon())
    interrupted(gate, 20, [sys.executable, "-m", "snakemake", RUNS], cwd=project.root)
    done = project.call("trunkline", "status")
    assert done.returncode == 0
    assert "0 failed, 2 waiting" in done.stdout
    assert "stopped by Ctrl-C: saved at step 21" in done.stdout
    project.run(RUNS)
    assert project.table("horizon_runs")["start_tokens"][0] == 21 * 64
    store = Store(project.root / "results/store")
    for record in train(study):
        assert outcome(store.read(record.identity), store.root) == outcome(record)


@pytest.mark.parametrize("kind", ["two watched ranks", "fine-tune"])
def test_ctrl_c_saves_the_state_of_a_run_in_other_processes(gate, kind):
    Path("lab.py").write_text(SGD)
    study, ranks = finetune(), 1
    if kind != "fine-tune":
        study, ranks = horizon(horizons=[0.2], ranks=2, optimizer={"function": "lab:sgd"}), 2
    planned = prepared(study)
    (job,) = planned.runs[0].jobs
    output = interrupted(gate, 2, command("run", job_file(job)), ranks)
    assert "stopped by Ctrl-C: saved at step 3" in output
    assert [attempt.state for attempt in attempts(planned.store, job.identity)] == ["paused"]


def test_a_job_takes_its_time_from_slurms_end_or_else_from_squeue(monkeypatch, tmp_path):
    assert deadline.slurm_seconds_left() is None
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for printed, seconds in {"1-02:03:04": 93_784, "9:30": 570, "UNLIMITED": None}.items():
        Path("squeue").write_text(f"#!/bin/sh\necho {printed}")
        Path("squeue").chmod(0o755)
        assert deadline.slurm_seconds_left() == seconds
    monkeypatch.setenv(deadline.END_VARIABLE, str(int(time.time()) + 1000))
    assert deadline.slurm_seconds_left() == pytest.approx(1000, abs=30)


def test_when_one_rank_runs_out_of_memory_all_start_again_with_fewer_rows():
    Path("lab.py").write_text(TIGHT)
    keys = {"horizons": [0.15], "ranks": 2, "optimizer": {"function": "lab:sgd"}}
    planned = prepared(horizon(**keys, evaluation_tokens=100))
    job = planned.runs[0].job
    with pytest.raises(InputError, match="micro_batch of 2 does not fit"):
        run_job(job_file(job))
    run_job(job_file(job.model_copy(update={"choices": ["micro_batch"]})))
    (named,) = train(horizon(**keys, evaluation_tokens=100, micro_batch=1))
    assert planned.store.read(job.identity).result["loss"] == named.result["loss"]


def test_the_head_waits_until_it_sees_what_a_job_has_stored(monkeypatch):
    planned = plan(study := horizon(horizons=[0.2]))
    jobs = [*planned.to_prepare.values(), planned.runs[0].job]
    Path("task.json").write_text(json.dumps({"jobs": [job_file(job).name for job in jobs]}))
    Path("receipt").touch()
    (record,) = train(study)
    # As on NFS, which remembers that the entry was absent.
    entry = planned.store.run_path(record.identity)
    hidden = entry.rename("hidden")
    monkeypatch.setattr(task, "POLL_SECONDS", 0.01)
    with monkeypatch.context() as patch, pytest.raises(InfrastructureError, match="does not see"):
        patch.setattr(task, "LATENCY_SECONDS", 0)
        task.confirm_task(Path("task.json"), Path("receipt"))
    threading.Timer(0.2, hidden.rename, [entry]).start()
    task.confirm_task(Path("task.json"), Path("receipt"))
    assert entry.is_dir()
    Path("receipt").write_text("the disk is full\n")
    assert trunkline("confirm", "task.json", "receipt").stderr == "the disk is full\n"


def test_jobs_that_end_well_leave_no_file_of_their_own_but_their_hours_count():
    study = horizon(horizons=[0.15], seeds=[1, 2, 3, 4], evaluation_tokens=50) | evaluations()
    train(study)
    store = Store(Path("results/store"))
    assert [path.name for path in (store.root / "attempts").rglob("*")] == [JOURNAL]
    locks = {path.name for path in (store.root / "locks").iterdir()}
    finished = [attempt for attempt in all_attempts(store) if attempt.devices]
    assert len(finished) == 8
    assert all(attempt.state == "finished" and attempt.seconds for attempt in finished)
    assert locks.isdisjoint(attempt.identity for attempt in finished)
    with (store.root / "attempts" / JOURNAL).open("a") as journal:
        journal.write('\n{"identity": "cut sho')
    train(horizon(horizons=[0.15], evaluation_tokens=50))
    assert sum(bool(attempt.devices) for attempt in all_attempts(store)) == 9
