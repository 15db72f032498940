"""The plan of a whole study: a `Section` for each kind, and the data that jobs still need.

`read_study` loads the study, and `make_plan` has each kind plan its section against the store, each
after the stages that it starts from. Planning trains nothing. The rules and the commands all start
from a `Plan`, and `Plan.advanced` plans the undecided sections again after a round of pruning.
"""

import importlib.util
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.base.errors import InputError, lacking
from trunkline.plan.allocation import Misfit, misfits
from trunkline.plan.context import Context
from trunkline.plan.cost import evaluations_cost
from trunkline.plan.kind import Kind, stage_of_part
from trunkline.plan.section import Run, Section
from trunkline.plan.stale import with_staleness
from trunkline.spec.base import WITHHELD, unknown_name
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.scoring_jobs import CheckJob
from trunkline.store.prepared import prepared_meta
from trunkline.store.store import Named, Store
from trunkline.studies.kinds import KINDS, kind_of
from trunkline.studies.study import Study, load_study

LOCAL_STUDY = Path("config/config.yaml")


@dataclass(frozen=True)
class Plan:
    study: Study
    origin: str
    store: Store
    # The plan of each kind that the study asks for, and of each that stands alone.
    parts: dict[str, Section]
    # What jobs need and the store lacks, by identity: first data, and then its checks.
    to_prepare: dict[str, DataJob | CheckJob]
    # Hub names that could not be pinned. Such a plan can be shown, but not run.
    unpinned: set[str]
    context: Context

    @property
    def sections(self) -> dict[str, Section]:
        """The parts that train."""
        return {name: part for name, part in self.parts.items() if kind_of(name).trains}

    @property
    def summarized(self) -> list[Kind]:
        """The kinds that the study's summary speaks of."""
        return [kind for kind in self.study.kinds if not kind.stands_alone]

    @property
    def undecided(self) -> list[str]:
        """The sections whose later runs depend on results that are not in yet."""
        return [name for name, part in self.parts.items() if not part.decided]

    @property
    def decided(self) -> bool:
        return not self.undecided

    @property
    def is_finished(self) -> bool:
        return all(part.is_finished for part in self.parts.values())

    @property
    def runs(self) -> list[Run]:
        return [run for part in self.parts.values() for run in part.runs]

    def followed_by(self, part: str) -> list[str]:
        """List the other sections whose runs a part's tables show."""
        kind = kind_of(part)
        return [
            n
            for n in self.sections
            if n in kind.follows or (kind.follows_stages and kind_of(n).stage)
        ]

    def with_earlier_stages(self, parts: Iterable[str]) -> set[str]:
        """Add to some parts all that they start from, however indirectly."""
        found = set(parts) & self.parts.keys()
        earlier = {name for part in found for name in self.parts[part].starts_from}
        return found | self.with_earlier_stages(earlier) if earlier else found

    def read_by(self, part: str) -> list[str]:
        """List the parts whose results a part's tables need: its own, and those that it follows.

        A model's scores before a stage are those of the stage before.
        """
        needed = {part, *self.with_earlier_stages(self.followed_by(part))}
        return [name for name in self.parts if name in needed]

    def finished(self, part: str) -> list[Named]:
        """Read the rows of a part whose runs are trained and scored."""
        section = self.parts[part]
        done = {run.identity for run in section.runs if not run.jobs}
        return [(self.store.read(key), names) for key, names in section.rows if key in done]

    def checks(self, part: str) -> list[str]:
        """List those of a part's first jobs that have yet to be done, and can be."""
        return [identity for identity in self.parts[part].first_jobs if identity in self.to_prepare]

    def shortage(self, parts: Collection[str] | None = None) -> str | None:
        """Say why these parts cannot be finished here, if work is left and inputs are absent."""
        parts = self.parts if parts is None else parts
        causes = dict.fromkeys(self.context.known.lacking.values())
        left = [name for name, part in self.parts.items() if name in parts and not part.is_finished]
        if not (causes and left):
            return None
        labels = [run.job.label for name in left for run in self.parts[name].runs if run.jobs]
        such_as = f", such as {labels[0]}" if labels else ""
        return (
            f"{self.origin}: {len(labels):,} run(s) have yet to be trained or scored{such_as}. "
            "That cannot be done here, since this is missing:\n"
            + "".join(f"  {cause}\n" for cause in causes)
            + "Bring that here, or run the study where it is. `trunkline partial` draws the "
            "runs that are finished."
        )

    def misfits(self, part: str) -> list[Misfit]:
        return list(misfits(self.store, self.parts[part]))

    def refuse_misfits(self, parts: Collection[str] | None = None) -> None:
        """Raise if a run of these parts cannot fit the card."""
        parts = self.parts if parts is None else parts
        found = (misfit for name in self.parts if name in parts for misfit in self.misfits(name))
        certain = [misfit.words for misfit in found if misfit.is_certain]
        if certain:
            raise InputError("\n".join(certain))

    def refuse_stale(self) -> None:
        for section in self.parts.values():
            if section.stale:
                raise InputError(section.stale[0].words)

    def require_inputs(self) -> None:
        """Raise if the store's notes have had to stand in for any input."""
        for cause in self.context.known.lacking.values():
            raise InputError(cause)

    def warnings(self) -> Iterator[str]:
        """Yield what the user should hear before anything starts."""
        if self.context.known.lacking:
            yield self.shortage() or _from_notes(self)
        for name in self.context.known.unlike_the_bundles():
            yield f"{self.origin}: {name} is not what the bundle's runs read, so they do not count"
        for name, section in self.parts.items():
            yield from section.warnings
            yield from (misfit.words for misfit in self.misfits(name) if not misfit.is_certain)
            if section.retraining:
                yield f"{self.context.place(name)}: {_weights_are_gone(self, section)}"

    def advanced(self, sections: Iterable[str] = ()) -> "Plan":
        """Plan these sections again, or else the undecided ones, and return the new plan."""
        kinds = [kind_of(name) for name in sections or self.undecided]
        return replace(self, parts=self.parts | _plan_parts(self.context, self.study, kinds))


