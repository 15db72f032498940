"""Opening the text files that people bring."""

import codecs
import gzip
import io
import itertools
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from trunkline.base.errors import InputError, first_line
from trunkline.base.extras import optional

COMPRESSED = (".gz", ".zst", ".zstd")
WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Of a table or a log, once unpacked. A corpus has no limit.
MOST_BYTES = 2**30
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def open_bytes(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in COMPRESSED:
        return path.open("rb")
    return (gzip if suffix == ".gz" else optional(ZSTD, "data", path)).open(path, "rb")


def open_text(path: Path) -> TextIO:
    """UTF-8, or UTF-16 where a byte-order mark says so. Every line ending reads as \\n."""
    with open_bytes(path) as file:
        wide = file.read(2) in WIDE_MARKS
    return io.TextIOWrapper(open_bytes(path), encoding="utf-16" if wide else "utf-8-sig")


@contextmanager
def reading(path: Path) -> Iterator[None]:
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
    """Enough to tell its format."""
    with reading(path):
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise InputError(f"{path}: cannot be read: it is no file")
        if status.st_size > MOST_BYTES:
            raise too_large(path)
        with open_bytes(path) as file:
            return bytes(file.read(4096))


def read_text(path: Path, log: bool = False) -> str:
    """A whole file. One that is not UTF-8 is taken to be from a spreadsheet on Windows.

    A log may have a damaged character, and a run of zero bytes where two jobs wrote at once.
    """
    with reading(path), open_bytes(path) as file:
        parts = iter(lambda: file.read(2**24), b"")
        content = b"".join(itertools.islice(parts, MOST_BYTES // 2**24 + 1))
    if len(content) > MOST_BYTES:
        raise too_large(path)
    try:
        text = content.decode("utf-16" if content.startswith(WIDE_MARKS) else "utf-8-sig")
    except UnicodeError:
        mostly_utf8 = log and re.search(rb"[\xc2-\xef][\x80-\xbf]", content)
        text = content.decode("utf-8" if mostly_utf8 else "cp1252", "replace")
    del content
    if "\0" in (text := re.sub("\0{16,}", "\n", text) if log and "\0" in text else text):
        raise InputError(f"{path}: this is no text. Save it as CSV in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
