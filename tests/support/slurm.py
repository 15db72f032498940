"""A private Slurm cluster on loopback, and a project that runs on it."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from tests.support.project import Project
from tests.support.studies import ROOT, outcome
from trunkline.store.attempts import all_attempts
from trunkline.store.states import saved_states
from trunkline.store.store import Store

SYSTEM_PATH = "/usr/sbin:/usr/bin"
needs_slurm = pytest.mark.skipif(
    not all(
        shutil.which(name, path=SYSTEM_PATH) for name in ("slurmctld", "slurmd", "sbatch", "munged")
    ),
    reason="Slurm is not installed (Debian: slurmctld slurmd slurm-client munge)",
)

POLL_FAST = ("--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1")
PROFILE = ("--profile", "profiles/slurm", *POLL_FAST)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    script, folder = ROOT / "tests" / "local-slurm", tmp_path_factory.mktemp("slurm")
    # Each process of pytest has its own.
    port = 26810 + 10 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    subprocess.run([script, "start", folder], check=True, env=os.environ | {"LS_PORT": str(port)})
    yield folder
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
def site(tmp_path, cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(cluster / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{cluster / 'bin'}:{Path(sys.executable).parent}", prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    site = Site.create(tmp_path / 'it\'s a "lab" $study')
    yield site
    with suppress(AttributeError):
        site.head.kill()
    for job in site.jobs():
        subprocess.run(["scancel", job["JobId"]], capture_output=True)
