"""One look for every figure, and the same bytes from the same table."""

import textwrap
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PINK, SKY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
GREY = "#8C8C8C"
METHOD_COLOURS = {"sync": BLUE, "awc8": ORANGE}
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


def method_colour(method: str) -> str:
    """It follows from the name alone, so a method keeps its colour from study to study."""
    others = (GREEN, PINK, SKY, "black")
    return METHOD_COLOURS.get(method, others[zlib.crc32(method.encode()) % len(others)])


def wrap(name: str, width: int = 26) -> str:
    return textwrap.fill(name, width, max_lines=2, placeholder="…")


@contextmanager
def figure(stem: Path, height: float, table: pd.DataFrame) -> Iterator[Figure]:
    """Yield a figure of `table` to draw on, then save it as `stem`.pdf and `stem`.png."""
    # Starting from the defaults keeps a user's matplotlibrc out.
    with matplotlib.style.context(["default", SETTINGS]):
        canvas = Figure(figsize=(WIDTH, height), layout="constrained")
        yield canvas
        if "partial" in table:
            mark = f"PARTIAL: {table['partial'].iloc[0]}"
            canvas.text(
                0.5, 0.5, mark, color=RED, alpha=0.3, size=30, rotation=15, ha="center", va="center"
            )
        stem.parent.mkdir(parents=True, exist_ok=True)
        canvas.savefig(stem.with_suffix(".pdf"), metadata={"CreationDate": None})
        canvas.savefig(stem.with_suffix(".png"), dpi=200)
