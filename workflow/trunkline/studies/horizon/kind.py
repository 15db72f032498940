"""The horizon section as a kind of study."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.studies.horizon.spec import Budgets, HorizonStudy


def _has_several_models(study: HorizonStudy) -> bool:
    return len(study.models or ()) > 1


def _has_rivals(study: HorizonStudy) -> bool:
    entries = (study.methods, study.optimizers, study.architectures, study.tokenizers)
    return bool(study.baseline) or any(
        len(each or ()) > 1 for each in (*entries, study.named_mixes)
    )


def _is_isoflop(study: HorizonStudy) -> bool:
    horizons = [model.horizons or study.horizons for model in (study.models or {}).values()]
    return sum(isinstance(each, Budgets) and bool(each.flops) for each in horizons) > 1


HORIZON = Kind(
    name="horizon",
    description="Pretraining runs of growing length, with their settings tuned at each length.",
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
        tables=(
            *("horizon_best", "horizon_fit", "horizon_joint_fit", "horizon_comparison"),
            *("horizon_speedup", "horizon_isoflop", "horizon_isoflop_fit", "horizon_trends"),
        ),
        texts=("tables/horizon_best.tex",),
    ),
    figures=(
        Figure(
            name="horizon",
            caption=(
                "The best validation loss at each token budget, or that of the chosen evaluation, "
                "with each seed, the fitted curve and its 95% band. A doubtful fit is thin and has "
                "no band. Further panels show the gap between lines, paired by seed, and the "
                "distance from the fit."
            ),
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures:horizon_figure"),
        ),
        Figure(
            name="horizon_lr",
            caption="The loss against the learning rate at each horizon, with the winners.",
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
        Figure(
            name="horizon_transfer",
            caption="The loss against the learning rate for every model, and each best rate.",
            tables=("horizon_runs",),
            draw=later(f"{__package__}.figures_transfer:transfer_figure"),
            only_if=_has_several_models,
        ),
        Figure(
            name="horizon_speedup",
            caption=(
                "How many times fewer tokens each line needs for its baseline's loss, with 95% "
                "intervals over seeds. The last panel pools all horizons."
            ),
            tables=("horizon_runs", "horizon_comparison", "horizon_speedup"),
            draw=later(f"{__package__}.figures_claims:speedup_figure"),
            only_if=_has_rivals,
        ),
        Figure(
            name="horizon_isoflop",
            caption="The loss against size at each budget of compute, and the best size's growth.",
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures_claims:isoflop_figure"),
            only_if=_is_isoflop,
        ),
        Figure(
            name="horizon_surface",
            caption=(
                "The loss that the search's model expects over the best, with the runs that it "
                "bought. Other settings are those of each horizon's winner."
            ),
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures_surface:surface_figure"),
            only_if=lambda study: study.prune == "model",
        ),
    ),
    words=later(f"{__package__}.words:horizon_section"),
    also_reads=("imported",),
    advice=later("trunkline.plan.scoring:overlap_advice"),
    leaders=later(f"{__package__}.leaders:leaders"),
    winners=later(f"{__package__}.tables:winning_identities"),
)
