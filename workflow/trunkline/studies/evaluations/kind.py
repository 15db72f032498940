"""The evaluations as a kind of study. The sections that train plan the jobs that score them."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.spec.evaluations import EvaluationsStudy

EVALUATIONS = Kind(
    name="evaluations",
    description="• What the runs of `horizon` and `finetune` are scored on, by name.",
    spec=EvaluationsStudy,
    plan=later(f"{__package__}.plan:plan_evaluations"),
    tables=TableRule(
        rule="evaluations_tables",
        make=later(f"{__package__}.tables:evaluations_tables"),
        tables=(
            "evaluations",
            "evaluations_best",
            "evaluations_seeds",
            "evaluations_gaps",
            "evaluations_audit",
        ),
    ),
    figures=(
        Figure(
            name="evaluations",
            caption=(
                "Each evaluation against tokens, for the winners of each line, with every seed. "
                "Beside it are the gaps between lines, with 95% intervals paired by seed and item."
            ),
            tables=("evaluations_best", "evaluations_seeds", "evaluations_gaps"),
            draw=later(f"{__package__}.figures:evaluations_figure"),
        ),
    ),
    words=later(f"{__package__}.words:evaluations_section"),
    trains=False,
    follows=("horizon", "finetune"),
)
