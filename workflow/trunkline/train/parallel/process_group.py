"""`Ranks` for several processes, which are joined in torch's process group.

They meet through a file, so they need no address or port. Tensors on the host go through Gloo, and
those on a GPU through NCCL.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from trunkline.train.ranks import Ranks


class JoinedRanks(Ranks):
    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.count = rank, count

    def sum_(self, tensor: Tensor) -> None:
        distributed.all_reduce(tensor)

    def broadcast_(self, tensor: Tensor) -> None:
        distributed.broadcast(tensor, 0)

    def gathered(self, values: Sequence[float]) -> NDArray[np.float64]:
        table = np.zeros((self.count, len(values)))
        table[self.rank] = values
        self.sum_(torch.from_numpy(table))
        return table

    def from_first(self, text: str) -> str:
        # As bytes in a tensor, since torch's collectives for objects use pickle.
        sent = list(text.encode(errors="surrogateescape")) if self.first else []
        # One more, so that it is never empty.
        shared = torch.zeros(self.total(len(sent)) + 1, dtype=torch.int64)
        shared[: len(sent)] = torch.tensor(sent, dtype=torch.int64)
        self.sum_(shared)
        return bytes(shared[:-1].tolist()).decode(errors="surrogateescape")


@contextmanager
def joined(
    rank: int, count: int, device: torch.device, rendezvous: Path, even_alone: bool = False
) -> Iterator[Ranks]:
    """Meet the other ranks through a file. FSDP2 needs a process group `even_alone`."""
    if count == 1 and not even_alone:
        yield Ranks()
        return
    options: dict[str, Any] = {"backend": "gloo"}
    if device.type == "cuda":
        options = {"backend": "cpu:gloo,cuda:nccl", "device_id": device}
    store = distributed.FileStore(str(rendezvous), count)
    distributed.init_process_group(store=store, rank=rank, world_size=count, **options)
    yield JoinedRanks(rank, count) if count > 1 else Ranks()
    # Not after a failure, where it would wait for ranks that wait for this one.
    distributed.destroy_process_group()
