"""For each line, the trunk of its last winner, and the decays that leave it."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from trunkline.report.axes import legend, short_count
from trunkline.report.style import GREY, figure, looks, wrap
from trunkline.studies.horizon.columns import (
    by_line,
    horizon_words,
    line_label,
    matching,
    settings_label,
    varied_columns,
)
from trunkline.tables.folder import TableFolder

PANELS_ACROSS = 2


def curves_figure(tables: TableFolder, stem: Path) -> None:
    runs, curves = tables("horizon_runs"), tables("horizon_curves")
    lines = [names for names, _ in by_line(runs)]
    shown = ["lr", *varied_columns(runs), "seed"]
    across = min(PANELS_ACROSS, len(lines))
    down = math.ceil(len(lines) / across)
    with figure(stem, 0.4 + 2.5 * down, runs) as canvas:
        axes = canvas.subplots(down, across, squeeze=False, sharey=True)
        for axis, names, look in zip(axes.flat, lines, looks(lines), strict=False):
            chain, note = matching(curves, names), "no run completed"
            if len(chain):
                _draw_chain(axis, chain, runs, look.colour)
                note = settings_label(chain.head(1).to_dict("records")[0], shown)
            axis.set_title(wrap(f"{line_label(names)}: {note}", 50))
        for axis in axes.flat[len(lines) :]:
            axis.remove()
        for axis in axes[:, 0]:
            axis.set_ylabel("Loss (nats per token)")
        if len(curves):
            _frame(axes[0, 0], curves, runs)
        key = [
            Line2D([], [], color=GREY, linewidth=0.8, label="trunk (training loss)"),
            Line2D([], [], color="black", label="decay (training loss)"),
            Line2D(
                [], [], color="black", marker="o", ms=4, ls="", label="validation loss, by horizon"
            ),
        ]
        legend(canvas, key)


def _ends(curves: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    keys = [name for name in curves if name in runs and name != "tokens"]
    return runs.merge(curves[keys].drop_duplicates())


def _frame(axis: Axes, curves: pd.DataFrame, runs: pd.DataFrame) -> None:
    """Set the loss axis without the first steps, which would flatten the decays."""
    ends = _ends(curves, runs)
    later = curves.loc[curves["tokens"] >= ends["tokens"].min() / 2, "train_loss"]
    low, high = min(later.min(), ends["loss"].min()), max(later.max(), ends["loss"].max())
    axis.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))


def _draw_chain(axis: Axes, curves: pd.DataFrame, runs: pd.DataFrame, colour: str) -> None:
    trunk = curves[curves["part"] == "trunk"]
    axis.plot(trunk["tokens"], trunk["train_loss"], color=GREY, linewidth=0.8)
    for run in _ends(curves, runs).to_dict("records"):
        decay = matching(curves, {"part": "decay", "horizon": run["horizon"]})
        points = pd.concat([trunk[trunk["tokens"] <= run["fork_tokens"]].tail(1), decay])
        axis.plot(points["tokens"], points["train_loss"], color=colour)
        axis.plot(run["tokens"], run["loss"], "o", color=colour, ms=4, mec="black", mew=0.5)
        place = (run["tokens"], run["loss"])
        axis.annotate(
            horizon_words(run["horizon"]), place, (4, 2), textcoords="offset points", size=7
        )
    axis.set_xlim(0, None)
    axis.xaxis.set_major_locator(MaxNLocator(5))
    axis.xaxis.set_major_formatter(FuncFormatter(lambda at, _: short_count(at) if at else "0"))
    axis.set_xlabel("Training tokens")
