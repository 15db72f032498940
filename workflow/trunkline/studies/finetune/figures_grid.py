"""A fine-tune's sweep: each configuration's result, and its validation loss on the way."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from trunkline.report import venue
from trunkline.report.axes import columns, facets, legend, symbol
from trunkline.report.lettering import SMALL, wrap
from trunkline.report.looks import GREY, Look, distinct_looks
from trunkline.report.marks import DIVERGED, SEED, WINNER, draw_lines, draw_seeds, mark_top
from trunkline.report.style import figure
from trunkline.report.ticks import given_ticks, log_axis, numbers, step_axis
from trunkline.studies.finetune.configs import label
from trunkline.studies.finetune.runs import ranked_by, tuned_in
from trunkline.studies.horizon.columns import measure_in
from trunkline.tables.folder import TableFolder

MARKS: dict[str, dict[str, Any]] = {
    "one seed": SEED,
    "stopped early": {"marker": "v", "ms": 4, "mfc": "none", "mew": 0.8},
    "diverged": DIVERGED,
    "winner": WINNER,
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


def _draw_results(axis: Axes, runs: pd.DataFrame, looks: dict[str, Look], inches: float) -> None:
    """Draw each configuration's result in a panel that is about so many inches wide."""
    if pd.api.types.is_numeric_dtype(runs["x"]):
        log_axis(axis, runs["x"])
        if pd.api.types.is_integer_dtype(runs["x"]):
            # The round values of a rank or a batch size are those that were tried.
            values = sorted(set(runs["x"]))
            given_ticks(axis.xaxis, dict(zip(values, numbers(values), strict=True)))
    else:
        names = list(runs["x"].unique())
        runs = runs.assign(x=runs["x"].map(names.index))
        labels = [wrap(venue.shown(name), 0.9 * inches / len(names), SMALL) for name in names]
        axis.set_xticks(range(len(names)), labels)
        axis.set_xlim(-0.5, len(names) - 0.5)
    completed = runs[runs["status"] == "completed"]
    means = completed.groupby(["series", "x"])["value"].mean().reset_index()
    draw_lines(axis, means, "x", "value", looks, by="series")
    for name, rows in runs.groupby("series", sort=False):
        look, ended = looks[str(name)], rows[rows["status"] == "completed"]
        stopped = rows[(rows["status"] == "stopped") & ~rows["x"].isin(ended["x"])]
        draw_seeds(axis, ended["x"], ended["value"], look)
        axis.plot(stopped["x"], stopped["value"], **look.points | MARKS["stopped early"])
    won = runs[runs["winner"]].groupby("x")["value"].mean()
    axis.plot(won.index, won, ls="", **WINNER)
    mark_top(axis, runs.loc[runs["status"] == "diverged", "x"], DIVERGED)
    axis.margins(y=0.08)


def _draw_curves(
    axis: Axes, runs: pd.DataFrame, steps: pd.DataFrame, looks: dict[str, Look]
) -> None:
    by_run = steps.dropna(subset="val_loss").groupby("identity")
    for run in runs[runs["identity"].isin(by_run.groups)].to_dict("records"):
        curve, look = by_run.get_group(run["identity"]), looks[run["series"]]
        weight = WINNING if run["winner"] else LOSING
        points = [0, *curve["step"]], [run["base_val_loss"], *curve["val_loss"]]
        axis.plot(*points, **look.stroke | weight)
        if run["winner"]:
            mark: dict[str, Any] = WINNER | {"markersize": 6}
            axis.plot(run["best_step"], run["val_loss"], zorder=4, **mark)
    lowest = runs["val_loss"].min()
    rise = max(runs["base_val_loss"].max(), runs["val_loss"].median()) - lowest
    if rise > 0 and axis.get_ylim()[1] > lowest + MOST_RISE * rise:
        axis.set_ylim(lowest - 0.08 * rise, lowest + MOST_RISE * rise)
    step_axis(axis)
    axis.set(xlabel="Step", ylabel="Validation loss (nats)")


def _key(runs: pd.DataFrame, has_a_base: bool) -> list[Artist]:
    is_shown = {
        "one seed": runs["seed"].nunique() > 1,
        "stopped early": (runs["status"] == "stopped").any(),
        "diverged": (runs["status"] == "diverged").any(),
        "winner": runs["winner"].any(),
    }
    key: list[Artist] = [symbol(name, **mark) for name, mark in MARKS.items() if is_shown[name]]
    return [*key, symbol("before training", **BASE)] if has_a_base else key


def grid_figure(tables: TableFolder, stem: Path) -> None:
    runs, across = _placed(tables("finetune"))
    measure, validates = measure_in(runs), runs["val_loss"].notna().any()
    name = "Best validation loss (nats)"
    if measure:
        name = f"{measure.unit.capitalize()} on {venue.shown(measure.evaluation)}"
    if runs["value"].isna().all():
        runs, name = runs.assign(value=runs["final_loss"]), "Final training loss (nats)"
    looks = distinct_looks(runs["series"].unique())
    lines = [rows for _, rows in runs.groupby("line", sort=False, dropna=False)]
    has_a_base = bool(validates) and not measure
    per_line = 2 if validates else 1
    titles = [venue.shown(line["line"].iloc[0]) if len(lines) > 1 else "" for line in lines]
    with figure(stem, table=runs) as canvas:
        count = columns(per_line, 2.4)
        titles = [title for title in titles for _ in range(per_line)]
        panels = iter(facets(canvas, titles, count, row_inches=2 if venue.is_narrow() else 2.3))
        for line in lines:
            results = next(panels)
            _draw_results(results, line, looks, venue.width() / count - 0.6)
            results.set(xlabel="Peak learning rate" if across == "lr" else across, ylabel=name)
            if has_a_base:
                for loss in line.groupby("base")["base_val_loss"].mean():
                    results.axhline(loss, **BASE)
            if validates:
                _draw_curves(next(panels), line, tables("finetune_steps"), looks)
        named = [look.entry(venue.shown(series)) for series, look in looks.items() if series]
        legend(canvas, named, "upper")
        legend(canvas, _key(runs, has_a_base))
