"""The horizon section as a kind of study.

`HORIZON` names each step of a pretraining sweep: its plan, the tables made from the store, the
analysis of those, the figures and the summary's words. Some figures are drawn only for a study that
has several models, compared lines, budgets in FLOPs or `prune: model`.
"""

from typing import Any

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.studies.horizon.spec import Budgets, HorizonStudy


def _has_several_models(study: HorizonStudy) -> bool:
    return len(study.models or ()) > 1


def _has_rivals(study: HorizonStudy) -> bool:
    entries = (study.lines, study.methods, study.optimizers, study.architectures, study.tokenizers)
    return bool(study.baseline) or any(
        len(each or ()) > 1 for each in (*entries, study.named_mixes)
    )


def _logs_metrics(study: HorizonStudy) -> bool:
    return bool(study.metrics) or any(line.get("metrics") for line in (study.lines or {}).values())


def _entries(study: HorizonStudy, key: str) -> list[Any]:
    """List what the study has under the names of a key such as `models`, as it is written."""
    sections = (study.written, *(study.lines or {}).values())
    return [entry or {} for each in sections for entry in (each.get(key) or {}).values()]


def _forecasts(study: HorizonStudy) -> bool:
    return any(model.get("forecast") for model in _entries(study, "models"))


def _searches_a_mix(study: HorizonStudy) -> bool:
    return any("search" in mix or "decay_search" in mix for mix in _entries(study, "mixes"))


def _is_isoflop(study: HorizonStudy) -> bool:
    horizons = [model.horizons or study.horizons for model in (study.models or {}).values()]
    return sum(isinstance(each, Budgets) and bool(each.flops) for each in horizons) > 1


HORIZON = Kind(
    name="horizon",
    description="Pretraining runs of growing length, with their settings tuned at each length.",
    spec=HorizonStudy,
    plan=later(f"{__package__}.trainable:plan_horizon"),
    tables=TableRule(
        rule="horizon_runs",
        make=later(f"{__package__}.tables:horizon_tables"),
        tables=(
            "horizon_runs",
            "horizon_decisions",
            "horizon_curves",
            "horizon_metrics",
            "horizon_audit",
            *("horizon_forecast", "horizon_back_tests"),
            *("horizon_mix", "horizon_mix_trials", "horizon_mix_effects"),
        ),
    ),
    analysis=TableRule(
        rule="horizon_fit",
        make=later(f"{__package__}.findings:analyse"),
        reads=("horizon_runs",),
        tables=(
            *("horizon_best", "horizon_fit", "horizon_joint_fit", "horizon_comparison"),
            *("horizon_speedup", "horizon_isoflop", "horizon_isoflop_fit", "horizon_trends"),
        ),
    ),
    latex=TableRule(
        rule="horizon_latex",
        make=later(f"{__package__}.findings:typeset"),
        reads=("horizon_runs", "horizon_best", "horizon_comparison"),
        texts=("tables/horizon_best.tex", "tables/horizon_comparison.tex"),
    ),
    figures=(
        Figure(
            name="horizon_forecast",
            caption=(
                "The best loss of each smaller model against compute, the back-tests, and the "
                "forecast with its 95% interval beside the loss that was then measured."
            ),
            tables=("horizon_runs", "horizon_best", "horizon_forecast", "horizon_back_tests"),
            draw=later(f"{__package__}.figures_sizes:forecast_figure"),
            only_if=lambda study: _forecasts(study.horizon),
        ),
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
            name="horizon_mix",
            caption=(
                "What each corpus does for each evaluation, by the laws fitted to the trials: the "
                "change in its score if a tenth of an equal mix is given to that corpus."
            ),
            tables=("horizon_runs", "horizon_mix_effects"),
            draw=later(f"{__package__}.figures_mixes:mix_figure"),
            only_if=lambda study: _searches_a_mix(study.horizon),
        ),
        Figure(
            name="horizon_lr",
            caption="The loss against the learning rate at each horizon, with the winners.",
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures_tuning:rates_figure"),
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
            name="horizon_metrics",
            caption="What the function of metrics has logged of each line's last winner.",
            tables=("horizon_runs", "horizon_metrics"),
            draw=later(f"{__package__}.figures_curves:metrics_figure"),
            only_if=lambda study: _logs_metrics(study.horizon),
        ),
        Figure(
            name="horizon_sizes",
            caption=(
                "The best loss of each model against tokens and compute, with the fit over sizes."
            ),
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures_sizes:sizes_figure"),
            only_if=lambda study: _has_several_models(study.horizon),
        ),
        Figure(
            name="horizon_transfer",
            caption="The loss against the learning rate for every model, and each best rate.",
            tables=("horizon_runs",),
            draw=later(f"{__package__}.figures_tuning:transfer_figure"),
            only_if=lambda study: _has_several_models(study.horizon),
        ),
        Figure(
            name="horizon_speedup",
            caption=(
                "How many times fewer tokens each line needs for its baseline's loss, with 95% "
                "intervals over seeds. The last panel pools all horizons."
            ),
            tables=("horizon_runs", "horizon_comparison", "horizon_speedup"),
            draw=later(f"{__package__}.figures_claims:speedup_figure"),
            only_if=lambda study: _has_rivals(study.horizon),
        ),
        Figure(
            name="horizon_isoflop",
            caption="The loss against size at each budget of compute, and the best size's growth.",
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures_claims:isoflop_figure"),
            only_if=lambda study: _is_isoflop(study.horizon),
        ),
        Figure(
            name="horizon_surface",
            caption=(
                "The loss that the search's model expects over the best, with the runs that it "
                "bought. Other settings are those of each horizon's winner."
            ),
            tables=("horizon_runs", "horizon_best"),
            draw=later(f"{__package__}.figures_tuning:surface_figure"),
            only_if=lambda study: study.horizon.prune == "model",
        ),
    ),
    words=later(f"{__package__}.words:horizon_section"),
    also_reads=("imported",),
    advice=later("trunkline.plan.scoring:overlap_advice"),
    leaders=later(f"{__package__}.tables:leaders"),
    winners=later(f"{__package__}.tables:winning_identities"),
)
