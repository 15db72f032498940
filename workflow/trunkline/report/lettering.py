"""Measuring text, and breaking it into lines that fit."""

import functools
import re
import textwrap

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from trunkline.report import fonts, venue
from trunkline.spec.figures import POINTS_PER_INCH

# The size of legends, notes and ticks, as a share of the font size.
SMALL = 0.875
# The height of a line of small text, in inches at the usual font size.
LINE_INCHES = 0.125
# No name needs more, and a longer one would be slow to measure.
MOST_CHARACTERS = 1500


class _NameWrapper(textwrap.TextWrapper):
    """Breaks a line at spaces, and within a name after a hyphen or an underscore."""

    wordsep_re = re.compile(r"( +)|(?<=\w[-_])")


@functools.lru_cache(maxsize=4096)
def _ems(line: str) -> float:
    font = FontProperties(family=fonts.families(line), size=1)
    return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]


def text_width(text: str, size: float = 1) -> float:
    """The width of a text's longest line in inches, at this share of the usual font size."""
    ems = max(map(_ems, text.split("\n")))
    return ems * size * venue.USUAL.font_size / POINTS_PER_INCH


def _lines(paragraph: str, inches: float, size: float) -> list[str]:
    needed = text_width(paragraph, size)
    if needed <= inches:
        return [paragraph]
    # An axis's unit stays in one piece where it can.
    at_the_unit = re.split(r" (?=\([^(]*$)", paragraph)
    if text_width("\n".join(at_the_unit), size) <= inches:
        return at_the_unit
    characters = max(1, round(1.1 * len(paragraph) * inches / needed))
    names_fit = all(text_width(word, size) <= inches for word in paragraph.split())
    wrapper = textwrap.TextWrapper(break_on_hyphens=False) if names_fit else _NameWrapper()
    while True:
        wrapper.width = characters
        lines = wrapper.wrap(paragraph)
        if characters == 1 or text_width("\n".join(lines), size) <= inches:
            return lines
        characters -= 1


def wrap(text: str, inches: float, size: float = 1, most_lines: int = 3) -> str:
    """Break a text into lines of this width. One that is too long loses its middle."""
    paragraphs = text[:MOST_CHARACTERS].split("\n")
    lines = [line for paragraph in paragraphs for line in _lines(paragraph, inches, size)]
    if len(lines) > most_lines:
        # Long names tend to differ at their ends.
        lines = [*lines[: most_lines - 1], lines[-1]]
        lines[-2] = f"{lines[-2][:-2]}…"
    return "\n".join(lines)
