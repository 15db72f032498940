"""Best loss against tokens, the gap between lines, and the distance from each fit."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trunkline.report import venue
from trunkline.report.axes import facets, grow, legend, symbol
from trunkline.report.looks import GREY, SIZE, Look, Palette
from trunkline.report.marks import (
    DIVERGED,
    dodge,
    draw_intervals,
    draw_lines,
    draw_seeds,
    mark_top,
)
from trunkline.report.style import figure
from trunkline.report.ticks import log_axis, token_axis
from trunkline.stats.intervals import mean_with_interval
from trunkline.studies.horizon.analysis.comparison import compared_pairs, paired_gaps
from trunkline.studies.horizon.analysis.scaling import Scaling, scalings
from trunkline.studies.horizon.analysis.winners import judging_runs, winning_runs
from trunkline.studies.horizon.columns import matching, ranked, unit_in
from trunkline.studies.horizon.figures_fits import FittedLines
from trunkline.studies.horizon.figures_lines import (
    loss_label,
    measure_notes,
    of_size,
    palette_of,
    size_title,
)
from trunkline.tables.csvfile import MARK
from trunkline.tables.folder import TableFolder

Pair = tuple[Scaling, Scaling]
# The panels that show one set of lines: "loss", and perhaps "gap" and "residual".
Panels = dict[str, Axes]


def horizon_figure(tables: TableFolder, stem: Path) -> None:
    runs = ranked(tables("horizon_runs"))
    # Outside runs have no score on the study's evaluations.
    shows_imported = "imported" in runs and "measure" not in runs
    imported = tables.imported("horizon_runs") if shows_imported else None
    draw_horizon(runs, tables("horizon_best"), stem, imported)


def draw_horizon(
    runs: pd.DataFrame, best: pd.DataFrame, stem: Path, imported: pd.DataFrame | None = None
) -> None:
    """Draw a sweep. If it compares something at several sizes, each size has its own panels."""
    lines, palette = scalings(runs, best), palette_of(runs)
    outside = runs.iloc[:0] if imported is None else imported.dropna(subset="loss")
    pairs, won = _shown_pairs(lines), judging_runs(winning_runs(runs, best))
    base, rival_notes = palette.against([(a.names, b.names) for a, b in pairs])
    by_size = palette.has_sizes and bool(palette.compared)
    look_of = palette.look if by_size else palette.shaded
    fitted = FittedLines({line: look_of(line.names) for line in lines}, palette)

    kinds = ["loss", "gap"] if pairs else ["loss"]
    if fitted.has_fits and not (by_size and pairs and venue.is_narrow()):
        kinds.append("residual")
    labels = {
        "loss": loss_label(runs),
        "gap": f"Gap to {base} ({unit_in(runs)})",
        "residual": f"Residual ({unit_in(runs)})",
    }
    with figure(stem, table=runs) as canvas:
        groups = _rows(canvas, kinds, palette) if by_size else {"": _mosaic(canvas, kinds)}
        imported_entries: list[Artist] = []
        for size, panels in groups.items():
            own_runs = of_size(runs, size) if size else runs
            own_lines = [line for line in lines if not size or line.names[SIZE] == size]
            imported_entries = _draw_imported(panels["loss"], outside)
            fitted.draw(own_lines, panels["loss"], panels.get("residual"))
            _mark_diverged(panels["loss"], own_runs)
            if pairs:
                own_pairs = [(a, b) for a, b in pairs if b in own_lines]
                _draw_gaps(panels["gap"], own_pairs, won, fitted.looks)
            for kind, panel in panels.items():
                token_axis(panel, own_runs["tokens"])
                panel.set_ylabel(labels[kind])
            token_axis(panels["loss"], [*own_runs["tokens"], *outside["tokens"]])

        canvas.align_ylabels()

        shades = [] if by_size else palette.shade_entries()
        legend(canvas, [*palette.entries(), *shades, *imported_entries], "upper")
        key = fitted.key(has_intervals=bool(pairs) and won["seed"].nunique() > 1)
        if (runs["status"] == "diverged").any():
            key.append(symbol("diverged runs", **DIVERGED))
        notes = [*measure_notes(runs), *(rival_notes if pairs else []), *fitted.notes()]
        legend(canvas, key, notes=notes)


def draw_fits(
    lines: Sequence[Scaling], budget: float | None, stem: Path, in_flops: bool = False
) -> None:
    """Draw the fits of anyone's table, with a prediction at `budget`."""
    palette = Palette([line.names for line in lines])
    fitted = FittedLines({line: palette.look(line.names) for line in lines}, palette, budget)
    tokens = [value for line in lines for value in line.tokens]
    with figure(stem) as canvas:
        panels = _mosaic(canvas, ["loss", "residual"] if fitted.has_fits else ["loss"])
        fitted.draw(lines, panels["loss"], panels.get("residual"))
        for kind, panel in panels.items():
            reach = [*tokens, budget] if budget and kind == "loss" else tokens
            if in_flops:
                log_axis(panel, reach)
                panel.set_xlabel("Compute (FLOPs)")
            else:
                token_axis(panel, reach)
            panel.set_ylabel("Loss" if kind == "loss" else "Residual")
        legend(canvas, palette.entries(), "upper")
        legend(canvas, fitted.key(), notes=fitted.notes())


