"""A fine-tune's figures: all that one run logs, and the results of a sweep.

The figure of a sweep has a pair of panels for each set of runs that can be ranked together. The
first shows each configuration's result against the first tuned setting, with a colour for each line
and each value of the other settings. The second shows their validation losses on the way.
"""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from trunkline.analysis.columns import measure_in
from trunkline.report import venue
from trunkline.report.axes import columns, facets, legend, say, symbol
from trunkline.report.lettering import SMALL, wrap
from trunkline.report.looks import BLUE, GREY, Look, distinct_looks, joined
from trunkline.report.marks import DIVERGED, SEED, WINNER, draw_lines, draw_seeds, mark_top
from trunkline.report.style import figure
from trunkline.report.ticks import given_ticks, log_axis, numbers, step_axis
from trunkline.report.venue import shown
from trunkline.spec.functions import OPTION
from trunkline.studies.finetune.tables import ranked_by, shown_run, tuned_in, with_labels
from trunkline.sweep.grids import label
from trunkline.tables.folder import TableFolder

LOSS = "Training loss (nats)"
LOGGED = {
    "logged_reward": "Reward",
    "logged_rewards/accuracies": "Pairs in the right order",
    "logged_rewards/margins": "Reward margin",
    "logged_completions/mean_length": "Tokens in an answer",
    "logged_kl": "KL to the start",
    "loss": LOSS,
    "val_loss": "Validation loss (nats)",
    "token_accuracy": "Token accuracy",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens per second",
    "memory_mib": "Peak memory (MiB)",
    "power_watts": "GPU power (W)",
}


def finetune_figure(tables: TableFolder, stem: Path) -> None:
    """Draw a panel for each quantity that the winner's first run logged."""
    runs, steps = with_labels(tables("finetune")), tables("finetune_steps")
    run = shown_run(runs)
    steps = steps[steps["identity"] == run["identity"]]
    logged = {n: label for n, label in LOGGED.items() if n in steps and steps[n].notna().any()}
    if run["trained_by"] != "sft":
        logged = {name: label.removesuffix(" (nats)") for name, label in logged.items()}
    title = shown(run["base"])
    if run["line"] not in run["configuration"]:
        title += f", {shown(run['line'])}"
    if run["configuration"]:
        title += f" {shown(run['configuration'])}"
    if run["status"] != "completed":
        title += f", {run['status']} at step {len(steps)}"
    with figure(stem, table=runs) as canvas:
        if not logged:
            say(canvas, f"{title}: nothing was logged.")
            return
        panels = facets(canvas, [""] * len(logged), columns(len(logged)), x="Step", row_inches=1.5)
        for panel, (name, words) in zip(panels, logged.items(), strict=True):
            known = steps.dropna(subset=name)
            marker = "." if len(known) < 30 else ""
            panel.plot(known["step"], known[name], color=BLUE, marker=marker)
            panel.set(ylabel=words, xlim=(0, 1.04 * max(1, steps["step"].max())))
            step_axis(panel)
            if name not in ("loss", "val_loss", "token_accuracy") and "logged_" not in name:
                panel.set_ylim(0, 1.08 * (steps[name].max() or 1))
        legend(canvas, [], "upper", notes=[title])


MARKS: dict[str, dict[str, Any]] = {
    "one seed": SEED,
    "stopped early": {"marker": "v", "ms": 4, "mfc": "none", "mew": 0.8},
    "diverged": DIVERGED,
    "winner": WINNER,
}
ACROSS = {"lr": "Peak learning rate", "rows": "Training rows"}
BASE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 0.9}
WINNING: dict[str, Any] = {"lw": 1.6, "zorder": 3}
LOSING: dict[str, Any] = {"lw": 0.7, "alpha": 0.55}
# Losses this many times as far above the best as the base's, or the median's, are cut off.
MOST_RISE = 1.5


def _in_nats(runs: pd.DataFrame) -> str:
    return " (nats)" if (runs["trained_by"] == "sft").all() else ""


