"""Training methods, by name: `sync`, or `awc8`, `atc4-ring` and the like.

A decentralized method's name gives the order of mixing and updating, the number of workers, and the
topology that says who averages with whom. `train/packed.py` carries it out.
"""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

NAME = re.compile(r"(awc|atc)([1-9]\d{0,3})(?:-(exponential|ring|complete))?")


@dataclass(frozen=True)
class Method:
    # "awc" mixes the workers' weights and then updates them, and "atc" updates first.
    kind: str
    workers: int = 1
    topology: str = "exponential"

    @classmethod
    def named(cls, name: str) -> "Method":
        if name == "sync":
            return cls("sync")
        found = NAME.fullmatch(name)
        if not found:
            raise ValueError(
                f'unknown method "{name}". Use "sync", or "awc" or "atc" with a number of '
                'workers, such as "awc8", which can end in "-ring" or "-complete".'
            )
        return cls(found[1], int(found[2]), found[3] or "exponential")

    def offset(self, step: int) -> int:
        """Give the offset at a step, counted from 0: worker i averages with i - offset."""
        if self.topology == "ring":
            return 1 if step % 2 else -1
        return 1 << step % max(1, (self.workers - 1).bit_length())


def _canonical(name: str) -> str:
    """Check a method's name, and give it the one spelling that recipes hold."""
    name = name.strip().lower()
    Method.named(name)
    return name.removesuffix("-exponential")


MethodName = Annotated[str, AfterValidator(_canonical)]
