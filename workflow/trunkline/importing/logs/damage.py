"""Reading a log in spite of what a killed job, or two that wrote at once, have done to it.

Broken characters and runs of zero bytes are replaced, and Slurm's messages are moved out of the
lines that they interrupt. A number that may have been cut off gets a zero byte after it, so that
`line_reader.py` does not read it.
"""

import re
from pathlib import Path

from trunkline.base.errors import warn
from trunkline.base.textfile import checked_text, decode, marked_encoding, read_bytes

UTF8_CHARACTER = re.compile(rb"[\xc2-\xef][\x80-\xbf]")
HOLE = re.compile("\0{16,}")
SLURM = re.compile(r"s(?:lurmstepd|run)[\w-]{0,60}: [^\n]*\n?")
REST_OF_A_LINE = re.compile(r"[\d.]*+(?:[ ,|\n](?!train|val|hella))")
ENDINGS = re.compile(
    r"\*\*\* (?:JOB|STEP) [^\n*]{0,120}CANCELLED[^\n*]{0,120}|Detected \d+ oom[-_]kill event"
    r"|^(?:\[rank\d+\]: ?)*(?:KeyboardInterrupt|[\w.]{0,60}Error: [^\n]{0,120})",
    re.MULTILINE,
)


def _whole_characters(content: bytes) -> bytes:
    """Replace each broken character of a log in UTF-8, and leave any other log as it is.

    One such character would make all of the log pass for Windows-1252, and garble its names.
    """
    if content.isascii() or marked_encoding(content) == "utf-16":
        return content
    if not UTF8_CHARACTER.search(content):
        return content
    return content.decode(errors="replace").encode()


def log_text(path: Path) -> str:
    """Read a log's whole text. A run of zero bytes counts as the end of a line."""
    text = decode(_whole_characters(read_bytes(path)))
    if "\0" in text:
        text = HOLE.sub("\n", text)
    return checked_text(text, path)


def _without_slurm(text: str) -> str:
    """Move each of Slurm's messages that stands in the middle of a line to a line of its own."""
    parts, end = [], 0
    for found in SLURM.finditer(text):
        if not found.start() or text[found.start() - 1] == "\n" or found.start() < end:
            continue
        message = found[0].rstrip("\n")
        rest = "\0"
        after = found.end()
        if REST_OF_A_LINE.match(text, after):
            rest = text[after : text.find("\n", after) % (len(text) + 1)]
            after += len(rest) + 1
        parts += [text[end : found.start()], rest, "\n", message, "\n"]
        end = after
    return "".join([*parts, text[end:]])


def without_interruptions(text: str, origin: str) -> str:
    """Mend a log's interrupted lines, and put a zero byte after a number that may be cut."""
    text = _without_slurm(text) if "slurmstepd" in text or "srun" in text else text
    before, last = ["", *text[-2000:].split("\n")][-2:]
    decimals, usual = (re.search(r"(\.\d*|\d)$", line) for line in (last, before))
    is_short = decimals and usual and len(decimals[0]) < len(usual[0])
    # The line before ended in something else, so this one stops in its middle.
    is_early = (
        decimals and not usual and before[:4].strip("0123456789 ") == last[:4].strip("0123456789 ")
    )
    if is_short or (is_early and len(last) < len(before)):
        warn(f"{origin}: left out the end of its last line, which is unfinished")
        return f"{text}\0"
    return text


def ending_after(text: str, line: int) -> str:
    """Find a message that says why a log ended, from this line on, counted from 0."""
    following = text.count("\n") - line
    found = ENDINGS.search("\n".join(text.rsplit("\n", following + 1)[-following - 1 :]))
    return found[0].strip(" *") if found else ""
