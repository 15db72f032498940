"""How sure a sweep's answer is."""

from collections.abc import Iterator

import pandas as pd

from trunkline.report.blocks import REAL, TIE, Doubt, Side, side
from trunkline.report.prose import count, escape, listed
from trunkline.stats.intervals import mean_with_interval
from trunkline.studies.horizon.analysis.winners import (
    judging_runs,
    mean_losses,
    tuning_runs,
    winning_runs,
)
from trunkline.studies.horizon.columns import (
    PASSES,
    by_line,
    compared_columns,
    matching,
    settings_label,
    tuned_columns,
    unit_in,
)
from trunkline.studies.horizon.words_sweep import Row, SweepResults, gap_side


def _about_gaps(sweep: SweepResults) -> Iterator[str]:
    sides = set(map(gap_side, sweep.asked.to_dict("records")))
    if sides == {"untested"}:
        yield "One seed gives no interval, so no difference here is shown to be more than luck."
        return
    fewest, most = sweep.asked["seeds"].min(), sweep.asked["seeds"].max()
    seeds = count(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
    words = f"Each comparison rests on {seeds}."
    won = winning_runs(sweep.runs, sweep.best)
    if len(judging_runs(won)) < len(won):
        words += " Other seeds chose the best settings, so luck in that choice inflates no lead."
    elif (sweep.best["configs"] > 1).any():
        words += " They also chose the best settings, and the intervals do not count that luck."
    yield words
    yield f"{REAL} {TIE}" if "tie" in sides else REAL


def runner_up(sweep: SweepResults) -> tuple[Side, str] | None:
    """For a single line at its largest budget: whether its winner's lead is real, and words."""
    stage = tuning_runs(sweep.runs[sweep.runs["horizon"] == sweep.best["horizon"].max()])
    tuned = tuned_columns(stage)
    configs: list[Row] = mean_losses(stage, tuned)[tuned].head(2).to_dict("records")
    if len(configs) < 2:
        return None
    first, second = (matching(stage, config).set_index("seed")["loss"] for config in configs)
    lead, low, high = mean_with_interval(second - first)
    name = settings_label(configs[1], [key for key in tuned if stage[key].nunique() > 1])
    words = f"The best configuration leads the next ({escape(name)}) by {lead:.3g} {unit_in(stage)}"
    found = side(low, high)
    if found == "untested":
        return found, f"{words}. One seed cannot say whether that is luck."
    verdict = "so the two are tied" if found == "tie" else "which is more than the seeds' noise"
    return found, f"{words} (95%: {low:.3g} to {high:.3g}), {verdict}."


def _about_one_line(sweep: SweepResults) -> Iterator[str]:
    last = sweep.best.to_dict("records")[-1]
    if last["seeds"] == 1:
        yield "The loss at the largest budget is from one seed, so its noise is unknown."
    else:
        yield (
            f"The loss at the largest budget is the mean of {last['seeds']} seeds, whose standard "
            f"deviation is {last['loss_sd']:.2g}."
        )
    second = runner_up(sweep)
    if second:
        yield second[1]


def _repeated(runs: pd.DataFrame) -> str:
    """The corpora that some run reads more than once, with the most passes over each."""
    columns = [name for name in runs.columns if name.startswith(PASSES)]
    most = {escape(name.removeprefix(PASSES)): runs[name].max() for name in columns}
    most = most or {"the corpus": runs["passes"].max()}
    return listed(f"{name} {passes:.2f} times" for name, passes in most.items() if passes > 1)


def _about_the_runs(runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[str]:
    lacking = runs.groupby([*compared_columns(runs), "horizon"]).ngroups - len(best)
    if lacking:
        yield (
            f"The fits and comparisons lack {count(lacking, 'point')}, where no configuration "
            "completed with every seed."
        )
    lost = int(runs[runs["winner_seed"]]["loss"].isna().sum()) if "winner_seed" in runs else 0
    if lost:
        yield (
            f"The best settings diverged in {count(lost, 'run')} with an extra seed. The means and "
            "intervals leave those out, which flatters these settings."
        )
    if "passes" in runs and runs["passes"].max() > 1:
        yield (
            f"The longest runs read {_repeated(runs)}. Repeated text helps less than new text, "
            "which bends the curve of loss against tokens."
        )
    if "tokenizer" in runs and runs["tokenizer"].nunique() > 1:
        yield (
            "At equal tokens, a larger vocabulary reads more text and has more parameters. "
            "A difference between tokenizers includes both effects."
        )
    grids = (tuning_runs(line).groupby("horizon").size().nunique() for _, line in by_line(runs))
    if any(kinds > 1 for kinds in grids) and "partial" not in runs:
        yield (
            "Pruning or a limit on the cost left runs out, so the best settings are only the best "
            "of those that were tried."
        )


def _sentences(sweep: SweepResults) -> Iterator[str]:
    if sweep.best.empty:
        return
    if not sweep.varied:
        yield from _about_one_line(sweep)
    elif len(sweep.asked):
        yield from _about_gaps(sweep)
    elif (sweep.best["seeds"] == 1).all():
        yield "Each loss is from one seed, so its noise is unknown."
    if len(sweep.table("horizon_isoflop")):
        yield "A best model size is interpolated between the sizes tried, and has no interval."
    yield from _about_the_runs(sweep.runs, sweep.best)


def doubts(sweep: SweepResults) -> Iterator[Doubt]:
    return map(Doubt, _sentences(sweep))
