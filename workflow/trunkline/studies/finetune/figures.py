"""Fine-tuning step by step: a variant's arms over each other, and all that a single run logs."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from trunkline.report.axes import legend
from trunkline.report.style import BLUE, ORANGE, RED, figure, shorten, wrap
from trunkline.studies.variants.words import trouble

# Where the arms agree, b's thin line lies inside a's wide one.
ARMS: dict[str, dict[str, Any]] = {
    "a": {"color": BLUE, "linewidth": 2.2, "alpha": 0.55},
    "b": {"color": ORANGE, "linewidth": 0.9},
}
ENDED: dict[str, Any] = {"color": RED, "marker": "X", "linestyle": "", "mec": "white", "ms": 8}
LOSS = "Training loss (nats)"
LOGGED = {
    "loss": LOSS,
    "token_accuracy": "Token accuracy",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_second": "Tokens per second",
    "memory_mib": "Peak memory (MiB)",
    "power_watts": "GPU power (W)",
}


def _panels(canvas: Figure, count: int, across: int) -> list[Axes]:
    across = min(across, count)
    axes = list(canvas.subplots(math.ceil(count / across), across, squeeze=False).flat)
    for axis in axes[count:]:
        axis.remove()
    for number, axis in enumerate(axes[:count]):
        axis.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axis.set_xlabel("Step" if number >= count - across else "")
    return axes[:count]


def draw_variant_curves(pairs: pd.DataFrame, steps: pd.DataFrame, stem: Path) -> None:
    names = list(pairs["variant"].unique())
    across = 4 if len(names) > 6 else 3
    with figure(stem, 0.9 + 1.35 * math.ceil(len(names) / across), pairs) as canvas:
        for axis, name in zip(_panels(canvas, len(names), across), names, strict=True):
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
            own = steps[(steps["seed"] == pair["seed"]) & (steps["arm"] == arm)].dropna(
                subset="loss"
            )
            axis.plot(own["step"], own["loss"], marker="." if len(own) == 1 else "", **look)
            if pair[f"status_{arm}"] != "completed":
                axis.plot(own["step"].tail(1), own["loss"].tail(1), zorder=3, **ENDED)
    if steps["loss"].isna().all():
        axis.set(xticks=[], yticks=[])
    low, high = axis.get_ylim()
    axis.set_ylim(low, high + 0.14 * len(causes) * (high - low))
    place: dict[str, Any] = {"transform": axis.transAxes, "ha": "right", "va": "top"}
    axis.text(0.98, 0.98, "\n".join(causes), color=RED, fontsize=6, **place)


def draw_finetune(run: pd.DataFrame, steps: pd.DataFrame, stem: Path) -> None:
    shown = {name: label for name, label in LOGGED.items() if steps[name].notna().any()}
    with figure(stem, 0.5 + 1.6 * math.ceil(len(shown) / 3), run) as canvas:
        for axis, (name, label) in zip(_panels(canvas, len(shown), 3), shown.items(), strict=True):
            axis.plot(steps["step"], steps[name], color=BLUE, marker="." if len(steps) < 30 else "")
            axis.set_ylabel(label)
            if name not in ("loss", "token_accuracy"):
                axis.set_ylim(0, 1.08 * (steps[name].max() or 1))
        ending = "" if run["status"].iloc[0] == "completed" else f", diverged at step {len(steps)}"
        canvas.suptitle(shorten(run["base"].iloc[0], 90) + ending, fontsize=8)
