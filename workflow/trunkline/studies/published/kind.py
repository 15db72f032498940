"""The published results as a kind of study."""

from dataclasses import replace

from trunkline.base.folders import RESULTS
from trunkline.plan.kind import Kind, TableRule, later
from trunkline.studies.horizon.kind import HORIZON
from trunkline.studies.published.figures import figures_from
from trunkline.studies.published.spec import PublishedStudy

assert HORIZON.analysis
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
    plan=later(f"{__package__}.plan:plan_published"),
    tables=TABLES,
    analysis=ANALYSIS,
    figures=figures_from(TABLES.tables + ANALYSIS.tables),
    words=later(f"{__package__}.words:published_summary"),
    trains=False,
    folder=RESULTS / "published",
)
