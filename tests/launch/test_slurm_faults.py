"""Time limits, cancelled jobs and a killed head, on Slurm."""

import signal
import time
from contextlib import chdir

import pytest

from tests.support.project import RUNS
from tests.support.slurm import needs_slurm, slurm, until
from tests.support.studies import horizon, outcome, train
from trunkline.store.attempts import all_attempts

pytestmark = needs_slurm
# Over 3,000 steps, so that there is time to interfere.
LONG = horizon(data={"allow_repeats": True}, horizons=[70]) | {"checkpoint_seconds": 0.3}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("local")):
        return [outcome(record) for record in train(LONG)]


@pytest.mark.long
def test_a_run_longer_than_the_time_limit_finishes_over_several_jobs(site, uninterrupted):
    # No interval comes due, so only the saves at the warning can carry the run on.
    site.configure(
        LONG | {"checkpoint_seconds": 600}, partition="short", warning_seconds=20, pilot=False
    )
    site.start(RUNS, "--retries=0")
    # Held still until its warning is due, so that no machine is fast enough for a single job.
    (attempt,) = until(lambda: [a for a in all_attempts(site.store) if a.uses])
    slurm("scancel", "--signal=STOP", attempt.job_id)
    time.sleep(max(0, attempt.started + 38 - time.time()))
    slurm("scancel", "--signal=CONT", attempt.job_id)
    site.finish()
    assert site.outcomes() == uninterrupted
    *paused, last = site.states_of_attempts()
    assert (set(paused), last) == ({"paused"}, "finished")
    (job,) = site.jobs("train")
    assert (job["TimeLimit"], job["Restarts"]) == ("00:01:00", str(len(paused)))


@pytest.mark.long
def test_the_warning_a_requeue_and_scancel_all_end_in_the_uninterrupted_result(site, uninterrupted):
    site.configure(LONG, pilot=False)
    site.start(RUNS)
    step = 0
    for interference in (["scancel", "--signal=URG"], ["scontrol", "requeue"], ["scancel"]):
        job, step = site.training(beyond=step)
        count = len(site.states_of_attempts())
        slurm(*interference, job)
        until(lambda count=count: len(site.states_of_attempts()) > count)
    site.finish()
    assert site.outcomes() == uninterrupted
    assert site.states_of_attempts() == ["paused", "killed", "killed", "finished"]
    assert site.table("horizon_runs")["start_tokens"].item() >= step * 64


@pytest.mark.long
def test_an_edited_study_and_a_killed_head_harm_no_waiting_job(site, uninterrupted):
    site.configure(LONG, pilot=False, sbatch_flags="--hold")
    (study := site.root / "config/config.yaml").rename(mine := site.root / "mine.yaml")
    site.start(RUNS, "--configfile", "mine.yaml")
    until(site.jobs)
    text = mine.read_text()
    mine.write_text("horizon: [half typed")
    for stage in ("prepare", "train"):
        slurm("scontrol", "release", until(lambda stage=stage: site.jobs(stage))[0]["JobId"])
    job, _ = site.training()
    site.head.send_signal(signal.SIGKILL)
    site.head.wait()

    study.write_text(text)
    site.configure(LONG, pilot=False)
    assert site.call("snakemake", "--unlock").returncode == 0
    site.start(RUNS)
    site.finish()
    assert site.outcomes() == uninterrupted
    assert [(a.job_id, a.state) for a in all_attempts(site.store) if a.uses] == [(job, "finished")]
