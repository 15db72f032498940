"""A short trial of a sweep's model on a compute node, so that a fault costs one job and not all.

It verifies the data's checksums, trains a few steps, and checks that a saved state resumes bit for
bit. Then it times training and validation, and saves those speeds for the estimates of the runs.
"""

import itertools
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from trunkline.base.errors import InputError
from trunkline.base.progress import say
from trunkline.store.entries import SCRATCH
from trunkline.store.prepared import damaged_shards
from trunkline.train.device import device_name, synchronize
from trunkline.train.loop import Trainer
from trunkline.train.parallel.tensors import read_state, save_tensors
from trunkline.train.pretrain import Pretraining

# Before the save, and again after it.
RESUME_STEPS = 2
TIMED_STEPS, TIMED_SECONDS = 200, 5.0
TIMED_VALIDATION_BATCHES = 16


def pilot(run: Pretraining) -> None:
    """Try the data, the memory and resuming, and measure the speed.

    Reaching this point has tried the driver.
    """
    say(f"device: {device_name(run.device)}")
    if run.ranks.first:
        _check_data(run)
    say("the data is whole")
    trainer = run.new_trainer(2 * RESUME_STEPS + TIMED_STEPS)
    _check_resume(run, trainer)
    say("a saved state resumes equal")
    speed, evaluation = _steps_per_second(run, trainer), _evaluation_seconds(run)
    if run.ranks.first:
        run.measured(speed, evaluation, "a pilot")
    say(f"{speed * run.recipe.batch_tokens:,.0f} tokens/s, and {evaluation:,.1f} s to evaluate")


def _check_data(run: Pretraining) -> None:
    for corpus in run.data.corpora.values():
        for path, cause in damaged_shards(corpus.path):
            raise InputError(f"{cause}. Delete {path}, and it is made again.")


def _advance(run: Pretraining, trainer: Trainer, steps: int) -> None:
    rates = run.recipe.rates
    for step in range(trainer.step + 1, trainer.step + 1 + steps):
        trainer.update(run.batches(step), rates.factor(min(step, rates.warmup_steps or 1)))


def _same_bits(a: dict[str, Tensor], b: dict[str, Tensor]) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.cpu().flatten().view(torch.uint8)

    return a.keys() == b.keys() and all(torch.equal(bits(a[key]), bits(b[key])) for key in a)


def _check_resume(run: Pretraining, trainer: Trainer) -> None:
    # In the store, so that its disk is tried too.
    states = run.store.root / "states"
    states.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{SCRATCH}pilot-", dir=states) as folder:
        saved, onward = Path(folder, "saved"), Path(folder, "onward")
        for path in (saved, onward):
            _advance(run, trainer, RESUME_STEPS)
            save_tensors(trainer.state(), path)
        trainer.load(read_state(saved))
        equal = _same_bits(trainer.state(), read_state(saved))
        _advance(run, trainer, RESUME_STEPS)
        # Without deterministic kernels, even two uninterrupted runs differ.
        if run.recipe.deterministic:
            equal = equal and _same_bits(trainer.state(), read_state(onward))
    if not equal:
        raise InputError(
            f"{run.job.place}: on {device_name(run.device)} a run that resumes from a saved state "
            "differs from one that goes on, so chained runs would be wrong here"
        )


def _steps_per_second(run: Pretraining, trainer: Trainer) -> float:
    synchronize(run.device)
    began, steps = time.monotonic(), 0
    while steps < TIMED_STEPS and not run.ranks.total(time.monotonic() - began > TIMED_SECONDS):
        _advance(run, trainer, 1)
        steps += 1
    synchronize(run.device)
    return steps / (time.monotonic() - began)


def _evaluation_seconds(run: Pretraining) -> float:
    # The first batch may have to be compiled.
    next(run.validation())
    began = time.monotonic()
    timed = itertools.islice(run.validation(), TIMED_VALIDATION_BATCHES * run.ranks.count)
    tokens = sum(size for _, size in timed)
    synchronize(run.device)
    return float((time.monotonic() - began) * run.data.validation_targets / tokens)
