"""A cluster like a large site's: a QOS, limits, closed partitions and preemption.

No test's client is given the cluster's config other than through SLURM_CONF.
"""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.project import RUNS
from tests.support.slurm import PROFILE, needs_slurm, slurm
from tests.support.starts import until
from tests.support.studies import ROOT, horizon, prepared

pytestmark = needs_slurm
# It saves at step 10, waits there while the file `hold` exists, and its loss tells its start.
TRAINER = """
import os, sys, time
from trunkline.trainer import Request

request = Request()
if not request.start_step:
    with request.saving(10):
        pass
    while os.path.exists(sys.argv[1]):
        time.sleep(0.1)
request.finish(1 + request.start_step / 10)
"""


@pytest.fixture
def cluster(large_cluster):
    return large_cluster


def configure(site, changes=None, device="cpu", **settings):
    """A sweep of a trainer that does next to nothing, with its data prepared."""
    (site.root / "main.py").write_text(TRAINER)
    Path("main.py").write_text(TRAINER)
    trainer = {"command": ["{python}", "main.py", str(Path("hold").absolute())]}
    study = horizon(trainer=trainer, horizons=[1], **changes or {}) | {"device": device}
    site.configure(study, **settings)
    prepared(study, store=str(site.store.root))


def waiting_for(site, words):
    """What `status` prints, once a job waits for this reason."""
    until(lambda: words in site.log.read_text() or site.head.poll() is not None)
    done = site.call("trunkline", "status")
    assert site.head.poll() is None, site.log.read_text()
    return done.stdout


def test_a_submit_limit_and_a_drained_partition_are_waited_out_with_no_attempt(site):
    configure(site, {"seeds": [1, 2]}, partition="closed", qos="single")
    Path("hold").touch()
    site.start(RUNS, "--retries=0")
    shown = waiting_for(site, "sbatch was refused")
    assert re.search(r"waiting \d jobs?: sbatch was refused .*partition not available", shown)
    slurm("scontrol", "update", "PartitionName=closed", "State=UP")
    until(lambda: "QOSMaxSubmitJobPerUserLimit" in site.call("trunkline", "status").stdout)
    assert len(site.jobs("train")) == 1
    Path("hold").unlink()
    site.finish()
    assert site.states_of_attempts() == ["finished"] * 2
    assert [job["QOS"] for job in site.jobs("train")] == ["single"] * 2


def test_a_preempted_job_goes_on_under_every_mode_with_no_attempt(site, tmp_path, cold):
    sites = {}
    Path("hold").touch()
    for mode in ("cancel", "requeue", "suspend"):
        sites[mode] = site.copy(tmp_path / mode)
        configure(sites[mode], partition=mode)
        sites[mode].start(RUNS, "--retries=0")
    try:
        for each in sites.values():
            until(lambda each=each: list(each.store.root.glob("states/*/step-*")))
        urgent = ("--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null", "--mem=9")
        job = slurm("sbatch", "--parsable", *urgent, "--wrap=sleep 600").strip()
        until(lambda: sites["suspend"].jobs()[0]["JobState"] == "SUSPENDED")
        until(lambda: "was preempted" in waiting_for(sites["cancel"], "was preempted"))
        until(lambda: sites["requeue"].jobs()[0]["Restarts"] == "1")
        Path("hold").unlink()
        slurm("scancel", job)
        for each in sites.values():
            each.finish()
    finally:
        for each in sites.values():
            each.head.kill()
    starts = {mode: each.table("horizon_runs")["loss"].item() for mode, each in sites.items()}
    assert starts == {"cancel": 2, "requeue": 2, "suspend": 1}
    assert [job["JobState"] for job in sites["cancel"].jobs()] == ["PREEMPTED", "COMPLETED"]


def documented_sites():
    pages = (path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    blocks = [
        b for page in pages for b in re.findall(r"```yaml\n(# \S*site.yaml.*?)```", page, re.S)
    ]
    assert blocks
    return blocks


@pytest.mark.parametrize("text", documented_sites(), ids=lambda text: text.split("\n")[0])
def test_each_site_file_in_the_docs_is_submitted_as_it_says(site, text):
    configure(site, {"ranks": 2}, device="cuda")
    (site.root / "profiles/slurm/site.yaml").write_text(text)
    site.start(RUNS, "--retries=0")
    site.finish()
    (job,), said = site.jobs("train"), yaml.safe_load(text)
    assert job["Partition"] == said.get("gpu_partition", "cpu")
    assert job["QOS"] == said.get("gpu_qos", said.get("qos", "normal"))
    assert job["Features"] == said.get("gpu_constraint", said.get("constraint", "(null)"))
    gpus = job["TresPerNode" if said.get("gpu_flag") == "gres" else "TresPerJob"]
    assert gpus.endswith(f"gpu:{said['gpu_type']}:2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"sbatch_flags": "--qos=long"},
            'sbatch_flags: Snakemake sets --qos itself. Use the key "qos"',
        ),
        ({"qos": "lnog"}, "Invalid qos specification. Check qos"),
        ({"gpu_type": "h100"}, "configuration is not available. Check .*gpu_type"),
        ({"cluster": "south"}, "No cluster 'south'.* Check cluster"),
    ],
)
def test_a_site_that_would_be_refused_is_named_before_any_work(site, settings, message):
    site.configure(horizon() | {"device": "cuda"}, **settings)
    assert re.search(rf"profiles/slurm/site.yaml: .*{message}", site.refusal(*PROFILE))
    assert not (site.jobs("prepare") or site.store.root.exists())


def test_a_job_that_slurm_will_never_take_fails_with_the_cause_in_status(site):
    configure(site, qos="long", max_minutes=60, warning_seconds=600)
    site.refusal(RUNS, *PROFILE)
    done = site.call("trunkline", "status")
    assert done.returncode == 1
    assert re.search(r"QOSMaxWallDurationPerJobLimit.* Check max_minutes", done.stdout)


def test_the_doctor_sends_one_job_and_says_what_to_change(site, cold):
    site.configure(horizon() | {"device": "cuda"}, gpu_type="a100-80gb", qos="lnog")
    done = site.call("trunkline", "doctor", "--profile", "profiles/slurm")
    assert (done.returncode, done.stdout.split()[:2]) == (1, ["FAILED", "submission:"])

    site.configure(horizon() | {"device": "cuda"}, gpu_type="a100-80gb", qos="long")
    command = [site.python, "-m", "trunkline", "doctor", "--profile", "profiles/slurm", "--json"]
    done = subprocess.run(command, cwd=site.root, capture_output=True, text=True)
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    for name in ("submission", "python", "locks", "renames", "signal"):
        assert checks[name]["verdict"] == "ok", checks[name]
    # This cluster's GPUs are fake, unless the machine has real ones.
    if not Path("/dev/nvidiactl").exists():
        assert (done.returncode, checks["device"]["verdict"]) == (1, "FAILED")
        assert "Check gpu_partition" in checks["device"]["message"]
    assert [job["JobState"] for job in site.jobs("probe")] == ["COMPLETED"]
    assert [path.name for path in site.store.root.iterdir()] == ["locks"]


def test_the_doctor_tries_the_ranks_of_the_widest_job_across_its_nodes(site, cold):
    site.configure(horizon(ranks=2), gpus_per_node=1)
    done = site.call("trunkline", "doctor", "--profile", "profiles/slurm")
    assert done.returncode == 0, done.stdout
    assert "ok      gloo: 2 ranks on 2 node(s) add up their tensors" in done.stdout
    assert "ok      signal: the job knows that Slurm will end it" in done.stdout
