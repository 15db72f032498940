"""What a watched process asks of the system, and what it is answered."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Kind = Literal[
    # Opening or running a file, asking about one, and reading a folder's names.
    "open",
    "run",
    "look",
    "list",
    # Making a folder, and removing a name or giving a file a new one.
    "make",
    "change",
    # A connection as the kernel sees it. Its path is the address.
    "dial",
    # Only from Python: a pattern, and a listing that is on behalf of one or of an import.
    "glob",
    "search",
    # Also from Python, just before it dials: whether for the user's code, or for a library's sake.
    "connect",
    "talk",
]


@dataclass(frozen=True)
class Call:
    kind: Kind
    # The thread that makes it.
    pid: int
    # Absolute, with any links still in it.
    path: Path
    flags: int = os.O_RDONLY
    # Whether the caller can be handed another file in its place.
    can_swap: bool = False

    @property
    def may_write(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def only_writes(self) -> bool:
        """Whether what the file holds now cannot reach the caller."""
        return bool(self.flags & os.O_ACCMODE == os.O_WRONLY or self.flags & os.O_TRUNC)

    @property
    def program(self) -> str:
        try:
            return Path(f"/proc/{self.pid}/exe").readlink().name
        except OSError:
            return ""

    def ask(self, address: str) -> int:
        """Ask the watcher at this address, and return its error or 0."""
        with socket.socket(socket.AF_UNIX) as watcher:
            watcher.connect(address)
            words = (self.kind, self.pid, self.flags, self.path)
            watcher.sendall(os.fsencode(" ".join(map(str, words))))
            watcher.shutdown(socket.SHUT_WR)
            return int(watcher.recv(16))


@dataclass(frozen=True)
class Answer:
    """With neither field, the call goes ahead as usual."""

    error: int = 0
    instead: Path | None = None


GO_AHEAD = Answer()