def _placed(runs: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Give runs an `x` for the first tuned setting, and a `series` for all the others."""
    across, *others = tuned_in(runs) or ["lr"]
    sizes = runs.groupby(across, dropna=False)["rows"].agg(["min", "max"])
    if (
        across.startswith("data")
        and (sizes["min"] == sizes["max"]).all()
        and sizes["min"].is_unique
    ):
        # Files of different sizes lie on an axis of their sizes.
        across = "rows"
    values = runs[across]
    is_log = pd.api.types.is_float_dtype(values) or pd.api.types.is_integer_dtype(values)
    if not (is_log and (values > 0).all()):
        values = values.astype(object).fillna("none").astype(str)
    rows = runs.astype(object).where(runs.notna(), None).to_dict("records")
    panel = runs.get("validated_on", pd.Series(0, runs.index))
    has_rivals = runs.groupby(panel)["line"].transform("nunique") > 1
    series = []
    for row, is_named in zip(rows, has_rivals, strict=True):
        own = [name for name in others if name in row["tuned"].split()]
        words = label({str(key): value for key, value in row.items()}, own)
        series.append(f"{row['line']} {words}".strip() if is_named else words)
    return runs.assign(panel=panel, x=values, series=series, value=runs[ranked_by(runs)]), across


def _draw_results(axis: Axes, runs: pd.DataFrame, looks: dict[str, Look], inches: float) -> None:
    """Draw each configuration's result in a panel that is about so many inches wide."""
    is_numeric = pd.api.types.is_numeric_dtype(runs["x"])
    if is_numeric:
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
    # Only winners have the fresh seeds, so a mean with those could not be set beside the others.
    completed = runs[(runs["status"] == "completed") & ~runs["winner_seed"]]
    means = completed.groupby(["series", "x"])["value"].mean().reset_index()
    # Nothing lies between two names, so no line joins them.
    draw_lines(axis, means, "x", "value", looks, by="series", lw=None if is_numeric else 0)
    for name, rows in runs.groupby("series", sort=False):
        look, ended = looks[str(name)], rows[rows["status"] == "completed"]
        stopped = rows[(rows["status"] == "stopped") & ~rows["x"].isin(ended["x"])]
        draw_seeds(axis, ended["x"], ended["value"], look)
        axis.plot(stopped["x"], stopped["value"], **look.points | MARKS["stopped early"])
    won = runs[runs["winner"] & ~runs["winner_seed"]].groupby(["series", "x"])["value"].mean()
    axis.plot(won.index.get_level_values("x"), won, ls="", **WINNER)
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
    axis.set(xlabel="Step", ylabel=f"Validation loss{_in_nats(runs)}")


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
    """Draw every configuration's result, and beside it their validation losses on the way."""
    runs, across = _placed(with_labels(tables("finetune")))
    measure, validates = measure_in(runs), runs["val_loss"].notna().any()
    name = "Best validation loss (nats)" if _in_nats(runs) else "Last validation loss"
    if measure:
        title = venue.shown(measure.unit or measure.title).capitalize()
        name = f"{title} on {venue.shown(measure.evaluation)}"
    if runs["value"].isna().all():
        runs, name = runs.assign(value=runs["final_loss"]), f"Final training loss{_in_nats(runs)}"
    looks = distinct_looks(runs["series"].unique())
    lines = [rows for _, rows in runs.groupby("panel", sort=False)]
    has_a_base = bool(validates) and not measure
    per_line = 2 if validates else 1
    titles = [joined(line["line"].unique()) if len(lines) > 1 else "" for line in lines]
    with figure(stem, table=runs) as canvas:
        count = columns(per_line, 2.4)
        titles = [title for title in titles for _ in range(per_line)]
        panels = iter(facets(canvas, titles, count, row_inches=2 if venue.is_narrow() else 2.3))
        for line in lines:
            results = next(panels)
            _draw_results(results, line, looks, venue.width() / count - 0.6)
            results.set(xlabel=ACROSS.get(across, across.removeprefix(OPTION)), ylabel=name)
            if has_a_base:
                for loss in line.groupby("base")["base_val_loss"].mean():
                    results.axhline(loss, **BASE)
            if validates:
                _draw_curves(next(panels), line, tables("finetune_steps"), looks)
        named = [look.entry(venue.shown(series)) for series, look in looks.items() if series]
        legend(canvas, named, "upper")
        legend(canvas, _key(runs, has_a_base))
