"""The stages as a kind of study. It trains nothing: a stage has a copy of its sweep's kind."""

from trunkline.plan.kind import STAGES, Figure, Kind, TableRule, later
from trunkline.studies.stages.spec import SWEEPS, StagesStudy

THROUGH_STAGES = Kind(
    name=STAGES,
    description="More sweeps, each under a name. One can start from the winner of another.",
    spec=StagesStudy,
    plan=later("trunkline.studies.evaluations.plan:plan_evaluations"),
    tables=TableRule("stages_table", later(f"{__package__}.tables:stages_table"), ("stages",)),
    figures=(
        Figure(
            name="stages",
            caption=(
                "Each evaluation after each stage, with 95% intervals over seeds and items. A "
                "stroke leads from a winner to those that start from it."
            ),
            tables=("stages",),
            draw=later(f"{__package__}.figures:stages_figure"),
        ),
    ),
    words=later(f"{__package__}.words:stages_section"),
    trains=False,
    follows=SWEEPS,
    follows_stages=True,
)
