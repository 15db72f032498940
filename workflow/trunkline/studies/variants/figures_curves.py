"""For each variant, the training losses of its two arms over each other."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from trunkline.report import venue
from trunkline.report.axes import columns, facets, legend, symbol
from trunkline.report.lettering import SMALL, wrap
from trunkline.report.looks import BLUE, ORANGE, RED
from trunkline.report.marks import ENDED
from trunkline.report.style import figure
from trunkline.report.ticks import step_axis
from trunkline.studies.finetune.figures import LOSS
from trunkline.studies.variants.words import trouble
from trunkline.tables.folder import TableFolder

# Where the arms agree, b's thin line lies inside a's wide one.
ARMS: dict[str, dict[str, Any]] = {
    "a": {"color": BLUE, "linewidth": 2.2, "alpha": 0.55},
    "b": {"color": ORANGE, "linewidth": 0.9},
}


def curves_figure(tables: TableFolder, stem: Path) -> None:
    pairs, steps = tables("variants"), tables("variants_steps")
    names = list(pairs["variant"].unique())
    with figure(stem, table=pairs) as canvas:
        titles, across = list(map(venue.shown, names)), columns(len(names))
        # Many rows have to be low to fit on a page, and then have no room for a long label.
        height, label = (1.6, LOSS) if len(names) <= 5 * across else (1.05, "Loss (nats)")
        panels = facets(canvas, titles, across, x="Step", y=label, row_inches=height)
        for panel, name in zip(panels, names, strict=True):
            own_pairs = pairs[pairs["variant"] == name]
            _draw_variant(panel, own_pairs, steps[steps["variant"] == name])
            _write_causes(panel, own_pairs, venue.width() / across - 0.6)
        key = [
            symbol(f"{arm}: {venue.shown(pairs[f'arm_{arm}'].iloc[0])}", linestyle="-", **look)
            for arm, look in ARMS.items()
        ]
        if (pairs[["status_a", "status_b"]] != "completed").any(axis=None):
            key.append(symbol("last step before a failure", **ENDED))
        legend(canvas, key, "upper")


def _draw_variant(panel: Axes, pairs: pd.DataFrame, steps: pd.DataFrame) -> None:
    steps = steps.dropna(subset="loss")
    if steps.empty:
        panel.set(xticks=[], yticks=[])
        return
    for pair in pairs.to_dict("records"):
        for arm, look in ARMS.items():
            curve = steps[(steps["seed"] == pair["seed"]) & (steps["arm"] == arm)]
            panel.plot(curve["step"], curve["loss"], marker="." if len(curve) == 1 else "", **look)
            if pair[f"status_{arm}"] != "completed":
                panel.plot(curve["step"].tail(1), curve["loss"].tail(1), zorder=3, **ENDED)
    step_axis(panel)


def _write_causes(panel: Axes, pairs: pd.DataFrame, inches: float) -> None:
    """Say over the curves what kept any arm from finishing."""
    causes = dict.fromkeys(cause for pair in pairs.to_dict("records") for cause in trouble(pair))
    if not causes:
        return
    words = wrap("\n".join(causes), inches, SMALL, most_lines=4)
    low, high = panel.get_ylim()
    panel.set_ylim(low, high + 0.18 * len(words.splitlines()) * (high - low))
    place: dict[str, Any] = {"transform": panel.transAxes, "ha": "right", "va": "top"}
    panel.text(0.98, 0.98, words, color=RED, size="small", **place)
