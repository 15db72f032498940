"""What a sweep's figures share: its lines' palette, its panels' titles, and its losses' name."""

import pandas as pd

from trunkline.report.looks import SIZE, Palette
from trunkline.report.ticks import count_words, power_words
from trunkline.report.venue import shown
from trunkline.studies.horizon.columns import by_line, lacks_a_shared_measure, measure_in


def palette_of(runs: pd.DataFrame) -> Palette:
    """The palette of all the lines in a table of runs."""
    lines = [names for names, _ in by_line(runs)]
    if SIZE not in runs:
        return Palette(lines)
    params = runs.groupby(SIZE, sort=False)["params"].min()
    return Palette(lines, list(params.sort_values(kind="stable").index))


def of_size(table: pd.DataFrame, size: str) -> pd.DataFrame:
    return table[table[SIZE] == size] if SIZE in table else table


def size_title(palette: Palette, size: str) -> str:
    """The title of a size's panel. A study's only size needs none."""
    return shown(size) if palette.has_sizes else ""


def horizon_title(stage: pd.DataFrame) -> str:
    """The budget of these runs, which share a horizon, with its unit."""
    horizon, tokens = stage["horizon"].iloc[0], stage["tokens"].max()
    if "flops" in stage and stage["flops"].notna().any():
        return f"{power_words(horizon)} FLOPs"
    # The table does not name the unit, but only a horizon in tokens comes near a run's tokens.
    if horizon > tokens / 100:
        return f"{count_words(horizon)} tokens"
    return f"{horizon:g} tokens/param"


def titled(*parts: str) -> str:
    """A panel's title, with a line for each part that is not empty."""
    return "\n".join(filter(None, parts))


def loss_label(runs: pd.DataFrame) -> str:
    """The text of an axis that shows what these runs are ranked by."""
    measure = measure_in(runs)
    if measure:
        return f"Loss on {shown(measure.evaluation)} ({measure.unit})"
    return "Validation loss (nats)"


def measure_notes(runs: pd.DataFrame) -> list[str]:
    """A warning, if lines that share a panel have losses that cannot be compared."""
    if lacks_a_shared_measure(runs):
        return ["Each loss is on its line's own data, so these losses cannot rank the lines."]
    return []
