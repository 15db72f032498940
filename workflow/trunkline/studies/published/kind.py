"""The published results as a kind of study.

They need no run, only the tables that ship with Trunkline, and have a folder of their own. They get
the sweep's analysis, and those figures of the other kinds that their tables are enough for.
"""

from collections.abc import Collection
from dataclasses import replace

from trunkline.base import assets
from trunkline.base.folders import RESULTS
from trunkline.plan.context import Context
from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.plan.section import Section
from trunkline.store.entries import file_digest
from trunkline.studies.horizon.kind import HORIZON
from trunkline.studies.published.spec import PUBLISHED_KINDS, PublishedStudy


def plan_published(context: Context, study: PublishedStudy) -> Section:
    digests = sorted(map(file_digest, assets.PUBLISHED.glob("*.csv")))
    return Section(runs=[], data={}, rows=[], inputs=digests)


def figures_from(tables: Collection[str]) -> tuple[Figure, ...]:
    """List the figures that every study of their kind has, and that these tables are enough for."""
    return tuple(
        figure
        for kind in PUBLISHED_KINDS
        for figure in kind.figures
        if figure.only_if is None and set(figure.tables) <= set(tables)
    )


assert HORIZON.analysis and HORIZON.latex
TABLES = TableRule(
    rule="published_tables",
    make=later(f"{__package__}.tables:result_tables"),
    tables=("horizon_runs", "horizon_audit", "variants", "variants_summary", "oom_pairs"),
)
ANALYSIS = replace(HORIZON.analysis, rule="published_fit")

PUBLISHED = Kind(
    name="published",
    description="• Whether the default target includes the published results.",
    spec=PublishedStudy,
    plan=later(f"{__package__}.kind:plan_published"),
    tables=TABLES,
    analysis=ANALYSIS,
    latex=replace(HORIZON.latex, rule="published_latex"),
    figures=figures_from(TABLES.tables + ANALYSIS.tables),
    words=later(f"{__package__}.words:published_summary"),
    trains=False,
    folder=RESULTS / "published",
    stands_alone=True,
)
