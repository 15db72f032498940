"""Finding stored results whose identities still match, and which are no longer true all the same.

That has two causes. A user's code has learnt something beside its identity, as that a file was
absent, and that is no longer so. Or a fine-tune is older than the weights that it starts from,
which have been trained again. Either refuses the study by name, until the user has decided.
"""

import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trunkline.plan.context import Context
from trunkline.plan.section import Run, Section, Stale
from trunkline.store.entries import DamagedEntryError
from trunkline.store.evaluations import evaluation_path, has_evaluation, read_evaluation
from trunkline.store.provenance import Provenance, all_observed, first_finished
from trunkline.store.states import Trunks, origins_of, saved_states
from trunkline.watch.observed import Observer
from trunkline.watch.places import Places

FORGET = "`trunkline forget --stale` drops such results, so that they are made again."


class Used(NamedTuple):
    """An entry that a run's results would rest on."""

    path: Path
    made: Provenance
    # How a message names the keys of the code that made it, and what they ignore.
    place: str
    ignored: tuple[str, ...]


class Checker:
    def __init__(self, context: Context) -> None:
        self.context, self.store = context, context.store
        self._trunks = Trunks(context.store)
        self._observer = functools.cache(self._make_observer)

    def _make_observer(self, ignored: tuple[str, ...]) -> Observer:
        return Observer(Places(Path.cwd(), ignored), self.store)

    def _training(self, run: Run, place: str, ignored: tuple[str, ...]) -> Iterator[Used]:
        """List what a run's training rests on: its stored result, or the states it could resume."""
        store, job = self.store, run.job
        if run.cached:
            made = store.read(run.identity).provenance
            yield Used(store.run_path(run.identity), made, place, ignored)
            return
        shared = (s for s in self._trunks.states(job.recipe) if s.step <= job.fork_step)
        states = sorted({*shared, *saved_states(store, run.identity)})
        for state in states:
            with suppress(DamagedEntryError):
                *earlier, last = origins_of(state.path, state.step)
                last["earlier"] = earlier
                yield Used(state.path, last, place, ignored)

    def _used(self, run: Run) -> Iterator[Used]:
        """List the stored results, states and scores of a run that could be stale."""
        snapshots, parents = run.job.snapshots, run.job.recipe.made_from
        ignored = tuple(name for snapshot in snapshots for name in snapshot.ignored)
        if snapshots or parents:
            yield from self._training(run, snapshots[0].place if snapshots else "", ignored)
        for owner, identities in run.scores.items():
            for name, identity in identities.items():
                spec = self.context.study.named_evaluations[name]
                is_own = spec.function or spec.include_path
                can_be_stale = is_own or snapshots or (parents and owner != run.identity)
                if can_be_stale and has_evaluation(self.store, owner, identity):
                    yield Used(
                        evaluation_path(self.store, owner, identity),
                        read_evaluation(self.store, owner, identity).provenance,
                        self.context.place(f"evaluations.{name}"),
                        (*ignored, *(spec.ignored or ())),
                    )

    def stale(self, run: Run) -> Iterator[Stale]:
        for used in self._used(run):
            observed = all_observed(used.made)
            # Where inputs are absent, the study is only redrawn, away from where it ran.
            if observed and not self.context.known.lacking:
                change = self._observer(used.ignored).first_change(observed)
                if change:
                    yield Stale(used.path, f"{used.place}: {change} {FORGET}")
            for parent in filter(self.store.has, run.job.recipe.made_from):
                if "" < used.made["finished"] < first_finished(self.store.read(parent).provenance):
                    yield Stale(
                        used.path,
                        f"{run.job.place}.model: {parent[:12]} has been trained again, and the "
                        f"store has results that started from its earlier weights. {FORGET}",
                    )


def with_staleness(context: Context, section: Section) -> Section:
    """Add its stale entries to a section. The first of them becomes its reason not to start."""
    checker = Checker(context)
    stale = [found for run in section.runs for found in checker.stale(run)]
    return replace(section, stale=stale, refusal=stale[0].words) if stale else section
