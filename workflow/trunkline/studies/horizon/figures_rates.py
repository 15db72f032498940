"""Loss against lr: a panel for each line and horizon, and a curve for each other setting."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from trunkline.report.axes import legend, legend_height, log_axis
from trunkline.report.style import GREY, RED, Look, figure, looks, nth_look, wrap
from trunkline.studies.horizon.analysis.winners import tuning_runs
from trunkline.studies.horizon.columns import (
    by_line,
    horizon_words,
    line_label,
    matching,
    ranked,
    settings_label,
    tuned_columns,
    unit_in,
    varied_columns,
)
from trunkline.tables.folder import TableFolder

PANELS_ACROSS = 5
# A run this many times further above the best than the third quartile is would flatten its panel.
FAR_OFF = 4


def rates_figure(tables: TableFolder, stem: Path) -> None:
    runs, best = tuning_runs(ranked(tables("horizon_runs"))), tables("horizon_best")
    others = varied_columns(runs)
    labels = [settings_label(run, others) or "no option" for run in runs.to_dict("records")]
    runs = runs.assign(curve=labels)
    curves = list(runs.sort_values(others)["curve"].unique())
    lines = [(names, line, sorted(set(line["horizon"]))) for names, line in by_line(runs)]
    # A lone curve can have its method's colour.
    line_looks = looks([names for names, *_ in lines])
    styles = [
        {c: nth_look(n) if others else look for n, c in enumerate(curves)} for look in line_looks
    ]
    across = min(PANELS_ACROSS, max(len(horizons) for *_, horizons in lines))
    rows = [
        (names, line, horizons[first : first + across], style)
        for (names, line, horizons), style in zip(lines, styles, strict=True)
        for first in range(0, len(horizons), across)
    ]
    with figure(stem, 0.6 + 1.75 * len(rows) + legend_height(curves), runs) as canvas:
        grid = canvas.subplots(len(rows), across, squeeze=False)
        for axes, (names, line, shown, style) in zip(grid, rows, strict=True):
            for axis, horizon in zip(axes, shown, strict=False):
                stage, later = line[line["horizon"] == horizon], line[line["horizon"] > horizon]
                following = later[later["horizon"] == later["horizon"].min()]
                winner = matching(best, names | {"horizon": horizon})
                _draw_stage(axis, stage, following, winner, style)
                log_axis(axis, line["lr"], 2.5 if across > 3 else 5)
                axis.set_title(f"horizon {horizon_words(horizon)}")
            for axis in axes[len(shown) :]:
                axis.remove()
            axes[0].set_ylabel(f"{wrap(line_label(names))}\nloss ({unit_in(runs)})")
        for axis in grid[-1]:
            axis.set_xlabel("Peak lr")
        if others:
            named = [Line2D([], [], label=c, **nth_look(n).line) for n, c in enumerate(curves)]
            legend(canvas, named, "upper")
        legend(canvas, _key())


def _draw_stage(
    axis: Axes,
    stage: pd.DataFrame,
    following: pd.DataFrame,
    winner: pd.DataFrame,
    styles: dict[str, Look],
) -> None:
    # A mean over other seeds than its neighbour's would show their luck as an effect of the lr.
    seeds = stage.groupby("seed").size()
    shared = stage[stage["seed"].isin(seeds.index[seeds == seeds.max()])]
    going_on = set(zip(following["curve"], following["lr"], strict=True))
    for curve, runs in shared.groupby("curve"):
        look = styles[str(curve)]
        means = runs.groupby("lr")["loss"].mean(skipna=False)
        axis.plot(runs["lr"], runs["loss"], ".", color=look.colour, alpha=0.3, ms=2.5, mew=0)
        axis.plot(means, linewidth=0.8, **look.line)
        pruned = means[[bool(going_on) and (curve, lr) not in going_on for lr in means.index]]
        axis.plot(pruned, mfc="white", mew=0.7, **look.points)
    for won in winner.to_dict("records"):
        runs = matching(shared, {name: won[name] for name in tuned_columns(stage)})
        axis.plot(won["lr"], runs["loss"].mean(), "o", ms=8, mfc="none", color="black", mew=0.8)
        if not math.isnan(won["lr_optimum"]):
            axis.axvline(won["lr_optimum"], color=GREY, linestyle=":", linewidth=0.8, zorder=0)
    diverged = stage.loc[stage["status"] == "diverged", "lr"].unique()
    top = axis.get_xaxis_transform()
    axis.plot(diverged, [0.97] * len(diverged), "x", color=RED, transform=top, markersize=5)
    axis.yaxis.set_major_locator(MaxNLocator(4))
    axis.margins(y=0.1)
    _cut_off(axis, shared.dropna(subset="loss"))
    axis.tick_params(labelsize=7)


def _cut_off(axis: Axes, runs: pd.DataFrame) -> None:
    """Leave losses that are far above the rest off the axis, and mark their rates."""
    least, usual = runs["loss"].quantile([0, 0.75])
    far = runs["loss"] > least + FAR_OFF * (usual - least)
    if far.any() and usual > least:
        span = runs.loc[~far, "loss"].max() - least
        axis.set_ylim(least - 0.1 * span, least + 1.2 * span)
        rates, top = runs.loc[far, "lr"].unique(), axis.get_xaxis_transform()
        axis.plot(rates, [0.97] * len(rates), "^", color=GREY, transform=top, markersize=4)


def _key() -> list[Line2D]:
    symbols: dict[str, dict[str, Any]] = {
        "one seed": {"marker": ".", "markersize": 3},
        "mean": {"marker": "o", "markersize": 3},
        "then pruned": {"marker": "o", "markersize": 3.5, "markerfacecolor": "white"},
        "winner": {"marker": "o", "markersize": 8, "markerfacecolor": "none", "color": "black"},
        "fitted best lr": {"linestyle": ":"},
        "off the scale": {"marker": "^", "markersize": 4},
        "diverged": {"marker": "x", "markersize": 5, "color": RED},
    }
    plain: dict[str, Any] = {"color": GREY, "linestyle": ""}
    return [Line2D([], [], label=label, **plain | look) for label, look in symbols.items()]
