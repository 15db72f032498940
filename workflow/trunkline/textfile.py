"""Opening the text files that people bring."""

import codecs
from pathlib import Path
from typing import TextIO


def open_text(path: Path) -> TextIO:
    """UTF-8, or UTF-16 where a byte-order mark says so. Every line ending reads as \\n."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig")
