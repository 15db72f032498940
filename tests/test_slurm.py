"""The Slurm profile, on a private cluster on loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir, suppress
from pathlib import Path

import pytest
import yaml

from project import RUNS, Project
from studies import ROOT, horizon, oom, outcome, train, variants
from trunkline.store.attempts import all_attempts
from trunkline.store.states import saved_states
from trunkline.store.store import Store

SYSTEM_PATH = "/usr/sbin:/usr/bin"
pytestmark = pytest.mark.skipif(
    not all(
        shutil.which(name, path=SYSTEM_PATH) for name in ("slurmctld", "slurmd", "sbatch", "munged")
    ),
    reason="Slurm is not installed (Debian: slurmctld slurmd slurm-client munge)",
)

POLL_FAST = ("--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1")
PROFILE = ("--profile", "profiles/slurm", *POLL_FAST)
# About 5,000 steps, so that there is time to interfere.
LONG = horizon(data={"allow_repeats": True}, horizons=[100]) | {"checkpoint_seconds": 0.3}


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    script, folder = ROOT / "tests" / "local-slurm", tmp_path_factory.mktemp("slurm")
    subprocess.run([script, "start", folder], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", f"{folder / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield
    subprocess.run([script, "stop", folder], check=True)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def until(condition, seconds=240):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(0.1)
    return found


class Site(Project):
    def configure(self, study, **site):
        self.set_study(study)
        if site:
            (self.root / "profiles/slurm/site.yaml").write_text(yaml.safe_dump(site))
        self.store = Store(self.root / "results" / "store")

    def jobs(self, stage=""):
        """Slurm's own record of this project's jobs."""
        lines = slurm("scontrol", "show", "job", "--oneliner").splitlines()
        own = (line for line in lines if f"WorkDir={self.root} " in line)
        records = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in own)
        return [job for job in records if job.get("Comment", "").endswith(stage)]

    def start(self, *arguments):
        self.log = self.root / f"head-{time.time_ns()}.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "snakemake", *arguments, *PROFILE]
            self.head = subprocess.Popen(command, cwd=self.root, stdout=log, stderr=log)

    def finish(self):
        assert self.head.wait(timeout=400) == 0, self.log.read_text()

    def training(self, beyond=0):
        """Wait until the running attempt has saved a state past `beyond`."""

        def look():
            for attempt in all_attempts(self.store):
                if attempt.state == "running" and attempt.uses:
                    steps = [s.step for key in attempt.uses for s in saved_states(self.store, key)]
                    if max(steps, default=0) > beyond:
                        return attempt.job_id, max(steps)
            assert self.head.poll() is None, self.log.read_text()
            return None

        return until(look)

    def states_of_attempts(self):
        return [attempt.state for attempt in all_attempts(self.store) if attempt.uses]

    def outcomes(self):
        return sorted(
            outcome(self.store.read(key), self.store.root) for key in self.store.identities()
        )


@pytest.fixture
def site(tmp_path):
    site = Site.create(tmp_path / 'it\'s a "lab" $study')
    yield site
    with suppress(AttributeError):
        site.head.kill()
    for job in site.jobs():
        subprocess.run(["scancel", job["JobId"]], capture_output=True)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("local")):
        return [outcome(record) for record in train(LONG)]


def test_three_sections_finish_on_the_unedited_profile_with_the_local_losses(site):
    study = horizon(threads=2) | variants() | oom()
    site.configure(study)
    site.start()
    local = train(study)
    site.finish()
    for record in local[:2]:
        assert outcome(site.store.read(record.identity), site.store.root) == outcome(record)
    for record, key in zip(local[2:], ("losses", "weights_sha256"), strict=True):
        stored = site.store.read(record.identity)
        assert [stored.result[arm][key] for arm in "ab"] == [
            record.result[arm][key] for arm in "ab"
        ]
        assert stored.provenance["job_id"]
    assert (site.root / "results/figures/oom.pdf").exists()

    assert [len(site.jobs(stage)) for stage in ("prepare", "pilot", "train", "")] == [2, 1, 4, 7]
    assert sorted(job["NumCPUs"] for job in site.jobs("train")) == ["1", "1", "2", "2"]
    asked = dict(
        re.findall(r"Job (\d+) has been submitted with SLURM jobid (\d+)", site.log.read_text())
    )
    assert set(asked.values()) == {job["JobId"] for job in site.jobs()}
    for job in site.jobs():
        assert (job["JobState"], job["Partition"]) == ("COMPLETED", "cpu")
        assert "TresPerJob" not in job
        assert 1000 <= int(job["MinMemoryNode"].removesuffix("M")) <= 2500


def test_ranks_on_two_nodes_under_a_head_job_equal_ranks_on_this_machine(site):
    study = horizon(ranks=2)
    site.configure(study, gpus_per_node=1, runs_per_job=2, max_memory_mb=1100)
    submit = ["sbatch", "--parsable", "profiles/slurm/head.sbatch", RUNS, *POLL_FAST]
    head = subprocess.run(submit, cwd=site.root, capture_output=True, text=True).stdout.strip()
    local = sorted(map(outcome, train(study)))
    until(lambda: not slurm("squeue", "--noheader", "--jobs", head))
    assert (site.root / RUNS).exists(), (site.root / f"trunkline-head-{head}.log").read_text()
    assert site.outcomes() == local
    (job,) = site.jobs("train")
    assert (job["NumNodes"], job["NodeList"], job["MinMemoryNode"]) == ("2", "n[1-2]", "1100M")


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this test needs the GPUs to be fake")
@pytest.mark.parametrize(
    ("settings", "stage", "field"),
    [({}, "pilot", "TresPerJob"), ({"gpu_flag": "gres", "pilot": False}, "train", "TresPerNode")],
    ids=["gpus", "gres"],
)
def test_only_training_asks_for_gpus_and_a_fault_costs_one_job(site, settings, stage, field):
    study = horizon(ranks=2, threads=3, seeds=[1, 2, 3] if stage == "pilot" else [1])
    site.configure(study | {"device": "cuda"}, gpu_partition="gpu", gpu_type="fake", **settings)
    assert 'the study asks for "device: cuda"' in site.refusal(*PROFILE)
    prepare, job = site.jobs()
    assert prepare["Partition"] == "cpu"
    assert not {"TresPerJob", "TresPerNode"} & set(prepare)
    assert job["Comment"].endswith(stage)
    assert (job["Partition"], job["NumCPUs"]) == ("gpu", "6")
    assert job[field].endswith("gpu:fake:2")

    done = site.call("trunkline", "status", "--json")
    (failed,) = (
        job for job in json.loads(done.stdout)["horizon"]["jobs"] if job["state"] == "failed"
    )
    assert (done.returncode, failed["job_id"], failed["attempts"]) == (1, job["JobId"], 1)
    assert failed["cause"] in Path(failed["log"]).read_text()


def test_a_run_longer_than_the_time_limit_finishes_over_several_jobs(site, uninterrupted):
    # No interval comes due, so only the saves at the warning can carry the run on.
    site.configure(
        LONG | {"checkpoint_seconds": 600}, partition="short", warning_seconds=54, pilot=False
    )
    site.start(RUNS, "--retries=0")
    site.finish()
    assert site.outcomes() == uninterrupted
    *paused, last = site.states_of_attempts()
    assert (set(paused), last) == ({"paused"}, "finished")
    (job,) = site.jobs("train")
    assert (job["TimeLimit"], job["Restarts"]) == ("00:01:00", str(len(paused)))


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
