"""A fine-tune in a trial's process: an arm of a variant, a try of one length, or a single run.

`Arm.measure` trains one arm of a pair, and records its losses, step times, peak memory and first
gradient. `Arm.fit` only tries whether rows of the full length fit the cap. A single run is not
capped, and goes on to `train/finetune_run.py`.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from trunkline.base.errors import RanOutError
from trunkline.base.progress import say
from trunkline.data.rows import FullRows
from trunkline.spec.combinations import dropouts, model_sizes
from trunkline.spec.recipes import FinetuneRecipe
from trunkline.spec.training_jobs import ArmsJob, FinetuneJob, PairJob
from trunkline.store import steplog
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store
from trunkline.train.finetune import Finetuning
from trunkline.train.finetune_run import run_single
from trunkline.train.loop import Batch, Trainer, finite
from trunkline.train.ranks import Ranks
from trunkline.trial.memory import Memory, open_memory

# The optimizer's moments are there from the second step on.
METERED_STEPS = 2
WARM_UP_TOKENS = 64


def open_run(
    job: ArmsJob, recipe: FinetuneRecipe, device: torch.device, ranks: Ranks
) -> Finetuning:
    data, _ = require_prepared(Store(job.store), recipe.data.identity)
    folder = job.folders.get(getattr(recipe.model, "identity", ""))
    own = job if isinstance(job, FinetuneJob) else None
    rows = (own.rows_folder if own else None) or shard_path(data, 0)
    return Finetuning(recipe, rows, device, job.place, ranks, folder, Store(job.store), own)


def run_finetune(
    job: PairJob | FinetuneJob,
    recipe: FinetuneRecipe,
    device: torch.device,
    ranks: Ranks,
    folder: Path,
) -> dict[str, Any]:
    run = open_run(job, recipe, device, ranks)
    if job.recipe.kind == "longest":
        return Arm(run, open_memory(device, job.place), folder).fit()
    counts = "rows: {conversations:,}, cut: {cut:,}, without targets: {without_targets:,}"
    say(counts.format(**run.rows.counts))
    if isinstance(job, FinetuneJob):
        return run_single(run, job, folder)
    return Arm(run, open_memory(device, job.place), folder).measure()


class Arm:
    def __init__(self, run: Finetuning, memory: Memory, folder: Path) -> None:
        self.run, self.memory, self.folder = run, memory, folder
        self.on_cpu, self.cap = run.device.type == "cpu", run.recipe.cap_mib
        # What is known of the arm even if it runs out.
        self.facts: dict[str, Any] = {}

    @contextmanager
    def _metered(
        self, steps: int, cap: int | None = None, reads_rows: bool = False
    ) -> Iterator[Trainer]:
        """Yield a trainer for a new model, under the cap. Running out raises `RanOutError`.

        Loading the model can take more memory than training does, and is left out of the peak.
        """
        trainer = None
        try:
            try:
                self.memory.settle()
                loaded = self.run.new_trainer(steps)
                if cap:
                    self.memory.cap(cap)
                self.memory.reset_peak()
                trainer = loaded
                yield trainer
            finally:
                self.memory.lift()
        except (RuntimeError, MemoryError, OSError) as error:
            # With no cap, a CPU that runs out is short of host memory, which is no result.
            if (self.on_cpu and not cap) or not self.memory.ran_out(error, self.cap):
                raise
            step = trainer.attempted if trainer else 0
            outcome: dict[str, Any] = {"status": "oom", "failed_step": step}
            if step and reads_rows:
                outcome["longest_row"] = self.run.longest_row(step)
            raise RanOutError(json.dumps(self.facts | outcome)) from None

    def _full_rows(self, size: int, length: int) -> list[Batch]:
        """Make a step of rows that are as long as they can be, in at most two micro-batches.

        The second runs beside the gradient of the first, and later ones add nothing to the peak.
        """
        batch = self.run.batch(FullRows(length, self.run.vocab_size), 0, size)
        return [batch] * min(2, self.run.recipe.accumulation)

    def _warm_up(self) -> None:
        """Take one small step before any cap.

        Under a cap a new thread kills the process, and a late import can hang it.
        """
        recipe = self.run.recipe
        length = min(recipe.max_length, WARM_UP_TOKENS * recipe.ulysses)
        with self._metered(1) as trainer:
            trainer.update(self._full_rows(1, length))

    def _peak(self, batches: list[Batch], cap: int | None = None) -> float:
        with self._metered(METERED_STEPS, cap) as trainer:
            for _ in range(METERED_STEPS):
                trainer.update(batches)
            return float(self.run.ranks.gathered([self.memory.peak_mib()]).max())

    def _train(self, cap: int | None, logged: bool) -> list[steplog.Step]:
        steps = []
        with self._metered(self.run.planned_steps, cap, reads_rows=True) as trainer:
            for step in self.run.steps(trainer, self.memory.take_peak):
                steps.append(step)
                if logged and self.run.ranks.first:
                    steplog.append(self.folder, step)
        return steps

    def fit(self) -> dict[str, Any]:
        """Train on rows of the full length, and return the peak or raise `RanOutError`."""
        recipe = self.run.recipe
        if self.run.origin.pretrained:
            sizes = model_sizes(self.run.origin.config().to_dict())
            self.facts["positions"] = sizes.get("positions")
        self._warm_up()
        peak = self._peak(self._full_rows(recipe.batch_size, recipe.max_length), self.cap)
        return self.facts | {"status": "completed", "peak_mib": peak}

    def measure(self) -> dict[str, Any]:
        """Train the arm, and measure its first gradient, its peak and its steps' times.

        On a CPU, memory and time come from different steps, each on a model of its own. Metering
        there needs an allocator that returns every block at once, which slows some arms far more
        than others.
        """
        run, steps = self.run, []
        self.facts["rows"] = run.rows.counts
        self.facts["dropout"] = run.recipe.dropout and bool(dropouts(run.origin.config().to_dict()))
        if self.cap or not self.on_cpu:
            self._warm_up()
            steps = self._train(self.cap, logged=True)
            self.memory.settle()
        # Otherwise this is the warm-up: after it, imports, threads and kernels are in the baseline.
        gradient = finite(run.first_gradient())
        peaks = [step.memory_mib for step in steps]
        peak = max(peaks) if peaks else self._peak(run.batches(run.largest_step()))
        if self.on_cpu:
            self.memory.unpin()
            steps = self._train(None, logged=not steps)
        measured = {"first_gradient": gradient, "peak_mib": peak, "vocab_size": run.vocab_size}
        return (
            steplog.as_result(steps)
            | self.facts
            | measured
            | {"cores": len(os.sched_getaffinity(0))}
        )
