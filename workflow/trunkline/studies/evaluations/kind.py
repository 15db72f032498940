"""The evaluations as a kind of study. The sections that train plan the jobs that score them."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.spec.evaluations import EvaluationsStudy

EVALUATIONS = Kind(
    name="evaluations",
    description="• What the runs of `horizon`, `finetune` and `stages` are scored on, by name.",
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
            "evaluations_changes",
            "evaluations_audit",
        ),
    ),
    latex=TableRule(
        rule="evaluations_latex",
        make=later(f"{__package__}.words:typeset"),
        reads=("evaluations_best",),
        texts=("tables/evaluations.tex",),
    ),
    figures=(
        Figure(
            name="evaluations",
            caption=(
                "The winners' scores on each evaluation, with every seed. Where there are several "
                "budgets, the gaps between lines are beside them, with 95% intervals."
            ),
            tables=("evaluations_best", "evaluations_seeds", "evaluations_gaps"),
            draw=later(f"{__package__}.figures:evaluations_figure"),
        ),
        Figure(
            name="finetune_forgetting",
            caption=(
                "What each configuration of the fine-tune gains on its own held-out rows, against "
                "what it does to the score on each evaluation."
            ),
            tables=("evaluations_best", "evaluations_changes"),
            draw=later(f"{__package__}.figures:forgetting_figure"),
            only_if=lambda study: bool(study.finetune),
        ),
    ),
    words=later(f"{__package__}.words:evaluations_section"),
    trains=False,
    follows=("horizon", "finetune"),
    follows_stages=True,
)
