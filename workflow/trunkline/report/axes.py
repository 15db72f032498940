"""Panels and legends. They flow into the figure's width, and each adds its height to the figure.

The study fixes a figure's width, and its height follows from what is drawn: `facets` wraps panels
into rows, `legend` takes as many columns as fit, and both call `grow`. Lengths are in inches at the
usual font size, as `venue.py` explains.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import seaborn.objects as so
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from trunkline.report import lettering, venue
from trunkline.report.lettering import LINE_INCHES, SMALL, text_width, wrap
from trunkline.report.looks import GREY
from trunkline.report.style import relabelled

# A whole figure, or one of the parts that it is stacked from.
Part = Figure | SubFigure

# What a legend's symbol takes with the space around it, and what a legend leaves at its sides.
SYMBOL_INCHES, MARGIN_INCHES = 0.365, 0.25
MOST_NOTE_LINES = 30
MANY_ENTRIES = 6


def grow(part: Part, inches: float) -> None:
    """Make a part higher, and the figure with it."""
    canvas = part.figure
    canvas.set_figheight(canvas.get_figheight() + inches * venue.scale())
    if isinstance(part, SubFigure):
        # A subfigure has no public way to its place in the grid.
        place = part._subplotspec  # type: ignore[attr-defined]
        heights = list(place.get_gridspec().get_height_ratios())
        heights[place.rowspan.start] += inches
        place.get_gridspec().set_height_ratios(heights)


def stacked(canvas: Figure, count: int) -> list[SubFigure]:
    """Split a figure into parts, one under the other, that can each have legends."""
    grid = canvas.add_gridspec(count, 1, height_ratios=[0.01] * count, hspace=0)
    return [canvas.add_subfigure(grid[row]) for row in range(count)]


def columns(count: int, least_inches: float = 1.5) -> int:
    """Choose how many of `count` panels go in a row, so that the rows are most even."""
    most = max(1, int(venue.width() / least_inches))
    return math.ceil(count / math.ceil(count / most))


def facets(
    part: Part,
    titles: Sequence[str],
    across: int | None = None,
    *,
    x: str = "",
    y: str = "",
    share_y: bool = False,
    row_inches: float | None = None,
) -> list[Axes]:
    """Add a panel for each title, wrapped into rows. `x` and `y` label the outer panels."""
    across = min(across or columns(len(titles)), len(titles))
    rows = math.ceil(len(titles) / across)
    usual = min(2.6 if rows == 1 else 2, max(1.7, 0.75 * venue.width() / across))
    grow(part, (row_inches or usual) * rows)
    plot = so.Plot().facet(col=list(range(len(titles))), wrap=across).share(x=False, y=share_y)
    settings = {key: matplotlib.rcParams[key] for key in so.Plot.config.theme}
    plot.theme(settings).label(x=x, y=y).on(part).plot()
    panels = list(part.axes)
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title)
        # Without a label for all of them, each panel can have its own.
        if not x:
            panel.xaxis.label.set_visible(True)
        if not y:
            panel.yaxis.label.set_visible(True)
    return panels


def row_labels(names: Iterable[str], share: float = 0.36) -> list[str]:
    """Wrap the names of a panel's rows to this share of the figure's width."""
    return [wrap(name, share * venue.width(), SMALL, most_lines=4) for name in names]


def rows_height(labels: Sequence[str], least_inches: float = 0.2) -> float:
    """Compute the height of a panel with a row for each of these labels."""
    lines = [label.count("\n") + 1 for label in labels]
    # Two neighbours each reach half their own height towards the other.
    apart = max(((a + b) / 2 for a, b in itertools.pairwise(lines)), default=sum(lines))
    return len(labels) * max(least_inches, LINE_INCHES * apart + 0.02)


def name_rows(panel: Axes, labels: Sequence[str]) -> None:
    """Give a panel a row for each label, from the top down."""
    panel.set_yticks(range(len(labels)), labels)
    panel.set_ylim(len(labels) - 0.5, -0.5)


def row_text(panel: Axes, at: float, row: float, text: str, colour: str = "black") -> Text:
    """Write in one of a panel's rows. `at` runs from 0 at its left edge to 1 at its right."""
    size = SMALL * venue.current().options.font_size
    place = panel.get_yaxis_transform()
    return panel.text(at, row, text, transform=place, va="center", color=colour, size=size)


def symbol(label: str, **look: Any) -> Line2D:
    """Make a legend's entry for a mark. It is grey and has no line, unless `look` says so."""
    plain: dict[str, Any] = {"color": GREY, "linestyle": ""}
    return Line2D([], [], label=label, **plain | look)


def _legend_columns(labels: Sequence[str], room: float) -> int:
    """Find the fewest columns that give a legend the fewest rows and still fit."""
    widths = [text_width(label, SMALL) + SYMBOL_INCHES for label in labels]
    for rows in range(1, len(labels)):
        count = math.ceil(len(labels) / rows)
        # Matplotlib fills the columns as evenly as it can, with the longer ones first.
        size, longer = divmod(len(labels), count)
        starts = [n * size + min(n, longer) for n in range(count + 1)]
        if sum(max(widths[a:b]) for a, b in itertools.pairwise(starts)) <= room:
            return count
    return 1


def legend(
    part: Part, entries: Sequence[Artist], side: str = "lower", notes: Sequence[str] = ()
) -> None:
    """Put a legend outside the panels, in as many columns as fit, with any notes over it."""
    if not entries and not notes:
        return
    room = venue.width() - MARGIN_INCHES
    # Passed by themselves, since matplotlib leaves out a handle's label that starts with "_".
    labels = [relabelled(str(entry.get_label())) for entry in entries]
    # Among many short entries, one long name must not force them all into one column.
    short = [label for label in labels if text_width(label, SMALL) < room / 2 - SYMBOL_INCHES]
    longest = room / 2 if len(short) > MANY_ENTRIES else room
    labels = [wrap(label, longest - SYMBOL_INCHES, SMALL, most_lines=4) for label in labels]
    title = "\n".join(wrap(relabelled(note), room, SMALL, MOST_NOTE_LINES) for note in notes)
    place: Any = f"outside {side} center"
    count = _legend_columns(labels, room + 0.1)
    box = part.legend(entries, labels, loc=place, ncols=count, title=title)
    for text in (*box.get_texts(), box.get_title()):
        text.set_fontfamily(lettering.families(text.get_text()))
    grow(part, box.get_window_extent().height / part.dpi / venue.scale() + 0.08)


def say(canvas: Figure, reason: str) -> None:
    """Say why a figure has nothing to show."""
    grow(canvas, 0.5)
    canvas.text(0.5, 0.5, wrap(reason, venue.width() - MARGIN_INCHES), ha="center", va="center")
