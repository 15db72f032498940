"""Time and peak memory of tokenizing 100 MB and 1 GB of text. Needs 4 GB of temporary disk."""

import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from trunkline.data.documents import python_source
from trunkline.inputs.files import stdlib_files
from trunkline.spec.jobs import write_job
from trunkline.store.prepared import prepared_meta
from trunkline.studies.planner import make_plan
from trunkline.studies.study import Study

MEGABYTES, FILES = (100, 1000), 8
SWEEP = {
    "data": {"files": ["*.jsonl"], "allow_repeats": True},
    "tokenizer": {"vocab_size": 8192},
    "model": {"layers": 1, "width": 16, "heads": 2, "ffn_width": 32, "context": 64},
    # More than the corpus has, so that all of it is prepared.
    "horizons": [100_000],
}


def write_corpus(megabytes: int) -> None:
    """Passages of the built-in corpus, from random places, so that no two are likely the same."""
    text, generator = "".join(map(python_source, stdlib_files())), random.Random(0)
    for number in range(FILES):
        with Path(f"{number}.jsonl").open("w") as file:
            written = 0
            while written < megabytes * 10**6 / FILES:
                start = generator.randrange(len(text))
                passage = text[start : start + generator.randrange(500, 8000)]
                written += file.write(json.dumps({"text": passage}) + "\n")


def resident_mb(process: psutil.Process) -> float:
    total = 0
    with contextlib.suppress(psutil.Error):
        total = sum(one.memory_info().rss for one in (process, *process.children(recursive=True)))
    return total / 1e6


def measure(megabytes: int) -> None:
    write_corpus(megabytes)
    plan = make_plan(Study.model_validate({"horizon": SWEEP}), "preparation")
    (job,) = plan.to_prepare.values()
    write_job(Path("job.json"), job)
    command, peak, began = [sys.executable, "-m", "trunkline", "run", "job.json"], 0.0, time.time()
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, resident_mb(process))
        time.sleep(0.05)
    seconds, meta = time.time() - began, prepared_meta(plan.store, job.identity)
    if process.returncode or not (meta and meta["complete"]):
        sys.exit("the preparation failed")
    tokens = meta["train_tokens"] + meta["validation_tokens"]
    print(
        f"{megabytes:5} MB  {tokens:13,} tokens  {seconds:5.0f} s  peak {peak:.0f} MB", flush=True
    )


if __name__ == "__main__":
    for size in MEGABYTES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            measure(size)
