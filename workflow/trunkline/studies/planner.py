"""The plan of a whole study."""

import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.base.extras import lacking
from trunkline.plan.context import Context
from trunkline.plan.kind import Kind
from trunkline.plan.section import Run, Section
from trunkline.spec.jobs import DataJob
from trunkline.store.prepared import prepared_meta
from trunkline.store.store import Store
from trunkline.studies.kinds import KINDS
from trunkline.studies.study import Study, load_study


@dataclass(frozen=True)
class Plan:
    study: Study
    origin: str
    store: Store
    # The plan of each kind that the study asks for, and of each that stands alone.
    parts: dict[str, Section]
    # Data that a missing run needs and the store lacks, by identity.
    to_prepare: dict[str, DataJob]
    # Hub names that could not be pinned. Such a plan can be shown, but not run.
    unpinned: set[str]
    context: Context

    @property
    def sections(self) -> dict[str, Section]:
        """The parts that train."""
        return {name: part for name, part in self.parts.items() if KINDS[name].trains}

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
    def runs(self) -> list[Run]:
        return [run for part in self.parts.values() for run in part.runs]

    def advanced(self) -> "Plan":
        """This plan with the runs that its undecided sections ask for, now that more are in."""
        kinds = [KINDS[name] for name in self.undecided]
        return replace(self, parts=self.parts | _plan_parts(self.context, self.study, kinds))


def read_study(configfiles: Sequence[Path], overrides: Mapping[str, Any]) -> tuple[Study, str]:
    """The study of these files, or else the working directory's default one, or else ours."""
    local = Path("config/config.yaml")
    default = local if local.exists() else assets.DEFAULT_STUDY
    return load_study(configfiles or [default], overrides)


def make_plan(study: Study, origin: str, replan: bool = False) -> Plan:
    context = Context(study, origin, replan)
    # This refuses a store in a format that this version cannot read.
    context.store.header()
    if study.trackio and not importlib.util.find_spec("trackio"):
        raise lacking("trackio", "trackio", context.place("trackio"))
    kinds = [kind for kind in KINDS.values() if study.section(kind) or kind.stands_alone]
    parts = _plan_parts(context, study, kinds)
    to_prepare = _to_prepare(context.store, parts.values())
    return Plan(study, origin, context.store, parts, to_prepare, context.pins.unreachable, context)


def _plan_parts(context: Context, study: Study, kinds: Iterable[Kind]) -> dict[str, Section]:
    return {kind.name: kind.plan(context, study.section(kind)) for kind in kinds}


def _to_prepare(store: Store, sections: Iterable[Section]) -> dict[str, DataJob]:
    """Check the data that the store has, and return the jobs for what missing runs still need."""
    jobs = {}
    for section in sections:
        wanted = {identity for run in section.missing for identity in run.data}
        for identity, job in section.data.items():
            prepared = prepared_meta(store, identity)
            if prepared:
                job.check(prepared)
            if identity in wanted and not job.satisfied_by(prepared):
                jobs[identity] = job
    return jobs
