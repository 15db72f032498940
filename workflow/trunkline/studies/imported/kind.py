"""The imported section as a kind of study."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.studies.imported.spec import ImportedStudy

IMPORTED = Kind(
    name="imported",
    description="• Runs that were trained elsewhere, by name.",
    spec=ImportedStudy,
    plan=later(f"{__package__}.plan:plan_imported"),
    tables=TableRule(
        rule="imported_tables",
        make=later(f"{__package__}.tables:imported_tables"),
        tables=("imported_runs", "imported_curves", "imported_audit"),
    ),
    figures=(
        Figure(
            name="imported",
            caption="The loss curves of runs that were trained elsewhere.",
            tables=("imported_curves",),
            draw=later(f"{__package__}.tables:imported_figure"),
        ),
    ),
    words=later(f"{__package__}.words:imported_section"),
    trains=False,
)
