"""A sweep's main figure: best loss against tokens, the gaps between lines, and the residuals.

`FittedLines` draws each line's winners with their fitted curve and its interval, and `draw_horizon`
lays out the panels. `draw_fits` draws the same fits for `trunkline fit`. The first functions give
the palette, the titles and the labels that all of a sweep's figures share.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trunkline.analysis.columns import (
    by_line,
    horizon_unit,
    in_unit,
    lacks_a_shared_measure,
    matching,
    measure_in,
    ranked,
    unit_in,
)
from trunkline.analysis.comparison import compared_pairs, paired_gaps, rule_of
from trunkline.analysis.intervals import mean_with_interval
from trunkline.analysis.power_law import Array
from trunkline.analysis.scaling import Scaling, scalings
from trunkline.analysis.winners import judging_runs, winning_runs
from trunkline.report import venue
from trunkline.report.axes import facets, grow, legend, name_rows, row_labels, rows_height, symbol
from trunkline.report.looks import GREY, SIZE, Look, Palette
from trunkline.report.marks import (
    DIVERGED,
    INTERVAL,
    SEED,
    dodge,
    draw_intervals,
    draw_lines,
    draw_seeds,
    interval_entry,
    mark_top,
)
from trunkline.report.style import figure
from trunkline.report.ticks import count_words, counts, log_axis, power_words, token_axis
from trunkline.report.venue import shown
from trunkline.tables.csvfile import MARK
from trunkline.tables.folder import TableFolder

# What a sweep's figures share: its lines' palette, its panels' titles, and its losses' name.


def palette_of(runs: pd.DataFrame) -> Palette:
    """Make the palette of all the lines in a table of runs."""
    lines = [names for names, _ in by_line(runs)]
    if SIZE not in runs:
        return Palette(lines)
    params = runs.groupby(SIZE, sort=False)["params"].min()
    return Palette(lines, list(params.sort_values(kind="stable").index))


def of_size(table: pd.DataFrame, size: str) -> pd.DataFrame:
    return table[table[SIZE] == size] if SIZE in table else table


def size_title(palette: Palette, size: str) -> str:
    """Give the title of a size's panel. A study's only size needs none."""
    return shown(size) if palette.has_sizes else ""


def horizon_title(rung: pd.DataFrame) -> str:
    """Write the budget of these runs, which share a horizon, with its unit."""
    horizon, tokens = rung["horizon"].iloc[0], rung["tokens"].max()
    if "flops" in rung and rung["flops"].notna().any():
        return f"{power_words(horizon)} FLOPs"
    if horizon_unit(horizon, tokens) == "tokens":
        return f"{count_words(horizon)} tokens"
    return f"{horizon:g} tokens/param"


def titled(*parts: str) -> str:
    """Join a panel's title, with a line for each part that is not empty."""
    return "\n".join(filter(None, parts))


def loss_label(runs: pd.DataFrame) -> str:
    """Label an axis that shows what these runs are ranked by."""
    measure = measure_in(runs)
    if measure:
        title = shown(measure.loss_title).capitalize()
        return in_unit(f"{title} on {shown(measure.evaluation)}", measure.unit)
    return "Validation loss (nats)"


def measure_notes(runs: pd.DataFrame) -> list[str]:
    """Give a warning if lines that share a panel have losses that cannot be compared."""
    if lacks_a_shared_measure(runs):
        return ["Each loss is on its line's own data, so these losses cannot rank the lines."]
    return []


# Each line's winners with their fitted curve, and how far they lie from it.

HELD_OUT: dict[str, Any] = {"marker": "D", "markersize": 5.5, "mfc": "none", "mew": 0.8}
PREDICTION: dict[str, Any] = {"marker": "*", "markersize": 8}
DOUBTFUL: dict[str, Any] = {"linewidth": 0.6}
UNFITTED: dict[str, Any] = {"linewidth": 0.6, "alpha": 0.6}
# Bands whose widths add up to more than this share of their panel's height would flood it.
MOST_COVERED = 0.35


