"""For each variant, the training losses of its two arms over each other."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trunkline.report.axes import legend
from trunkline.report.style import BLUE, ORANGE, RED, figure, shorten, wrap
from trunkline.studies.finetune.figures import LOSS, step_panels
from trunkline.studies.variants.words import trouble
from trunkline.tables.folder import TableFolder

# Where the arms agree, b's thin line lies inside a's wide one.
ARMS: dict[str, dict[str, Any]] = {
    "a": {"color": BLUE, "linewidth": 2.2, "alpha": 0.55},
    "b": {"color": ORANGE, "linewidth": 0.9},
}


ENDED: dict[str, Any] = {"color": RED, "marker": "X", "linestyle": "", "mec": "white", "ms": 8}


def curves_figure(tables: TableFolder, stem: Path) -> None:
    pairs, steps = tables("variants"), tables("variants_steps")
    names = list(pairs["variant"].unique())
    across = 4 if len(names) > 6 else 3
    with figure(stem, 0.9 + 1.35 * math.ceil(len(names) / across), pairs) as canvas:
        for axis, name in zip(step_panels(canvas, len(names), across), names, strict=True):
            _draw_variant(axis, pairs[pairs["variant"] == name], steps[steps["variant"] == name])
            axis.set_title(wrap(name))
        canvas.supylabel(LOSS, fontsize=8)
        key = [
            Line2D([], [], label=f"{arm}: {shorten(pairs[f'arm_{arm}'].iloc[0])}", **look)
            for arm, look in ARMS.items()
        ]
        if (pairs[["status_a", "status_b"]] != "completed").any(axis=None):
            key.append(Line2D([], [], label="last step before a failure", **ENDED))
        legend(canvas, key)


def _draw_variant(axis: Axes, pairs: pd.DataFrame, steps: pd.DataFrame) -> None:
    causes: dict[str, None] = {}
    for pair in pairs.to_dict("records"):
        causes |= dict.fromkeys(trouble(pair))
        for arm, look in ARMS.items():
            curve = steps[(steps["seed"] == pair["seed"]) & (steps["arm"] == arm)].dropna(
                subset="loss"
            )
            axis.plot(curve["step"], curve["loss"], marker="." if len(curve) == 1 else "", **look)
            if pair[f"status_{arm}"] != "completed":
                axis.plot(curve["step"].tail(1), curve["loss"].tail(1), zorder=3, **ENDED)
    if steps["loss"].isna().all():
        axis.set(xticks=[], yticks=[])
    low, high = axis.get_ylim()
    axis.set_ylim(low, high + 0.14 * len(causes) * (high - low))
    place: dict[str, Any] = {"transform": axis.transAxes, "ha": "right", "va": "top"}
    axis.text(0.98, 0.98, "\n".join(causes), color=RED, fontsize=6, **place)
