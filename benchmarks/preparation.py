"""Tokenizing text: its speed beside the tokenizer alone, in one job and in four, and its memory.

It needs 4 GB of temporary disk.
"""

import contextlib
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from trunkline.data.documents import documents, python_source
from trunkline.data.tokenizer import Encoder
from trunkline.inputs.files import stdlib_files
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.jobs import write_job
from trunkline.store.entries import file_digest
from trunkline.store.store import Store
from trunkline.studies.planner import make_plan
from trunkline.studies.study import Study

MEGABYTES, FILES, JOBS, BATCH = (100, 1000), 8, 4, 1000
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


def data_job(store: str) -> DataJob:
    plan = make_plan(Study.model_validate({"horizon": SWEEP, "store": store}), "preparation")
    (job,) = plan.to_prepare.values()
    assert isinstance(job, DataJob)
    return job


def run(jobs: list[DataJob]) -> tuple[float, float]:
    """Run jobs side by side, and return their CPU-seconds and the peak memory of any in MB."""
    before, peak, processes = resource.getrusage(resource.RUSAGE_CHILDREN), 0.0, []
    for job in jobs:
        write_job(path := Path(f"{job.identity}.json"), job)
        command = [sys.executable, "-m", "trunkline", "run", str(path)]
        processes.append(psutil.Popen(command, stdout=subprocess.DEVNULL))
    while any(process.poll() is None for process in processes):
        peak = max(peak, *map(resident_mb, processes))
        time.sleep(0.05)
    if any(process.returncode for process in processes):
        sys.exit("the preparation failed")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak


def tokenizer_alone(job: DataJob) -> float:
    """The CPU-seconds that the job's tokenizer takes for the text, once that is in memory."""
    assert job.recipe.tokenizer
    tokenizer = Encoder(Store(job.store).tokenizer_path(job.recipe.tokenizer.identity)).tokenizer
    seconds = 0.0
    for file in job.files:
        texts, began = list(documents([file], "text")), time.process_time()
        for first in range(0, len(texts), BATCH):
            tokenizer.encode_batch_fast(texts[first : first + BATCH], add_special_tokens=False)
        seconds += time.process_time() - began
    return seconds


def shards(store: str) -> dict[Path, str]:
    return {p.relative_to(store): file_digest(p) for p in Path(store).glob("data/*/[0-9]*/*")}


def measure(megabytes: int) -> None:
    write_corpus(megabytes)
    one, divided = data_job("one"), data_job("four")
    text_mb = sum(len(text.encode()) for text in documents(one.files, "text")) / 1e6
    (of_one, peak), alone = run([one]), tokenizer_alone(one)
    steps = [[divided.as_fetch()], [divided.as_part(n, JOBS) for n in range(JOBS)], [divided]]
    of_four = sum(run(jobs)[0] for jobs in steps)
    print(f"{megabytes} MB: one job peaks at {peak:.0f} MB")
    for name, seconds in (("the tokenizer alone", alone), ("one job", of_one), ("four", of_four)):
        print(f"  {name:20}{text_mb / seconds:5.2f} MB a CPU-second  {seconds / alone:.2f} times")
    print(f"  {len(shards('one'))} files, identical: {shards('one') == shards('four')}", flush=True)


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or MEGABYTES):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            measure(size)
