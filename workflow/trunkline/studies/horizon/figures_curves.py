"""The figures of what runs logged on the way: their training loss, and the user's `metrics`.

The first has each line's last winner's trunk, and the decays that leave it. Each decay ends in a
mark at its run's validation loss. Lines share a panel only if they have the same model size, data
and tokenizer.
"""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from trunkline.analysis.columns import (
    Names,
    by_line,
    matching,
    settings_label,
    varied_columns,
)
from trunkline.report import venue
from trunkline.report.axes import columns, facets, legend, say, symbol
from trunkline.report.looks import BLACK, SIZE, Look, Palette, joined
from trunkline.report.style import figure
from trunkline.report.ticks import step_axis
from trunkline.studies.horizon.figures import palette_of
from trunkline.sweep.measure import DATA_PARTS
from trunkline.tables.folder import TableFolder

TRUNK: dict[str, Any] = {"linewidth": 0.8, "alpha": 0.5}
DECAY: dict[str, Any] = {"linewidth": 1.4}
METRIC: dict[str, Any] = {"linewidth": 0.9, "alpha": 0.8}
MOST_PANELS = 12
END: dict[str, Any] = {"markersize": 4.5, "mec": "black", "mew": 0.5, "zorder": 3}


def curves_figure(tables: TableFolder, stem: Path) -> None:
    """Draw the training loss along each line's trunk, and along the decays that leave it."""
    runs, curves = tables("horizon_runs"), tables("horizon_curves")
    palette = palette_of(runs)
    # Training losses can share a panel only if they are on the same data and tokens.
    apart = [kind for kind in (SIZE, *DATA_PARTS) if kind in runs and runs[kind].nunique() > 1]
    if "validated_on" in runs and runs["validated_on"].nunique() > 1:
        apart.append("line")
    groups: dict[tuple[str, ...], list[Names]] = {}
    for names, _ in by_line(runs):
        groups.setdefault(tuple(names[kind] for kind in apart), []).append(names)
    with figure(stem, table=runs) as canvas:
        titles, across = list(map(joined, groups)), columns(len(groups), 2.2)
        panels = facets(canvas, titles, across, x="Training tokens", y="Loss (nats)")
        for panel, lines in zip(panels, groups.values(), strict=True):
            for names in lines:
                _draw_chain(panel, matching(curves, names), runs, palette.look(names))
            _frame(panel, pd.concat(matching(curves, names) for names in lines), runs)
            panel.set_xlim(0, None)
            step_axis(panel)
        legend(canvas, palette.entries(), "upper")
        key = [
            symbol("trunk (training loss)", linestyle="-", color=BLACK, **TRUNK),
            symbol("decay (training loss)", linestyle="-", color=BLACK, **DECAY),
            symbol("validation loss at a horizon", marker="o", **END),
        ]
        legend(canvas, key, notes=[_settings_note(curves, runs, palette)])


def _settings_note(curves: pd.DataFrame, runs: pd.DataFrame, palette: Palette) -> str:
    """Say which run each line's curve is from. Lines with equal settings are named together."""
    shown = ["lr", *varied_columns(runs), "seed"]
    lines: dict[str, list[str]] = {}
    for names, _ in by_line(runs):
        first = matching(curves, names).head(1).to_dict("records")
        words = settings_label(first[0], shown) if first else "no run completed"
        lines.setdefault(words, []).append(palette.label(names))
    if len(lines) == 1:
        return f"Shown: {next(iter(lines))}."
    each = (f"{words} ({'; '.join(labels)})" for words, labels in lines.items())
    return f"Shown: {'; '.join(each)}."


def _ends(curves: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Find the runs that these curves are from."""
    keys = [name for name in curves if name in runs and name != "tokens"]
    return runs.merge(curves[keys].drop_duplicates())


def _frame(panel: Axes, curves: pd.DataFrame, runs: pd.DataFrame) -> None:
    """Set the loss axis without the first steps, which would flatten the decays."""
    if curves.empty:
        return
    ends = _ends(curves, runs)
    later = curves.loc[curves["tokens"] >= ends["tokens"].min() / 2, "train_loss"]
    low, high = min(later.min(), ends["loss"].min()), max(later.max(), ends["loss"].max())
    panel.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))


def _draw_chain(panel: Axes, curves: pd.DataFrame, runs: pd.DataFrame, look: Look) -> None:
    if curves.empty:
        return
    trunk = curves[curves["part"] == "trunk"]
    panel.plot(trunk["tokens"], trunk["train_loss"], **look.stroke | TRUNK)
    for run in _ends(curves, runs).to_dict("records"):
        decay = matching(curves, {"part": "decay", "horizon": run["horizon"]})
        points = pd.concat([trunk[trunk["tokens"] <= run["fork_tokens"]].tail(1), decay])
        panel.plot(points["tokens"], points["train_loss"], **look.stroke | DECAY)
        panel.plot(run["tokens"], run["loss"], **look.points | END)


def metrics_figure(tables: TableFolder, stem: Path) -> None:
    """Draw each logged metric of each line's last winner, with a stroke for each seed."""
    runs, logged = tables("horizon_runs"), tables("horizon_metrics").dropna(subset="value")
    logged, palette = logged[logged["winner"].astype(bool)], palette_of(runs)
    # The items of a list share a panel, which then has room for only one seed.
    family = logged["metric"].astype(str).str.replace(r"/\d+$", "", regex=True)
    names = list(family.unique())
    with figure(stem, table=runs) as canvas:
        if not names:
            say(canvas, "No winner has logged any metric.")
            return
        shown = names[:MOST_PANELS]
        panels = facets(canvas, [""] * len(shown), columns(len(shown), 2.2), x="Training tokens")
        for panel, name in zip(panels, shown, strict=True):
            for line, all_rows in by_line(logged[family == name]):
                is_first = all_rows["seed"] == all_rows["seed"].min()
                rows = all_rows[is_first | (all_rows["metric"] == name)]
                for _, curve in rows.groupby(["seed", "metric"]):
                    panel.plot(
                        curve["tokens"], curve["value"], **palette.look(line).stroke | METRIC
                    )
            panel.set_ylabel(venue.shown(name))
            panel.set_xlim(0, None)
            step_axis(panel)
        legend(canvas, palette.entries(), "upper")
        more = f"The table horizon_metrics has {len(names) - len(shown)} more metrics."
        key = [
            symbol(
                "one seed of the last winner, or one item of a list",
                linestyle="-",
                color=BLACK,
                **METRIC,
            )
        ]
        legend(canvas, key, notes=[more] if len(names) > len(shown) else [])