def _mosaic(canvas: Figure, kinds: list[str]) -> Panels:
    """A large panel for the loss, with the others beside it, or under it in a narrow figure."""
    others = kinds[1:]
    if venue.is_narrow() or not others:
        heights = [2.2 if venue.is_narrow() else 3.0] + [1.45] * len(others)
        grow(canvas, sum(heights))
        grid = canvas.add_gridspec(len(kinds), 1, height_ratios=heights)
        return {kind: canvas.add_subplot(grid[row]) for row, kind in enumerate(kinds)}
    grow(canvas, 2.8 if len(others) == 1 else 3.3)
    grid = canvas.add_gridspec(len(others), 2, width_ratios=[1.35, 1])
    panels = {"loss": canvas.add_subplot(grid[:, 0])}
    return panels | {kind: canvas.add_subplot(grid[row, 1]) for row, kind in enumerate(others)}


def _rows(canvas: Figure, kinds: list[str], palette: Palette) -> dict[str, Panels]:
    """A row of panels for each size."""
    titles = [size_title(palette, size) for size in palette.sizes for _ in kinds]
    panels = iter(facets(canvas, titles, len(kinds), x="Training tokens", row_inches=1.75))
    return {size: {kind: next(panels) for kind in kinds} for size in palette.sizes}


def _shown_pairs(lines: list[Scaling]) -> list[Pair]:
    """Each line with the first that it is compared with, or the baseline if that is among those."""
    # Models meet at equal horizons, which are not equal tokens.
    pairs = [(a, b) for a, b in compared_pairs(lines) if a.names.get(SIZE) == b.names.get(SIZE)]
    rivals: dict[Scaling, Scaling] = {}
    for a, b in sorted(pairs, key=lambda pair: not pair[0].is_baseline):
        rivals.setdefault(b, a)
    return [(a, b) for a, b in pairs if a is rivals[b] and len(b.tokens)]


def _draw_imported(panel: Axes, runs: pd.DataFrame) -> list[Artist]:
    """Draw each outside line's lowest losses in grey, and return their legend entries."""
    entries: list[Artist] = []
    for number, (name, rows) in enumerate(runs.groupby("method", sort=False)):
        label = f"{venue.shown(str(name).removesuffix(MARK))}{MARK}: lowest run"
        look, lowest = Look(GREY).restyled(number), rows.groupby("tokens")["loss"].min()
        entries += panel.plot(
            lowest, ":", color=GREY, marker=look.marker, mfc="white", ms=5, label=label
        )
    return entries


def _draw_gaps(
    panel: Axes, pairs: list[Pair], won: pd.DataFrame, looks: dict[Scaling, Look]
) -> None:
    """Draw the gap between each two lines, paired by seed, with its 95% interval."""
    panel.axhline(0, color=GREY, linewidth=0.6)
    means = []
    for number, (a, b) in enumerate(pairs):
        gaps = paired_gaps(won, a, b)
        if gaps.empty:
            continue
        budgets = matching(won, b.names).groupby("horizon")["tokens"].first()
        tokens = budgets[gaps.index].to_numpy(float) * dodge(number, len(pairs))
        mean, low, high = np.array([mean_with_interval(r.dropna()) for _, r in gaps.iterrows()]).T
        draw_intervals(panel, tokens, low, high, looks[b])
        draw_seeds(panel, tokens, gaps.to_numpy(float), looks[b])
        means.append(pd.DataFrame({"line": b.label, "tokens": tokens, "gap": mean}))
    if means:
        draw_lines(panel, pd.concat(means), "tokens", "gap", {b.label: looks[b] for _, b in pairs})


def _mark_diverged(panel: Axes, runs: pd.DataFrame) -> None:
    """Mark each budget at which runs diverged, over the curves, with their number."""
    diverged = runs[runs["status"] == "diverged"]
    if diverged.empty:
        return
    low, high = panel.get_ylim()
    panel.set_ylim(low, high + 0.12 * (high - low))
    budgets = diverged.groupby("horizon")["tokens"].agg(["max", "size"])
    mark_top(panel, budgets["max"], DIVERGED)
    for tokens, count in zip(budgets["max"], budgets["size"], strict=True):
        panel.annotate(
            str(count),
            (tokens, 0.97),
            (4, 0),
            xycoords=panel.get_xaxis_transform(),
            textcoords="offset points",
            va="center",
            color=DIVERGED["color"],
            size="small",
        )