class FittedLines:
    """Draws lines with their fits, and keeps track of what the legend has to explain."""

    def __init__(
        self, looks: dict[Scaling, Look], palette: Palette, budget: float | None = None
    ) -> None:
        self.looks, self.palette, self.budget = looks, palette, budget
        self.has_fits = any(line.fit for line in looks)
        self._has_intervals = False

    def draw(self, lines: Sequence[Scaling], losses: Axes, residuals: Axes | None) -> None:
        lines = [line for line in lines if len(line.tokens)]
        for line in lines:
            self._draw_curve(losses, line)
            self._draw_points(losses, line, line.tokens, np.zeros(len(line.tokens)))
        low, high = losses.get_ylim()
        room = MOST_COVERED * (high - low)
        self._draw_intervals(losses, lines, room)
        # An interval that would flatten the curves runs off the axis instead.
        losses.set_ylim(*np.clip(losses.get_ylim(), low - room, high + room))
        if residuals:
            self._draw_residuals(residuals, [line for line in lines if line.fit])

    def _draw_curve(self, panel: Axes, line: Scaling) -> None:
        look = self.looks[line]
        if not line.fit:
            panel.plot(line.tokens, line.mean, **look.stroke | UNFITTED)
            return
        ends = [*line.tokens, self.budget or line.tokens[0]]
        grid = np.geomspace(min(ends), max(ends), 80)
        panel.plot(grid, line.fit.curve(grid), **look.stroke | (DOUBTFUL if line.doubtful else {}))
        if self.budget:
            predicted = line.fit.curve(np.array(self.budget))
            panel.plot(self.budget, predicted, color=look.colour, **PREDICTION)

    def _draw_points(self, panel: Axes, line: Scaling, places: Array, base: Array) -> None:
        """Draw a line's seeds, means and held-out prediction, each less `base`."""
        look = self.looks[line]
        draw_seeds(panel, places, line.by_seed.to_numpy(float) - base[:, None], look)
        panel.plot(places, line.mean - base, **look.points)
        if line.without_longest:
            predicted = line.without_longest.curve(line.tokens[-1:]) - base[-1]
            panel.plot(places[-1:], predicted, color=look.colour, **HELD_OUT)

    def _draw_intervals(self, panel: Axes, lines: Sequence[Scaling], room: float) -> None:
        """Draw the sound fits' 95% intervals: as bands if there is room, and else as bars."""
        fits = {line: line.fit for line in lines if line.fit and not line.doubtful}
        ends = {line: fit.band(line.tokens) for line, fit in fits.items()}
        ends = {line: band for line, band in ends.items() if np.isfinite(band).all()}
        have_room = sum((high - low).max() for low, high in ends.values()) <= room
        for line, (low, high) in ends.items():
            look, fit = self.looks[line], fits[line]
            if have_room:
                grid = np.geomspace(line.tokens[0], line.tokens[-1], 40)
                panel.fill_between(grid, *fit.band(grid), color=look.colour, alpha=0.18, lw=0)
            else:
                draw_intervals(panel, line.tokens, low, high, look)
            if self.budget and line.tokens[0] <= self.budget <= line.tokens[-1]:
                (low,), (high,) = fit.band(np.array([self.budget]))
                draw_intervals(panel, self.budget, low, high, look)
            self._has_intervals = True

    def _draw_residuals(self, panel: Axes, lines: Sequence[Scaling]) -> None:
        panel.axhline(0, color=GREY, linewidth=0.6)
        panel.margins(y=0.1)
        for number, line in enumerate(lines):
            assert line.fit
            places, curve = line.tokens * dodge(number, len(lines)), line.fit.curve(line.tokens)
            self._draw_points(panel, line, places, curve)
            if not line.doubtful:
                low, high = line.fit.band(line.tokens) - curve
                draw_intervals(panel, places, low, high, self.looks[line])

    def key(self, has_intervals: bool = False) -> list[Artist]:
        """Make the legend's entries for the marks that were drawn."""
        fitted = [line for line in self.looks if line.fit]
        key: list[Artist] = []
        if any(line.by_seed.shape[1] > 1 for line in self.looks):
            key += [symbol("one seed", **SEED), symbol("mean", marker="o")]
        if any(not line.doubtful for line in fitted):
            key.append(symbol("fit of E + A / D^α", linestyle="-"))  # noqa: RUF001
        if any(line.doubtful for line in fitted):
            key.append(symbol("doubtful fit, with no interval", linestyle="-", **DOUBTFUL))
        if has_intervals or self._has_intervals:
            key.append(interval_entry())
        if any(line.without_longest for line in fitted):
            key.append(symbol("predicted when held out", **HELD_OUT))
        if self.budget and fitted:
            key.append(symbol("prediction", **PREDICTION))
        return key

    def notes(self) -> list[str]:
        """Say which lines have a doubtful fit, no fit, or no winner."""
        lines = list(self.looks)
        doubtful = [line for line in lines if line.fit and line.doubtful]
        kinds = {
            # If all are doubtful, the legend says so.
            "Doubtful fit": doubtful if len(doubtful) < len(lines) else [],
            "No fit": [line for line in lines if len(line.tokens) and not line.fit],
            "No winner": [line for line in lines if not len(line.tokens)],
        }
        notes = []
        for kind, found in kinds.items():
            if len(found) == len(lines):
                notes.append(f"{kind} for any line." if len(lines) > 1 else f"{kind}.")
            elif found:
                names = "; ".join(self.palette.label(line.names) for line in found)
                notes.append(f"{kind}: {names}.")
        return notes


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
    if runs["horizon"].nunique() == 1 and outside.empty:
        _draw_one_budget(runs, won, pairs, stem)
        return
    base, rival_notes = palette.against([(a.names, b.names) for a, b in pairs])
    by_size = palette.has_sizes and bool(palette.compared)
    look_of = palette.look if by_size else palette.shaded
    fitted = FittedLines({line: look_of(line.names) for line in lines}, palette)

    kinds = ["loss", "gap"] if pairs else ["loss"]
    if fitted.has_fits and not (by_size and pairs and venue.is_narrow()):
        kinds.append("residual")
    labels = {
        "loss": loss_label(runs),
        "gap": in_unit(f"Gap to {base}", unit_in(runs)),
        "residual": in_unit("Residual", unit_in(runs)),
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


def _draw_one_budget(runs: pd.DataFrame, won: pd.DataFrame, pairs: list[Pair], stem: Path) -> None:
    """Draw a sweep with no axis of tokens: over its sizes, or with a row for each line."""
    palette, (level, _) = palette_of(runs), rule_of(runs)
    by_size = palette.has_sizes and runs["params"].nunique() >= len(palette.sizes)
    base, notes = palette.against([(a.names, b.names) for a, b in pairs])
    titles = [loss_label(runs), in_unit(f"Gap to {base}", unit_in(runs))][: 2 if pairs else 1]
    labels = row_labels(palette.label(names) for names in palette.lines)
    shown_lines = [(0, names, rows["loss"].dropna()) for names, rows in by_line(won)]
    for a, b in pairs:
        shown_lines += [(1, b.names, row.dropna()) for _, row in paired_gaps(won, a, b).iterrows()]
    with figure(stem, table=runs) as canvas:
        height = 2.3 if by_size else rows_height(labels) + 0.7
        panels = facets(canvas, [""] * len(titles), 2, share_y=not by_size, row_inches=height)
        means = []
        for number, names, values in shown_lines:
            panel, look = panels[number], palette.look(names)
            mean, low, high = mean_with_interval(values, level)
            if by_size:
                place = float(matching(runs, names)["params"].min())
                draw_seeds(panel, np.full(len(values), place), values, look)
                draw_intervals(panel, [place] * number, [low] * number, [high] * number, look)
                means.append((number, palette.label(names, with_size=False), place, mean))
            else:
                place = palette.lines.index(names)
                draw_seeds(panel, values, np.full(len(values), place), look)
                panel.hlines([place] * number, low, high, color=look.colour, **INTERVAL)
                panel.plot(mean, place, **look.points)
        looks = {palette.label(names, False): palette.look(names) for names in palette.rivals}
        points = pd.DataFrame(means, columns=["panel", "line", "params", "mean"])
        for number, (panel, title) in enumerate(zip(panels, titles, strict=True)):
            if number:
                (panel.axhline if by_size else panel.axvline)(0, color=GREY, linewidth=0.6)
            if by_size:
                draw_lines(panel, points[points["panel"] == number], "params", "mean", looks)
                log_axis(panel, runs["params"], counts)
                panel.set(xlabel="Parameters", ylabel=title)
            else:
                name_rows(panel, labels)
                panel.set_xlabel(title)
        legend(canvas, palette.entries() if by_size else [], "upper", [f"At {horizon_title(runs)}"])
        key: list[Artist] = [symbol("one seed", **SEED), symbol("mean", marker="o")]
        key += [interval_entry()] if pairs else []
        notes = [*measure_notes(runs), *(notes if pairs else [])]
        if (runs["status"] == "diverged").any():
            notes.append(f"Diverged runs: {(runs['status'] == 'diverged').sum()}.")
        legend(canvas, key if won["seed"].nunique() > 1 else [], notes=notes)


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
    """Add a large panel for the loss, with the others beside it, or under it if space is narrow."""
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
    """Add a row of panels for each size."""
    titles = [size_title(palette, size) for size in palette.sizes for _ in kinds]
    panels = iter(facets(canvas, titles, len(kinds), x="Training tokens", row_inches=1.75))
    return {size: {kind: next(panels) for kind in kinds} for size in palette.sizes}


def _shown_pairs(lines: list[Scaling]) -> list[Pair]:
    """Pair each line with the baseline, or else with the first that it is compared with."""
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
        level, _ = rule_of(won)
        mean, low, high = np.array([mean_with_interval(r, level) for _, r in gaps.iterrows()]).T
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
