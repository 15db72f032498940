"""What every run of a sweep has, whichever trainer trains it: its data, states and record.

Our own trainer (`pretrain.py`) and a user's command both build on `SweepRun`. It judges the final
loss, stores the weights and the record, and removes the states that no run needs any more.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from trunkline.data.run_data import RunData
from trunkline.spec.training_jobs import PretrainJob
from trunkline.store.entries import new_entry
from trunkline.store.rates import STEPS_FOR_A_RATE, save_rate
from trunkline.store.roots import Wanted
from trunkline.store.store import Store
from trunkline.train.checkpoints import Checkpoints
from trunkline.train.ranks import Ranks

Writer = Callable[[Path], object]


class Outcome(TypedDict):
    """How a run ended. Only a completed one has a loss."""

    status: Literal["completed", "diverged"]
    loss: float | None
    validation_tokens: NotRequired[int]
    diverged_at: NotRequired[int]
    loss_kernel: NotRequired[str]
    # The micro-batch, chunk and compilation of its last job, which may not be the recipe's.
    used: NotRequired[dict[str, int | bool]]
    # A user's trainer logged steps that its state had already done.
    started_over: NotRequired[bool]


class Seconds(TypedDict):
    train_seconds: float
    evaluation_seconds: float


class SweepRun:
    def __init__(self, job: PretrainJob, ranks: Ranks, device_name: str) -> None:
        self.job, self.recipe, self.ranks = job, job.recipe, ranks
        self.store = Store(job.store)
        self.data = RunData(job)
        self.checkpoints = Checkpoints(job, ranks, device_name)

    def judged(self, loss: float, validation_tokens: int) -> Outcome:
        """Judge a run that has reached its last step. Too high a loss counts as diverged."""
        if self.recipe.is_sound(loss):
            return Outcome(status="completed", loss=loss, validation_tokens=validation_tokens)
        return Outcome(status="diverged", loss=None, diverged_at=self.recipe.rates.steps)

    def keep(
        self,
        outcome: Outcome,
        seconds: Seconds,
        write_weights: Writer | None,
        write_history: Writer,
    ) -> None:
        """Store the weights, then the record, and drop the states that are of no more use."""
        identity = self.recipe.identity
        self.data.check_files()
        others = Wanted.by_others(self.store, self.job.root)
        if write_weights and (self.job.keep.weights != "none" or others.weights_of(identity)):
            with new_entry(self.store.staged_weights(identity)) as folder:
                write_weights(folder)
        result = {**outcome, **self.data.counts(self.checkpoints.start), **seconds}
        origins = self.checkpoints.device_name, self.checkpoints.earlier
        with self.store.new_run(identity, self.recipe.plain(), result, *origins) as folder:
            write_history(folder)
        job = self.job
        self.checkpoints.states.finish(job.keep.states, job.ends_chain, job.kept_forks, others)

    def steps_per_second(self, seconds: Seconds) -> float | None:
        """Compute this attempt's speed, unless it had too few steps to tell."""
        steps = self.recipe.rates.steps - self.checkpoints.start
        return steps / seconds["train_seconds"] if steps >= STEPS_FOR_A_RATE else None

    def save_rate(
        self, steps_per_second: float, evaluation_seconds: float, memory_mb: float, source: str
    ) -> None:
        """Leave a measured speed in the store, for the estimates of runs like this one."""
        measured = {
            "tokens_per_second": steps_per_second * self.recipe.batch_tokens,
            "evaluation_seconds": evaluation_seconds,
            "memory_mb": memory_mb,
            "source": source,
        }
        save_rate(self.store, self.job.rate_key, measured)
