"""All that one fine-tune logs, step by step."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trunkline.report.style import BLUE, figure, shorten
from trunkline.studies.finetune.runs import shown_run, tuned_in
from trunkline.tables.folder import TableFolder

LOSS = "Training loss (nats)"
LOGGED = {
    "loss": LOSS,
    "val_loss": "Validation loss (nats)",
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
    runs, steps = tables("finetune"), tables("finetune_steps")
    run = shown_run(runs)
    steps = steps[steps["identity"] == run["identity"]]
    shown = {name: label for name, label in LOGGED.items() if steps[name].notna().any()}
    with figure(stem, 0.5 + 1.6 * math.ceil(len(shown) / 3), runs) as canvas:
        for axis, (name, label) in zip(
            step_panels(canvas, len(shown), 3), shown.items(), strict=True
        ):
            known = steps.dropna(subset=name)
            axis.plot(known["step"], known[name], color=BLUE, marker="." if len(known) < 30 else "")
            axis.set_ylabel(label)
            if name not in ("loss", "val_loss", "token_accuracy"):
                axis.set_ylim(0, 1.08 * (steps[name].max() or 1))
        title = f"{run['base']} {run['configuration']}" if tuned_in(runs) else run["base"]
        ending = "" if run["status"] == "completed" else f", {run['status']} at step {len(steps)}"
        canvas.suptitle(shorten(title, 90) + ending, fontsize=8)
