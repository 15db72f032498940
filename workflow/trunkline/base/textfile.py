"""Opening the text files that people bring, compressed or not, in any usual encoding.

A corpus or a study file is streamed by `open_text`, which accepts only UTF-8 and UTF-16. A table or
a log is read whole, up to a limit on its size, and falls back to Windows-1252 and Latin-1.
"""

import gzip
import io
import itertools
import json
import logging
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trunkline.base.errors import InputError, first_line, optional

COMPRESSED = (".gz", ".zst", ".zstd")
# What a table with no byte-order mark is tried as. A spreadsheet on Windows saves the second.
# The third takes any bytes, so the library never goes on to guess.
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
# The largest table or log, once unpacked. A corpus has no limit.
MOST_BYTES = 2**30
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def open_bytes(path: Path) -> Any:
    """Open a file, unpacked if its name says that it is compressed."""
    suffix = path.suffix.lower()
    if suffix not in COMPRESSED:
        return path.open("rb")
    return (gzip if suffix == ".gz" else optional(ZSTD, "data", path)).open(path, "rb")


def marked_encoding(start: bytes) -> str:
    """Find the encoding that a file's byte-order mark names, or else UTF-8."""
    # Three bytes hold a mark. From more, the library would take a binary file for UTF-16.
    return json.detect_encoding(start[:3])


def open_text(path: Path) -> TextIO:
    """Open a file of any size in UTF-8 or UTF-16, strictly. Every line ending reads as \\n."""
    with open_bytes(path) as file:
        encoding = marked_encoding(file.read(3))
    return io.TextIOWrapper(open_bytes(path), encoding)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any failure to read a file into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each kind of compression has its own.
        cause = getattr(error, "strerror", 0) or first_line(error)
        raise InputError(f"{path}: cannot be read: {cause}") from None


def too_large(path: Path) -> InputError:
    return InputError(f"{path}: it holds over {MOST_BYTES // 2**20:,} MiB, which is the limit")


def first_bytes(path: Path) -> bytes:
    """Read enough of a file's start to tell its format. Refuse one that is too large."""
    with reading(path):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: cannot be read: it is no file")
        if status.st_size > MOST_BYTES:
            raise too_large(path)
        with open_bytes(path) as file:
            return bytes(file.read(4096))


def read_bytes(path: Path) -> bytes:
    """Read a whole table or log, unpacked."""
    with reading(path), open_bytes(path) as file:
        parts = iter(lambda: file.read(2**24), b"")
        content = b"".join(itertools.islice(parts, MOST_BYTES // 2**24 + 1))
    if len(content) > MOST_BYTES:
        raise too_large(path)
    return content


def decode(content: bytes) -> str:
    """Decode a table or a log by its byte-order mark, or else by `ENCODINGS`."""
    from bs4.dammit import UnicodeDammit

    # It takes an empty text for a failure, and would warn of that.
    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)
    return UnicodeDammit(content, user_encodings=ENCODINGS).unicode_markup or ""


def checked_text(text: str, path: Path) -> str:
    """Normalize a text's line endings, and refuse a text with zero bytes."""
    if "\0" in text:
        raise InputError(f"{path}: this is no text. Save it as CSV in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """Read the whole text of a table, whatever its compression, encoding and line endings."""
    return checked_text(decode(read_bytes(path)), path)
