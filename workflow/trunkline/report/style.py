"""One look for every figure, and the same bytes from the same table."""

import textwrap
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN = "#0072B2", "#E69F00", "#009E73"
RED, PINK, SKY = "#D55E00", "#CC79A7", "#56B4E9"
GREY = "#8C8C8C"
METHOD_COLOURS = {"sync": BLUE, "awc8": ORANGE}
COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, "black")
MARKERS, DASHES = "os^v<>ph", ("-", "--", "-.", ":")
# The text width of a two-column paper, in inches.
WIDTH = 7.0
SETTINGS = {
    "font.family": "DejaVu Sans",
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,
    # A name such as $x_1$ stays as it was typed.
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Look:
    """How one line is drawn."""

    colour: str
    # Among those of its colour.
    number: int

    @property
    def dashes(self) -> Any:
        return DASHES[self.number % len(DASHES)]

    @property
    def line(self) -> dict[str, Any]:
        marker = MARKERS[self.number % len(MARKERS)]
        return {"color": self.colour, "marker": marker, "markersize": 3.5, "linestyle": self.dashes}

    @property
    def points(self) -> dict[str, Any]:
        return self.line | {"linestyle": ""}


def nth_look(number: int) -> Look:
    return Look(COLOURS[number % len(COLOURS)], number // len(COLOURS))


def looks(lines: Sequence[dict[str, str]]) -> list[Look]:
    """A look for each of a figure's lines.

    A method's colour follows from its name, unless another method of the figure has that one.
    Where all lines are of one method, colour is free to tell them apart.
    """
    if len(lines) > 1 and len({names["method"] for names in lines}) == 1:
        return [nth_look(number) for number in range(len(lines))]
    colours = dict(METHOD_COLOURS)
    found: list[Look] = []
    for method in (names["method"] for names in lines):
        if method not in colours:
            others = (GREEN, PINK, "black")
            first = zlib.crc32(method.encode())
            choices = [others[(first + n) % len(others)] for n in range(len(others))]
            colours[method] = min(choices, key=list(colours.values()).count)
        found.append(Look(colours[method], sum(look.colour == colours[method] for look in found)))
    return found


def shorten(name: str, width: int = 40) -> str:
    return name if len(name) <= width else f"{name[: width - 1]}…"


def wrap(name: str, width: int = 26) -> str:
    return textwrap.fill(name, width, max_lines=2, placeholder="…")


@contextmanager
def figure(stem: Path, height: float, table: pd.DataFrame | None = None) -> Iterator[Figure]:
    """Yield a figure of `table` to draw on, then save it as `stem`.pdf and `stem`.png."""
    # Starting from the defaults keeps a user's matplotlibrc out.
    with matplotlib.style.context(["default", SETTINGS]):
        canvas = Figure(figsize=(WIDTH, height), layout="constrained")
        yield canvas
        if table is not None and "partial" in table:
            mark = f"PARTIAL: {table['partial'].iloc[0]}"
            canvas.text(
                0.5, 0.5, mark, color=RED, alpha=0.3, size=30, rotation=15, ha="center", va="center"
            )
        stem.parent.mkdir(parents=True, exist_ok=True)
        canvas.savefig(stem.with_suffix(".pdf"), metadata={"CreationDate": None})
        # The PNG keeps the PDF's layout, which takes longer to find than either takes to draw.
        canvas.set_layout_engine(None)
        canvas.savefig(stem.with_suffix(".png"), dpi=200)
