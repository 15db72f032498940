"""Finding fonts for the characters that the main font lacks."""

import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

MAIN = "DejaVu Sans"


def _packaged_files() -> list[str]:
    """The Japanese font that comes with us. Importing its package would restyle all plots."""
    package = importlib.util.find_spec("matplotlib_fontja")
    folders = package.submodule_search_locations if package else None
    return [str(path) for folder in folders or [] for path in Path(folder).glob("fonts/*.ttf")]


def _font_files() -> Iterator[str]:
    """Every font to try, with plain sans-serif faces before the others."""
    yield from _packaged_files()
    # Matplotlib's own list is cached, and would miss a font that was installed a minute ago.
    files = font_manager.findSystemFonts()
    yield from sorted(files, key=lambda file: ("Regular" not in file, "Sans" not in file, file))


@functools.cache
def _characters(file: str) -> frozenset[str]:
    """The characters that a font can draw at any size."""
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
    """One font that has all these characters, or else each font that adds some."""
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
    """The font families that draw this text, in the order in which matplotlib tries them."""
    return [MAIN, *map(_register, fallback_files(text))]


def missing_characters(text: str) -> frozenset[str]:
    """The characters of this text that no font on this machine has."""
    return _beyond_the_main_font(text).difference(*map(_characters, fallback_files(text)))


def pdf_font_type(text: str) -> int:
    """How a PDF embeds a text's fonts: as TrueType (42) if they all are, else as Type 3."""
    return 42 if all(file.lower().endswith(".ttf") for file in fallback_files(text)) else 3
