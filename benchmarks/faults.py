"""Send SIGKILL to a chain of runs at seeded random moments, and check what is left each time.

Each job is a fork of this process, so that the kills fall on work and not on imports.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.spec.jobs import Job, write_job
from trunkline.spec.training_jobs import PretrainJob
from trunkline.store.entries import SCRATCH
from trunkline.store.states import RunStates
from trunkline.store.verify import check_store
from trunkline.studies.planner import Plan, make_plan
from trunkline.studies.study import Study
from trunkline.train.loop import Trainer
from trunkline.worker import rank  # noqa: F401  Imported once, before any fork.
from trunkline.worker.runner import run_job

CORPUS = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "corpus.jsonl"
INTERVAL = 0.03
LATEST_KILL = 0.3
SWEEP = {
    "data": {"files": [str(CORPUS)]},
    "model": {"layers": 1, "width": 8, "heads": 2, "ffn_width": 16, "context": 16},
    "batch_size": 4,
    "schedule": {"warmup_steps": 5, "decay_percent": 40},
    "horizons": [1, 2, 4],
}


@dataclass
class Tally:
    kills: int = 0
    in_a_save: int = 0
    chains: int = 0
    wrong_results: int = 0
    damaged_entries: int = 0
    # Kills after which the run went back past a save that had been due and had finished.
    lost_over_an_interval: int = 0
    most_seconds_lost: float = 0.0


def plan(store: Path) -> Plan:
    study = {"store": str(store), "checkpoint_seconds": INTERVAL, "horizon": SWEEP}
    return make_plan(Study.model_validate(study), "faults")


def attempt(job: Job, kill_after: float | None) -> tuple[bool, dict[int, tuple[float, float]]]:
    """Whether the job was killed, and when each of its steps began and ended."""
    write_job(Path("job.json"), job)
    journal = Path("steps")
    descriptor = os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    child = os.fork()
    if not child:
        update = Trainer.update

        def noted(trainer: Trainer, *arguments: Any) -> None:
            began = time.monotonic()
            update(trainer, *arguments)
            os.write(descriptor, f"[{trainer.step}, {began}, {time.monotonic()}]\n".encode())

        Trainer.update = noted
        try:
            with contextlib.redirect_stdout(None):
                run_job(Path("job.json"))
            os._exit(0)
        finally:
            os._exit(1)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(descriptor)
    if code > 0:
        sys.exit(f"{job.label} failed")
    steps = map(json.loads, journal.read_text().splitlines())
    return code < 0, {step: (began, ended) for step, began, ended in steps}


def outcomes(finished: Plan) -> list[Any]:
    store = finished.store
    return [
        (
            store.read(run.identity).result["loss"],
            (store.run_path(run.identity) / "history.safetensors").read_bytes(),
            (store.weights_path(run.identity) / "weights.safetensors").read_bytes(),
        )
        for run in finished.runs
    ]


def after_a_kill(planned: Plan, job: PretrainJob, steps: dict[int, Any], tally: Tally) -> None:
    store = planned.store
    tally.kills += 1
    tally.damaged_entries += sum(bool(damage) for _, damage in check_store(store))
    scratch = [path for path in store.root.rglob(f"{SCRATCH}*") if path.is_dir()]
    tally.in_a_save += any(not (path / "counted").exists() for path in scratch)
    for path in scratch:
        (path / "counted").touch()
    kept = max((state.step for state in RunStates(store, job.recipe).usable()), default=0)
    lost = [times for step, times in steps.items() if step > kept]
    if lost and not store.has(job.identity):
        tally.most_seconds_lost = max(tally.most_seconds_lost, lost[-1][1] - lost[0][0])
        # The last step may be the one that found a save due.
        tally.lost_over_an_interval += len(lost) > 1 and lost[-2][1] - lost[0][0] > INTERVAL


def run_chain(store: Path, moments: random.Random, tally: Tally, kills: int) -> list[Any]:
    for data in plan(store).to_prepare.values():
        attempt(data, None)
    while True:
        planned = plan(store)
        missing = planned.sections["horizon"].missing
        if not missing:
            return outcomes(planned)
        job = missing[0].job
        moment = moments.uniform(0, LATEST_KILL) if tally.kills < kills else None
        killed, steps = attempt(job, moment)
        if killed:
            after_a_kill(planned, job, steps, tally)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    moments, tally = random.Random(options.seed), Tally()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        expected = run_chain(Path("undisturbed"), moments, tally, 0)
        while tally.kills < options.kills:
            found = run_chain(Path(f"store-{tally.chains}"), moments, tally, options.kills)
            tally.chains += 1
            tally.wrong_results += sum(a != b for a, b in zip(found, expected, strict=True))
    print(json.dumps(vars(tally) | {"interval_seconds": INTERVAL}, indent=2))
    sys.exit(bool(tally.wrong_results or tally.damaged_entries or tally.lost_over_an_interval))


if __name__ == "__main__":
    main()
