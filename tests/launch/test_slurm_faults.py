"""Time limits, cancelled jobs and a killed head, on Slurm."""

import shlex
import signal
import sys
from contextlib import chdir

import pytest

from tests.support.project import RUNS
from tests.support.slurm import needs_slurm, slurm
from tests.support.starts import until
from tests.support.studies import ROOT, horizon, outcome, prepared, train
from trunkline.store.attempts import all_attempts

pytestmark = needs_slurm
# 96 steps, and a state after each.
STUDY = horizon(horizons=[2]) | {"checkpoint_seconds": 0}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("local")):
        return [outcome(record) for record in train(STUDY)]


@pytest.fixture
def first_end(tmp_path, cluster, site, monkeypatch):
    """Lets no warning get past a step's top process. Gives the file with the first job's end."""
    top = [sys.executable, ROOT / "tests/support/startup/top_process.py", tmp_path / "end"]
    shim = tmp_path / "bin/srun"
    shim.parent.mkdir()
    # The plugin's command is `sh -s`, after its flags.
    words = f'{cluster}/bin/srun "${{@:1:$#-2}}" {shlex.join(map(str, top))} "${{@: -2}}"'
    shim.write_text(f"#!/bin/bash\nexec {words}\n")
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", str(shim.parent), prepend=":")
    return tmp_path / "end"


def test_a_run_longer_than_the_time_limit_finishes_over_several_jobs(
    site, gate, uninterrupted, first_end
):
    # No interval comes due, so only the saves at the deadline can carry the run on.
    site.configure(
        STUDY | {"checkpoint_seconds": 600}, partition="short", warning_seconds=10, pilot=False
    )
    # Held until its time is up, so that no machine is fast enough for a single job.
    gate.close_at(20)
    prepared(STUDY, store=str(site.store.root))
    site.start(RUNS, "--retries=0", **gate.variables)
    site.finish()
    assert site.outcomes() == uninterrupted
    *paused, last = site.states_of_attempts()
    assert (set(paused), last) == ({"paused"}, "finished")
    (job,) = site.jobs("train")
    assert (job["TimeLimit"], job["Restarts"]) == ("00:01:00", str(len(paused)))
    # By its own clock, which started late, it would have gone on past that end.
    first = next(attempt for attempt in all_attempts(site.store) if attempt.uses)
    assert first.started + first.seconds < int(first_end.read_text()) + 5


def test_ctrl_c_on_the_head_lets_a_job_save_before_it_is_cancelled(site, gate):
    site.configure(STUDY | {"checkpoint_seconds": 600}, pilot=False)
    gate.close_at(20)
    prepared(STUDY, store=str(site.store.root))
    site.start(RUNS, **gate.variables)
    gate.wait_at(20, site.head)
    site.head.send_signal(signal.SIGINT)
    assert site.head.wait(timeout=200) != 0
    (attempt,) = (attempt for attempt in all_attempts(site.store) if attempt.uses)
    assert (attempt.state, "saved at step 21" in attempt.cause) == ("paused", True)
    until(lambda: site.jobs("train")[0]["JobState"] in ("CANCELLED", "FAILED"))


def test_the_warning_a_requeue_and_scancel_all_end_in_the_uninterrupted_result(
    site, gate, uninterrupted
):
    site.configure(STUDY, pilot=False)
    faults = {20: ["scancel", "--signal=URG"], 40: ["scontrol", "requeue"], 60: ["scancel"]}
    gate.close_at(*faults)
    prepared(STUDY, store=str(site.store.root))
    site.start(RUNS, **gate.variables)
    for step, fault in faults.items():
        gate.wait_at(step, site.head)
        slurm(*fault, site.running_job())
    site.finish()
    assert site.outcomes() == uninterrupted
    assert site.states_of_attempts() == ["paused", "killed", "killed", "finished"]
    assert site.table("horizon_runs")["start_tokens"].item() == 60 * 64


def test_an_edited_study_and_a_killed_head_harm_no_waiting_job(site, gate, uninterrupted):
    site.configure(STUDY, pilot=False, sbatch_flags="--hold")
    (study := site.root / "config/config.yaml").rename(mine := site.root / "mine.yaml")
    gate.close_at(20)
    site.start(RUNS, "--configfile", "mine.yaml", **gate.variables)
    until(site.jobs)
    text = mine.read_text()
    mine.write_text("horizon: [half typed")
    for stage in ("prepare", "train"):
        slurm("scontrol", "release", until(lambda stage=stage: site.jobs(stage))[0]["JobId"])
    gate.wait_at(20, site.head)
    job = site.running_job()
    site.head.send_signal(signal.SIGKILL)
    site.head.wait()

    study.write_text(text)
    site.configure(STUDY, pilot=False)
    assert site.call("snakemake", "--unlock").returncode == 0
    site.start(RUNS)
    logs = site.root / "results/logs"
    until(
        lambda: any(
            "waiting for another job" in log.read_text() for log in logs.glob("*.train.log")
        )
    )
    gate.open_at(20)
    site.finish()
    assert site.outcomes() == uninterrupted
    assert [(a.job_id, a.state) for a in all_attempts(site.store) if a.uses] == [(job, "finished")]
