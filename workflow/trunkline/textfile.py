"""Opening the text files that people bring."""

import codecs
import gzip
import io
import sys
from pathlib import Path
from typing import Any, TextIO

from trunkline.errors import InputError
from trunkline.extras import optional

COMPRESSED = (".gz", ".zst", ".zstd")
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def open_bytes(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in COMPRESSED:
        return path.open("rb")
    return (gzip if suffix == ".gz" else optional(ZSTD, "data", path)).open(path, "rb")


def open_text(path: Path) -> TextIO:
    """UTF-8, or UTF-16 where a byte-order mark says so. Every line ending reads as \\n."""
    with open_bytes(path) as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(open_bytes(path), encoding="utf-16" if wide else "utf-8-sig")


def read_text(path: Path) -> str:
    """A whole table. One that is not UTF-8 is taken to be from a spreadsheet on Windows."""
    try:
        try:
            with open_text(path) as file:
                text = file.read()
        except UnicodeError:
            with io.TextIOWrapper(open_bytes(path), "cp1252", "replace") as file:
                text = file.read()
    except InputError:
        raise
    except Exception as error:  # Each kind of compression has its own.
        raise InputError(
            f"{path}: cannot be read: {getattr(error, 'strerror', 0) or error}"
        ) from None
    if "\0" in text:
        raise InputError(f"{path}: this is no text. Save it as CSV in UTF-8.")
    return text
