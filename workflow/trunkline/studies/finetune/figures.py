"""All that one fine-tune logs, step by step."""

from pathlib import Path

from trunkline.report.axes import columns, facets, legend, say
from trunkline.report.looks import BLUE
from trunkline.report.style import figure
from trunkline.report.ticks import step_axis
from trunkline.report.venue import shown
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


def finetune_figure(tables: TableFolder, stem: Path) -> None:
    runs, steps = tables("finetune"), tables("finetune_steps")
    run = shown_run(runs)
    steps = steps[steps["identity"] == run["identity"]]
    logged = {name: label for name, label in LOGGED.items() if steps[name].notna().any()}
    title = shown(run["base"])
    if tuned_in(runs):
        title += f" {shown(run['configuration'])}"
    if run["status"] != "completed":
        title += f", {run['status']} at step {len(steps)}"
    with figure(stem, table=runs) as canvas:
        if not logged:
            say(canvas, f"{title}: nothing was logged.")
            return
        panels = facets(canvas, [""] * len(logged), columns(len(logged)), x="Step", row_inches=1.5)
        for panel, (name, label) in zip(panels, logged.items(), strict=True):
            known = steps.dropna(subset=name)
            marker = "." if len(known) < 30 else ""
            panel.plot(known["step"], known[name], color=BLUE, marker=marker)
            panel.set(ylabel=label, xlim=(0, 1.04 * max(1, steps["step"].max())))
            step_axis(panel)
            if name not in ("loss", "val_loss", "token_accuracy"):
                panel.set_ylim(0, 1.08 * (steps[name].max() or 1))
        legend(canvas, [], "upper", notes=[title])
