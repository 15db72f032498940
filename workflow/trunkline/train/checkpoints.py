"""Saving a run's state and resuming from it, for every kind of run that can.

This decides when to save, where, and which state to go on from. A run supplies two functions: one
that writes its files into a folder, and one that reads them back. All ranks make the same calls.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import OutOfTimeError, StalledError, warn
from trunkline.base.progress import say
from trunkline.spec.training_jobs import FinetuneJob, PretrainJob
from trunkline.store.entries import DamagedEntryError, remove_entry, write_json
from trunkline.store.provenance import Provenance, provenance
from trunkline.store.states import ORIGINS, RunStates, origins_of
from trunkline.store.store import Store
from trunkline.train.ranks import Ranks

Saved = TypeVar("Saved")


@contextmanager
def written_together(entry: AbstractContextManager[Path], ranks: Ranks) -> Iterator[Path]:
    """Yield an entry's folder to all ranks. The entry appears once they have all written."""
    with ExitStack() as stack:
        name = str(stack.enter_context(entry)) if ranks.first else ""
        yield Path(ranks.from_first(name))
        ranks.wait()
    # Nobody leaves before it is sealed, since the first rank to leave ends them all.
    ranks.wait()


class Checkpoints:
    def __init__(self, job: PretrainJob | FinetuneJob, ranks: Ranks, device_name: str) -> None:
        self.job, self.ranks, self.device_name = job, ranks, device_name
        # The jobs that trained up to this attempt's start.
        self.earlier: list[Provenance] = []
        self.states = RunStates(Store(job.store), job.recipe)
        # The steps at which this attempt began, and at which it last saved.
        self.start = self.saved_step = 0
        self._saved_at = time.monotonic()

    def resume(self, read: Callable[[Path], Saved]) -> Saved | None:
        """Load the latest state that is whole on every rank with `read`, if there is one.

        `read` raises `DamagedEntryError` for any other, which is then removed. It must leave the
        run as it is, since another rank may yet find its own part damaged.
        """
        listed = json.dumps([[state.step, str(state.path)] for state in self.states.usable()])
        for step, name in json.loads(self.ranks.from_first(listed)):
            saved = None
            try:
                earlier = origins_of(Path(name), step)
                saved = read(Path(name))
            except DamagedEntryError as error:
                warn(f"{error}. Going back to an earlier state.")
            if not self.ranks.total(saved is None):
                say(f"continuing from step {step:,}")
                self.start = self.saved_step = step
                self.earlier = earlier
                self._saved_at = time.monotonic()
                return saved
            if self.ranks.first:
                remove_entry(Path(name))
        return None

    def save(self, step: int, write: Callable[[Path], None]) -> None:
        with written_together(self.states.new(step), self.ranks) as folder:
            write(folder)
            if self.ranks.first:
                here = provenance(self.device_name, self.job.recipe.made_from)
                here["step"] = step
                write_json(folder / ORIGINS, [*self.earlier, here])
        self.saved_step, self._saved_at = step, time.monotonic()

    def after_step(
        self, step: int, write: Callable[[Path], None], diverged: Callable[[], object] | None = None
    ) -> None:
        """Save at the fork, at intervals, and when the job's time is up. In that case, stop.

        `diverged` is asked only when a save is due, since its answer makes a GPU wait.
        """
        due, stop = self.due(step)
        if due and not (diverged and diverged()):
            self.save(step, write)
        if stop:
            self.stop(step)

    def due(self, step: int) -> tuple[bool, bool]:
        """Say whether a state has to be saved after this step, and whether to stop then."""
        overdue = time.monotonic() - self._saved_at >= self.job.checkpoint_seconds
        votes = self.ranks.gathered([time_is_up(), overdue])
        stop, overdue = map(bool, votes.sum(0))
        return (stop or overdue or step == self.states.fork) and step > self.saved_step, stop

    def stop(self, step: int) -> NoReturn:
        if step == self.start:
            raise StalledError(f"{self.job.place}: the job's time was too short to evaluate")
        raise OutOfTimeError(f"the job's time is nearly up: saved at step {step:,}")
