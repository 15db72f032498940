"""All that a single fine-tune logs, step by step."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trunkline.report.style import BLUE, figure, shorten
from trunkline.tables.folder import TableFolder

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


def step_panels(canvas: Figure, count: int, across: int) -> list[Axes]:
    """A grid of panels that have the step on their horizontal axes."""
    across = min(across, count)
    axes = list(canvas.subplots(math.ceil(count / across), across, squeeze=False).flat)
    for axis in axes[count:]:
        axis.remove()
    for number, axis in enumerate(axes[:count]):
        axis.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axis.set_xlabel("Step" if number >= count - across else "")
    return axes[:count]


def finetune_figure(tables: TableFolder, stem: Path) -> None:
    run, steps = tables("finetune"), tables("finetune_steps")
    shown = {name: label for name, label in LOGGED.items() if steps[name].notna().any()}
    with figure(stem, 0.5 + 1.6 * math.ceil(len(shown) / 3), run) as canvas:
        for axis, (name, label) in zip(
            step_panels(canvas, len(shown), 3), shown.items(), strict=True
        ):
            axis.plot(steps["step"], steps[name], color=BLUE, marker="." if len(steps) < 30 else "")
            axis.set_ylabel(label)
            if name not in ("loss", "token_accuracy"):
                axis.set_ylim(0, 1.08 * (steps[name].max() or 1))
        ending = "" if run["status"].iloc[0] == "completed" else f", diverged at step {len(steps)}"
        canvas.suptitle(shorten(run["base"].iloc[0], 90) + ending, fontsize=8)