def _from_notes(plan: Plan) -> str:
    first, *others = dict.fromkeys(plan.context.known.lacking.values())
    more = f", and {len(others)} more such" if others else ""
    return f"{first}{more}. The store remembers what its runs were made with, so those are used."


def _weights_are_gone(plan: Plan, section: Section) -> str:
    cost = evaluations_cost(plan.store, section)
    names = dict.fromkeys(name for run in section.retraining for name in run.scoring.lacking)
    unit = "GPU" if plan.study.device == "cuda" else "CPU"
    words = (
        f"the weights of {cost['runs_without_weights']:,} run(s) are gone, so they cannot be "
        f"scored on {', '.join(names)}. To retrain them would take "
        f"{cost['tokens_to_retrain']:,} tokens and about {cost['hours_to_retrain']:,.3g} "
        f"{unit}-hours. To ask for that, add `--config retrain=true`."
    )
    if not section.decided:
        words += " Later rounds of the search can need more: with that flag, `plan` bounds them."
    if any(run.job.runs_a_command for run in section.retraining):
        words += ' It helps only if the trainer writes its model to "weights".'
    return words


def study_files(configfiles: Sequence[Path]) -> Sequence[Path]:
    """Choose the study's files: these, or else the working directory's default, or else ours."""
    return configfiles or [LOCAL_STUDY if LOCAL_STUDY.exists() else assets.DEFAULT_STUDY]


def read_study(configfiles: Sequence[Path], overrides: Mapping[str, Any]) -> tuple[Study, str]:
    """Load the study from these files or the default one, with its name for messages."""
    return load_study(study_files(configfiles), overrides)


def _check_dashboards(context: Context) -> None:
    for key, extra in (("trackio", "trackio"), ("tensorboard", "logs")):
        if getattr(context.study, key) and not importlib.util.find_spec(key):
            raise lacking(key, extra, context.place(key))


def make_plan(study: Study, origin: str, replan: bool = False) -> Plan:
    """Plan every section of a study against its store. `origin` names the study in messages."""
    context = Context(study, origin, replan)
    # This refuses a store in a format that this version cannot read.
    context.store.header()
    if context.store.aliases() and WITHHELD in study.model_dump_json():
        context.known.lacking[WITHHELD] = f'{origin}: the values that begin with "{WITHHELD}"'
    alone = (kind for kind in KINDS.values() if kind.stands_alone and not study.section(kind))
    kinds = [*study.kinds, *alone]
    try:
        parts = _plan_parts(context, study, kinds)
    finally:
        context.digests.save()
    if not all(section.is_finished for section in parts.values()):
        _check_dashboards(context)
    to_prepare = _to_prepare(context.store, parts.values(), bool(context.known.lacking))
    return Plan(study, origin, context.store, parts, to_prepare, context.pins.unreachable, context)


def _plan_parts(context: Context, study: Study, kinds: Iterable[Kind]) -> dict[str, Section]:
    """Plan these kinds. One that starts from another has that planned first."""
    waiting, parts = {kind.name: kind for kind in kinds}, {}
    # The parts that are being planned, each for the one before it.
    path: list[str] = []

    def planned(name: str) -> Section:
        if name in waiting:
            kind = waiting.pop(name)
            path.append(name)
            section = with_staleness(context, kind.plan(context, study.section(kind)))
            parts[name] = context.parts[path.pop()] = section
        return context.parts[name]

    def stage(name: str, place: str) -> tuple[str, Section]:
        known = study.parts_of_stages
        if name not in known:
            raise InputError(f"{place}: {unknown_name('stage', name, known)}")
        if known[name] in path:
            circle = [*map(stage_of_part, path[path.index(known[name]) :]), name]
            raise InputError(
                f"{place}: the stages go round in a circle: {' starts from '.join(circle)}"
            )
        return known[name], planned(known[name])

    context.stage = stage
    for name in list(waiting):
        planned(name)
    return parts


def _to_prepare(
    store: Store, sections: Collection[Section], lacks_inputs: bool
) -> dict[str, DataJob | CheckJob]:
    """Check the data that the store has, and return the jobs for what is still needed."""
    if lacks_inputs:
        return {}
    jobs: dict[str, DataJob | CheckJob] = {}
    checks: dict[str, CheckJob] = {}
    for section in sections:
        runs = [*section.runs, *(run for run, _ in section.pending)]
        wanted = {identity for run in runs for identity in run.needs}
        lacking = set()
        for identity, job in section.data.items():
            prepared = prepared_meta(store, identity)
            if prepared:
                job.check(prepared)
            if not job.satisfied_by(prepared):
                lacking.add(identity)
        # A corpus that no run needs any more is not prepared again only to be searched.
        possible = [job for job in section.checks if job.data.identity not in lacking - wanted]
        wanted.update(identity for job in possible for identity in job.uses)
        jobs |= {key: job for key, job in section.data.items() if key in lacking & wanted}
        checks |= {job.identity: job for job in possible}
    return jobs | checks
