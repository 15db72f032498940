"""Reading a log in spite of what a killed job, or two that wrote at once, have done to it."""

import re
from pathlib import Path

from trunkline.base.textfile import checked_text, decode, marked_encoding, read_bytes

UTF8_CHARACTER = re.compile(rb"[\xc2-\xef][\x80-\xbf]")
HOLE = re.compile("\0{16,}")


def _whole_characters(content: bytes) -> bytes:
    """A log in UTF-8 with each broken character replaced. Any other log stays as it is.

    One such character would make all of the log pass for Windows-1252, and garble its names.
    """
    if content.isascii() or marked_encoding(content) == "utf-16":
        return content
    if not UTF8_CHARACTER.search(content):
        return content
    return content.decode(errors="replace").encode()


def log_text(path: Path) -> str:
    """The whole text of a log, in which a run of zero bytes counts as the end of a line."""
    text = decode(_whole_characters(read_bytes(path)))
    if "\0" in text:
        text = HOLE.sub("\n", text)
    return checked_text(text, path)
