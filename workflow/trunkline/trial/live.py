"""Sending a trial's steps to Trackio, from the job's own process.

So the trial is neither slowed nor burdened by it, and its interpreter need not have Trackio.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trunkline.base.errors import first_line, warn
from trunkline.spec.jobs import FinetuneJob, PairJob
from trunkline.store import steplog

POLL_SECONDS = 2.0


def _follow(job: PairJob | FinetuneJob, arm: str, folder: Path, ended: threading.Event) -> None:
    import trackio

    pair = job.kind == "pair"
    label = f"{job.label} arm {arm}" if pair else job.label
    run = trackio.init(
        job.trackio,
        name=f"{label} {job.identity[:8]}",
        config=job.arms[arm].plain(),
        # A pair starts again from its first step, and a single run goes on.
        resume="never" if pair else "allow",
        embed=False,
        auto_log_gpu=False,
        auto_log_cpu=False,
        capture_console=False,
    )
    offset, last = 0, False
    while not last:
        last = ended.wait(POLL_SECONDS)
        steps, offset = steplog.read(folder, offset)
        for step in steps:
            values = {name: value for name, value in vars(step).items() if value is not None}
            run.log(values, step=values.pop("step"))
    trackio.finish()


@contextmanager
def following(job: PairJob | FinetuneJob, arm: str, folder: Path) -> Iterator[None]:
    if not job.trackio or job.recipe.kind == "longest" or job.arms[arm].kind != "finetune":
        yield
        return

    def guarded() -> None:
        try:
            _follow(job, arm, folder, ended)
        except Exception as error:  # No dashboard is worth a run.
            warn(f"Trackio failed, and training goes on without it: {first_line(error)}")

    ended = threading.Event()
    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(timeout=120)
