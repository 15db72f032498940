"""The width, font size and labels that figures are being drawn with.

Drawing code gives lengths in inches at the usual font size, and `scale` turns those into real
ones. So larger text has the same effect on a layout as a narrower figure.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from matplotlib.figure import Figure

from trunkline.spec.figures import FigureOptions

USUAL = FigureOptions()
# A figure under this many inches wide has no room for three panels side by side.
NARROW = 5.0


@dataclass(frozen=True)
class Venue:
    options: FigureOptions = USUAL
    # If this is a list, finished figures are added to it, and no file is written.
    kept: list[Figure] | None = None


_VENUE: ContextVar[Venue | None] = ContextVar("venue", default=None)


def current() -> Venue:
    return _VENUE.get() or Venue()


@contextmanager
def drawing_for(venue: Venue) -> Iterator[None]:
    token = _VENUE.set(venue)
    try:
        yield
    finally:
        _VENUE.reset(token)


def scale() -> float:
    """Give the ratio of the font size in use to the usual one."""
    return current().options.font_size / USUAL.font_size


def width() -> float:
    """Give the figure's width, in inches at the usual font size."""
    return current().options.width / scale()


def is_narrow() -> bool:
    return width() < NARROW


def shown(name: object) -> str:
    """Look up the study's label for one of our names, or else return the name."""
    return current().options.labels.get(str(name), str(name))
