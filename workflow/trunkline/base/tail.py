"""Following a file that another process writes."""

import re
from pathlib import Path

LONGEST_LINE = 4096


class Tail:
    """The new lines of a file that grows. A progress bar's carriage return ends one too."""

    def __init__(self, path: Path, longest: int = LONGEST_LINE) -> None:
        path.touch()
        self.path, self.offset, self.rest = path, 0, b""
        self.longest = longest

    def lines(self, last: bool = False) -> list[str]:
        """Read the lines completed since the last call. With `last`, take the rest too."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            new = file.read()
        self.offset += len(new)
        if last:
            new += b"\n"
        *lines, rest = re.split(rb"[\r\n]", self.rest + new)
        self.rest = rest[: self.longest]
        return [line[: self.longest].decode(errors="replace") for line in lines if line]
