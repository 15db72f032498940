"""Text in figures: finding fonts for it, measuring it, and breaking it into lines that fit.

A character that the main font lacks comes from a packaged Japanese font, or from a font of this
machine. Text is measured with the fonts that will draw it, in inches at the usual font size.
"""

import functools
import importlib.util
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from matplotlib import font_manager
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import text_to_path

from trunkline.report import venue
from trunkline.spec.figures import POINTS_PER_INCH

MAIN = "DejaVu Sans"


def _packaged_files() -> list[str]:
    """Find the packaged Japanese font. Importing its package would restyle all plots."""
    package = importlib.util.find_spec("matplotlib_fontja")
    folders = package.submodule_search_locations if package else None
    return [str(path) for folder in folders or [] for path in Path(folder).glob("fonts/*.ttf")]


def _font_files() -> Iterator[str]:
    """List every font to try, with plain sans-serif faces before the others."""
    yield from _packaged_files()
    # Matplotlib's own list is cached, and would miss a font that was installed a minute ago.
    files = font_manager.findSystemFonts()
    yield from sorted(files, key=lambda file: ("Regular" not in file, "Sans" not in file, file))


@functools.cache
def _characters(file: str) -> frozenset[str]:
    """List the characters that a font can draw at any size."""
    try:
        font = FT2Font(file)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(map(chr, font.get_charmap())) if font.scalable else frozenset()


@functools.cache
def _register(file: str) -> str:
    """Make a font known to matplotlib, and return its family."""
    font_manager.fontManager.addfont(file)
    return FT2Font(file).family_name


@functools.cache
def _fallback_files(wanted: frozenset[str]) -> tuple[str, ...]:
    """Find one font that has all these characters, or else each font that adds some."""
    files, left = [], wanted
    for file in _font_files():
        if wanted <= _characters(file):
            return (file,)
        if left & _characters(file):
            files.append(file)
            left -= _characters(file)
    return tuple(files)


@functools.cache
def _main_characters() -> frozenset[str]:
    return _characters(font_manager.findfont(MAIN))


def _beyond_the_main_font(text: str) -> frozenset[str]:
    return frozenset(filter(str.isprintable, text)) - _main_characters()


def fallback_files(text: str) -> tuple[str, ...]:
    wanted = _beyond_the_main_font(text)
    return _fallback_files(wanted) if wanted else ()


def families(text: str) -> list[str]:
    """List the font families that draw this text, in the order in which matplotlib tries them."""
    return [MAIN, *map(_register, fallback_files(text))]


def missing_characters(text: str) -> frozenset[str]:
    """Find the characters of this text that no font on this machine has."""
    return _beyond_the_main_font(text).difference(*map(_characters, fallback_files(text)))


def pdf_font_type(text: str) -> int:
    """Choose how a PDF embeds a text's fonts: as TrueType (42) if all are, else as Type 3."""
    return 42 if all(file.lower().endswith(".ttf") for file in fallback_files(text)) else 3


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
    font = FontProperties(family=families(line), size=1)
    return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]


def text_width(text: str, size: float = 1) -> float:
    """Measure a text's longest line in inches, at this share of the usual font size."""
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
