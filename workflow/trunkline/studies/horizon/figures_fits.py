"""Each line's winners with their fitted curve, and how far they lie from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from trunkline.report.axes import symbol
from trunkline.report.looks import GREY, Look, Palette
from trunkline.report.marks import SEED, dodge, draw_intervals, draw_seeds, interval_entry
from trunkline.stats.fit import Array
from trunkline.studies.horizon.analysis.scaling import Scaling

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
            if self.budget:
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
        """The entries for the marks that were drawn."""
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
        """Which lines have a doubtful fit, and which have none or are missing."""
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
