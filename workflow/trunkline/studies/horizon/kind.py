"""The horizon section as a kind of study."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.studies.horizon.spec import HorizonStudy


def _has_several_models(study: HorizonStudy) -> bool:
    return len(study.models or ()) > 1


HORIZON = Kind(
    name="horizon",
    description="A sweep over growing token budgets.",
    spec=HorizonStudy,
    plan=later(f"{__package__}.plan:plan_horizon"),
    tables=TableRule(
        rule="horizon_runs",
        make=later(f"{__package__}.tables:horizon_tables"),
        tables=("horizon_runs", "horizon_decisions", "horizon_curves", "horizon_audit"),
    ),
    analysis=TableRule(
        rule="horizon_fit",
        make=later(f"{__package__}.analysis.sweep:analyse"),
        reads=("horizon_runs",),
        tables=("horizon_best", "horizon_fit", "horizon_joint_fit", "horizon_comparison"),
        texts=("tables/horizon_best.tex",),
    ),
    figures=(
        Figure(
            name="horizon",
            caption=(
                "The best validation loss at each token budget, or that of the chosen evaluation, "
                "with each seed, the fitted curve and its 95% band. Where there is a fit, or a "
                "second line, further panels show the distance from the fit and the gap between "
                "lines, paired by seed."
            ),
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures:horizon_figure"),
        ),
        Figure(
            name="horizon_lr",
            caption="The loss against the learning rate at each horizon, with the winner.",
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures_rates:rates_figure"),
        ),
        Figure(
            name="horizon_curves",
            caption=(
                "The training loss along the last winner's trunk, and the decays that leave it."
            ),
            tables=("horizon_runs", "horizon_curves"),
            draw=later(f"{__package__}.figures_curves:curves_figure"),
        ),
        Figure(
            name="horizon_sizes",
            caption=(
                "The best loss of each model against tokens and compute, with the fit over sizes."
            ),
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures_sizes:sizes_figure"),
            only_if=_has_several_models,
        ),
    ),
    words=later(f"{__package__}.words:horizon_section"),
    also_reads=("imported",),
    advice=later("trunkline.plan.scoring:overlap_advice"),
    winners=later(f"{__package__}.tables:winning_identities"),
)
