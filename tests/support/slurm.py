"""A private Slurm cluster on loopback, and a project that runs on it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

from tests.support.project import Project
from tests.support.studies import ROOT, outcome
from trunkline.store.attempts import all_attempts
from trunkline.store.store import Store

LOCAL_SLURM = ROOT / "tests" / "local-slurm"
CLUSTER_VARIABLE = "TEST_SLURM_FOLDER"
SYSTEM_PATH = "/usr/sbin:/usr/bin"
needs_slurm = pytest.mark.skipif(
    not all(
        shutil.which(name, path=SYSTEM_PATH) for name in ("slurmctld", "slurmd", "sbatch", "munged")
    ),
    reason="Slurm is not installed (Debian: slurmctld slurmd slurm-client munge)",
)

POLL_FAST = ("--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1")
PROFILE = ("--profile", "profiles/slurm", *POLL_FAST)


def pytest_configure(config):
    """All of pytest's workers share one cluster. The first that needs it starts it."""
    if hasattr(config, "workerinput"):
        return
    folder = Path(tempfile.mkdtemp(prefix="trunkline-slurm-"))
    os.environ[CLUSTER_VARIABLE] = str(folder)

    @config.add_cleanup
    def stop():
        for started in folder.glob("*/pid"):
            subprocess.run([LOCAL_SLURM, "stop", started.parent], check=True)
        shutil.rmtree(folder)


def _started(name, offset, **variables):
    folder = Path(os.environ[CLUSTER_VARIABLE], name)
    # Two checkouts can be tested at once. The system hands out no ports in this range.
    port = 20_000 + 10 * (os.getpid() % 1200) + offset
    with FileLock(folder.with_suffix(".starting")):
        if not (folder / "pid/slurmctld").exists():
            variables |= {"LS_PORT": str(port)}
            subprocess.run([LOCAL_SLURM, "start", folder], check=True, env=os.environ | variables)
    return folder


@pytest.fixture(scope="session")
def cluster():
    return _started("plain", 0)


@pytest.fixture(scope="session")
def large_cluster():
    """With a database, QOS limits and preemption. `local-slurm` has its names."""
    if not all(
        shutil.which(name, path=SYSTEM_PATH) for name in ("slurmdbd", "mariadbd", "mariadb")
    ):
        pytest.skip(
            "no database for Slurm (Debian: slurmdbd mariadb-server-core mariadb-client-core)"
        )
    return _started("site", 3, LS_SITE="1")


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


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

    def start(self, *arguments, **variables):
        self.log = self.root / f"head-{time.time_ns()}.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "snakemake", *arguments, *PROFILE]
            self.head = subprocess.Popen(
                command,
                cwd=self.root,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                # Tests that run in the background inherit a SIGINT that is ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def finish(self):
        assert self.head.wait(timeout=400) == 0, self.log.read_text()

    def running_job(self):
        """Slurm's id of the job that trains now."""
        attempts = all_attempts(self.store)
        (running,) = (a for a in attempts if a.state == "running" and a.uses)
        return running.job_id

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
