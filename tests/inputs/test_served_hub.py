"""Models and datasets from a Hub on loopback: what is pinned, what is fetched, and how much."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.hub import serving
from tests.support.studies import horizon, job_file, plan, trunkline, write
from tests.watch.layouts import ENDINGS
from trunkline.launch.site import Site
from trunkline.launch.tasks import Tasks
from trunkline.spec.data_jobs import FetchJob
from trunkline.spec.recipes import HubSource

# It reads as a job does, and then names its peak memory in kB.
READER = """
import sys
from pathlib import Path
from trunkline.data.dataset import Streamed
from trunkline.spec.jobs import read_job

job, size = read_job(Path(sys.argv[1])), 0
for block in Streamed(job, job.recipe.corpus).blocks(None):
    size += sum(map(len, block.train))
    if size >= int(sys.argv[2]):
        break
print(size, Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.fixture
def hub(monkeypatch):
    with serving() as served:
        for name, value in served.variables("hub-home").items():
            monkeypatch.setenv(name, value)
        yield served


def pinned(study):
    """Pin in a process of its own, since this one has already read the Hub's address."""
    write(study)
    done = trunkline("plan", "--configfile", "study.yaml")
    assert (done.returncode, done.stderr) == (0, "")
    return plan(study)


def model(folder, value):
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps({"value": value}))
    Path(folder, "model.safetensors").write_bytes(b"weights")
    return folder


def test_a_trainers_hub_model_is_pinned_and_fetched_and_found_by_name_offline(hub, monkeypatch):
    commit = hub.push("model", model("first", 2))
    reading = (
        "import json, huggingface_hub as hub\n"
        "VALUE = json.load(open(hub.hf_hub_download('lab/model', 'config.json')))['value']"
    )
    Path("main.py").write_text(f"{reading}\n{ENDINGS['trainer']}")
    planned = pinned(
        horizon(trainer={"command": "{python} main.py", "hub_models": "lab/model"}, horizons=[1])
    )
    hub.push("model", model("second", 3))
    tasks = Tasks(planned, Site()).by_identity.values()
    assert [task.purpose for task in tasks] == ["prepare", "fetch", "train"]
    for task in tasks:
        monkeypatch.setenv("HF_HUB_OFFLINE", "0" if task.purpose == "fetch" else "1")
        done = trunkline("run", job_file(task.jobs[0]))
        assert done.returncode == 0, done.stderr
    record = planned.store.read(task.identity)
    assert record.recipe["trainer"]["hub_models"] == [{"hub": "lab/model", "revision": commit}]
    assert record.result["loss"] == 2


def test_gated_weights_say_what_to_do(hub):
    source = HubSource(hub="lab/model", revision=hub.push("model", model("first", 2)))
    hub.gated.add("model.safetensors")
    job = FetchJob(store="store", label="fetch", place="study.yaml: x", source=source, weights=True)
    done = trunkline("run", job_file(job))
    assert done.returncode == 2
    assert "study.yaml: x: cannot fetch lab/model: the Hub refuses. If it is gated" in done.stderr


def read_from_parquet(hub, file_mb, text_mb):
    """Read some text of eight files. Returns the MB that were downloaded, and that were held."""
    # Letters at random, which do not compress, in one row group.
    letters = np.random.default_rng(0).integers(97, 123, file_mb * 10**6, np.uint8)
    ends = np.arange(0, len(letters) + 1, 5000, dtype=np.int32)
    Path("text/data").mkdir(parents=True)
    for number in range(8):
        letters[ends[:-1]] = 65 + number
        texts = pa.StringArray.from_buffers(
            len(ends) - 1, pa.py_buffer(ends), pa.py_buffer(letters)
        )
        name = f"text/data/train-0000{number}-of-00008.parquet"
        parquet.write_table(
            pa.table({"text": texts}), name, compression="none", use_dictionary=False
        )
    hub.push("text", "text")
    (job,) = pinned(
        horizon(data={"hub": "lab/text", "validation_documents": 100})
    ).to_prepare.values()
    command = [sys.executable, "-c", READER, job_file(job), str(text_mb * 10**6)]
    size, peak = map(int, subprocess.check_output(command, env=os.environ).split())
    assert size >= text_mb * 10**6
    return hub.sent / 1e6, peak / 1e3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_300_mb_of_2_gb_of_parquet_download_and_hold_under_500_mb(hub):
    try:
        downloaded, held = read_from_parquet(hub, file_mb=250, text_mb=300)
    finally:
        for path in Path("text/data").glob("*"):
            path.unlink()
    print(f"downloaded {downloaded:.0f} MB, and held {held:.0f} MB")
    assert 300 < downloaded < 500
    assert held < 500
