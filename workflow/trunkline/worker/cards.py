"""Sharing a workstation's GPUs among the jobs of one launch. On a cluster, Slurm does that."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from trunkline.base.cards import VISIBLE, visible_cards
from trunkline.base.locks import flock
from trunkline.base.progress import say

POLL_SECONDS = 0.2


def _take(count: int, total: int, folder: Path, held: ExitStack) -> list[int]:
    """Lock `count` of the `total` cards as they come free, and return their numbers."""
    taken: list[int] = []
    # One job gathers at a time, or two could each hold half of what they need for ever.
    with flock(folder / "cards.lock"):
        while True:
            for number in sorted(set(range(total)) - set(taken)):
                with suppress(Timeout):
                    held.enter_context(flock(folder / f"card-{number}.lock", seconds=0))
                    taken.append(number)
                if len(taken) == count:
                    return sorted(taken)
            time.sleep(POLL_SECONDS)


@contextmanager
def free_cards(count: int, folder: Path) -> Iterator[None]:
    """Wait until this many GPUs are free, and let this process and its children see only those.

    A GPU is taken by a lock in `folder`, which the system frees when its holder dies.
    """
    cards = visible_cards()
    with ExitStack() as held:
        # With too few, opening the device says what is missing.
        if len(cards) >= count:
            numbers = _take(count, len(cards), folder, held)
            os.environ[VISIBLE] = ",".join(cards[number] for number in numbers)
            say(f"on GPU {os.environ[VISIBLE]}")
        yield
