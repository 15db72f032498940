"""A fine-tune's sweep: each configuration's result, and its validation loss on the way."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from trunkline.report.axes import legend, legend_height, log_axis
from trunkline.report.style import GREY, RED, Look, figure, nth_look, shorten, wrap
from trunkline.studies.finetune.configs import label
from trunkline.studies.finetune.runs import ranked_by, tuned_in
from trunkline.studies.horizon.columns import measure_in
from trunkline.tables.folder import TableFolder

MARKS: dict[str, dict[str, Any]] = {
    "one seed": {"marker": ".", "ms": 4, "alpha": 0.45, "mew": 0},
    "stopped early": {"marker": "v", "ms": 4, "mfc": "none", "mew": 0.8},
    "diverged": {"marker": "x", "ms": 5, "color": RED},
    "winner": {"marker": "o", "ms": 10, "mfc": "none", "color": "black"},
}
BASE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 0.9}
WINNING: dict[str, Any] = {"lw": 1.6, "zorder": 3}
LOSING: dict[str, Any] = {"lw": 0.7, "alpha": 0.55}
# Losses this many times as far above the best as the base's, or the median's, are cut off.
MOST_RISE = 1.5


def _placed(runs: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The runs with an `x` for the first tuned setting, and a `series` for all the others."""
    across, *others = tuned_in(runs) or ["lr"]
    values = runs[across]
    is_log = pd.api.types.is_float_dtype(values) or pd.api.types.is_integer_dtype(values)
    if not (is_log and (values > 0).all()):
        values = values.astype(object).fillna("none").astype(str)
    rows = runs.astype(object).where(runs.notna(), None).to_dict("records")
    series = [label({str(k): v for k, v in row.items()}, others) for row in rows]
    return runs.assign(x=values, series=series, value=runs[ranked_by(runs)]), across


def _draw_results(axis: Axes, runs: pd.DataFrame, looks: dict[str, Look]) -> None:
    for name, rows in runs.groupby("series", sort=False):
        look, ended = looks[str(name)], rows[rows["status"] == "completed"]
        stopped = rows[(rows["status"] == "stopped") & ~rows["x"].isin(ended["x"])]
        means = ended.groupby("x")["value"].mean()
        axis.plot(means.index, means, **look.line)
        axis.plot(ended["x"], ended["value"], ls="", color=look.colour, **MARKS["one seed"])
        axis.plot(
            stopped["x"], stopped["value"], ls="", color=look.colour, **MARKS["stopped early"]
        )
    won = runs[runs["winner"]].groupby("x")["value"].mean()
    axis.plot(won.index, won, ls="", **MARKS["winner"])
    lost = runs.loc[runs["status"] == "diverged", "x"]
    at_the_top = axis.get_xaxis_transform()
    axis.plot(lost, [0.97] * len(lost), ls="", transform=at_the_top, **MARKS["diverged"])
    if pd.api.types.is_numeric_dtype(runs["x"]):
        log_axis(axis, runs["x"], 6)
    else:
        names = [tick.get_text() for tick in axis.get_xticklabels()]
        axis.set_xticks(axis.get_xticks(), [wrap(name, 60 // len(names)) for name in names])
        axis.margins(x=0.2)


def _draw_curves(
    axis: Axes, runs: pd.DataFrame, steps: pd.DataFrame, looks: dict[str, Look]
) -> None:
    by_run = steps.dropna(subset="val_loss").groupby("identity")
    for run in runs[runs["identity"].isin(by_run.groups)].to_dict("records"):
        curve, look = by_run.get_group(run["identity"]), looks[run["series"]]
        weight = WINNING if run["winner"] else LOSING
        points = [0, *curve["step"]], [run["base_val_loss"], *curve["val_loss"]]
        axis.plot(*points, color=look.colour, linestyle=look.dashes, **weight)
        if run["winner"]:
            mark: dict[str, Any] = MARKS["winner"] | {"ms": 6}
            axis.plot(run["best_step"], run["val_loss"], zorder=4, **mark)
    lowest = runs["val_loss"].min()
    rise = max(runs["base_val_loss"].max(), runs["val_loss"].median()) - lowest
    if rise > 0 and axis.get_ylim()[1] > lowest + MOST_RISE * rise:
        axis.set_ylim(lowest - 0.08 * rise, lowest + MOST_RISE * rise)
    axis.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axis.set(xlabel="Step", ylabel="Validation loss (nats)")


def _key(runs: pd.DataFrame, has_a_base: bool) -> list[Artist]:
    is_shown = {
        "one seed": runs["seed"].nunique() > 1,
        "stopped early": (runs["status"] == "stopped").any(),
        "diverged": (runs["status"] == "diverged").any(),
        "winner": runs["winner"].any(),
    }
    marks: dict[str, dict[str, Any]] = {name: {"color": GREY} | mark for name, mark in MARKS.items() if is_shown[name]}
    key: list[Artist] = [Line2D([], [], ls="", label=name, **mark) for name, mark in marks.items()]
    return [*key, Line2D([], [], label="before training", **BASE)] if has_a_base else key


def grid_figure(tables: TableFolder, stem: Path) -> None:
    runs, across = _placed(tables("finetune"))
    measure, validates = measure_in(runs), runs["val_loss"].notna().any()
    name = f"{measure.unit.capitalize()} on {measure.evaluation}" if measure else None
    name = name or "Best validation loss (nats)"
    if runs["value"].isna().all():
        runs, name = runs.assign(value=runs["final_loss"]), "Final training loss (nats)"
    looks = {series: nth_look(number) for number, series in enumerate(runs["series"].unique())}
    labels = {series: shorten(series, 60) for series in looks if series}
    lines = [rows for _, rows in runs.groupby("line", sort=False, dropna=False)]
    height = 0.5 + 2.3 * len(lines) + legend_height(list(labels.values()))
    has_a_base = bool(validates) and not measure
    with figure(stem, height, runs) as canvas:
        grid = canvas.subplots(len(lines), 2 if validates else 1, squeeze=False)
        for axes, line in zip(grid, lines, strict=True):
            _draw_results(axes[0], line, looks)
            axes[0].set(xlabel=across, ylabel=wrap(name, 34))
            for loss in line.groupby("base")["base_val_loss"].mean() if has_a_base else ():
                axes[0].axhline(loss, **BASE)
            if len(lines) > 1:
                axes[0].set_title(shorten(line["line"].iloc[0], 60), loc="left")
            if validates:
                _draw_curves(axes[1], line, tables("finetune_steps"), looks)
        if labels:
            named = [Line2D([], [], label=labels[each], **looks[each].line) for each in labels]
            legend(canvas, named, "upper")
        legend(canvas, _key(runs, has_a_base))
