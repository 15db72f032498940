"""The plan of a whole study."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.base.extras import lacking
from trunkline.plan.context import Context
from trunkline.plan.section import Run, Section
from trunkline.spec.jobs import DataJob
from trunkline.store.prepared import prepared_meta
from trunkline.store.store import Store
from trunkline.studies.finetune.plan import plan_finetune
from trunkline.studies.horizon.plan import plan_horizon
from trunkline.studies.imported.plan import plan_imports
from trunkline.studies.oom.plan import plan_oom
from trunkline.studies.study import Study, load_study
from trunkline.studies.variants.plan import plan_variants


@dataclass(frozen=True)
class Plan:
    study: Study
    origin: str
    store: Store
    sections: dict[str, Section]
    # Data that a missing run needs and the store lacks, by identity.
    to_prepare: dict[str, DataJob]
    # Hub names that could not be pinned. Such a plan can be shown, but not run.
    unpinned: set[str]
    context: Context
    imports: list[dict[str, Any]]

    @property
    def parts(self) -> list[str]:
        """Those of the results that the summary speaks of."""
        return [*self.sections, *["imported"] * bool(self.imports)]

    def advanced(self) -> "Plan":
        """With the runs that the sweep asks for now that more results are in."""
        assert self.study.horizon
        sweep = plan_horizon(self.context, self.study.horizon)
        return replace(self, sections=self.sections | {"horizon": sweep})

    @property
    def decided(self) -> bool:
        return all(section.decided for section in self.sections.values())

    @property
    def runs(self) -> list[Run]:
        return [run for section in self.sections.values() for run in section.runs]


def read_study(configfiles: Sequence[Path], overrides: Mapping[str, Any]) -> tuple[Study, str]:
    """Given files replace the default study, which a working directory may have its own of."""
    local = Path("config/config.yaml")
    default = local if local.exists() else assets.DEFAULT_STUDY
    return load_study(configfiles or [default], overrides)


def make_plan(study: Study, origin: str, replan: bool = False) -> Plan:
    context = Context(study, origin, replan)
    context.store.header()
    if study.trackio and not importlib.util.find_spec("trackio"):
        raise lacking("trackio", "trackio", context.place("trackio"))
    sections = {}
    if study.horizon:
        sections["horizon"] = plan_horizon(context, study.horizon)
    if study.variants:
        sections["variants"] = plan_variants(context, study.variants)
    if study.finetune:
        sections["finetune"] = plan_finetune(context, study.finetune)
    if study.oom:
        sections["oom"] = plan_oom(context, study.oom)
    to_prepare = {}
    for section in sections.values():
        wanted = {identity for run in section.missing for identity in run.data}
        for identity, job in section.data.items():
            if meta := prepared_meta(context.store, identity):
                job.check(meta)
            if identity in wanted and not job.satisfied_by(meta):
                to_prepare[identity] = job
    unpinned = context.pins.unreachable
    return Plan(
        study, origin, context.store, sections, to_prepare, unpinned, context, plan_imports(context)
    )
