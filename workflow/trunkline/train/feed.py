"""A step's micro-batches, on the device."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.data.mixing import Mixed
from trunkline.spec.methods import Method
from trunkline.spec.recipes import PretrainRecipe
from trunkline.train.device import to_device
from trunkline.train.loop import Batch
from trunkline.train.ranks import Ranks


def on_device(rows: NDArray[np.int64], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(rows), device)


def as_batch(tokens: Tensor) -> Batch:
    return Batch(tokens[:, :-1], tokens[:, 1:], tokens[:, 1:].numel())


class Feed:
    def __init__(
        self, samples: Mixed, recipe: PretrainRecipe, micro: int, ranks: Ranks, device: torch.device
    ) -> None:
        self.samples, self.batch_size, self.device = samples, recipe.batch_size, device
        share = recipe.batch_size // ranks.count
        self.first, self.micro = ranks.rank * share, micro
        # Worker i has rows i, i + workers, and so on. Each micro-batch is sorted by worker.
        rows = np.arange(share)
        self.order = np.lexsort((rows, rows % Method.named(recipe.method).workers, rows // micro))
        # On a CPU, a thread that reads ahead would only take the trainer's core.
        self.reader = ThreadPoolExecutor(1) if device.type == "cuda" else None
        self.next: dict[int, Future[NDArray[np.int64]]] = {}

    def _read(self, step: int) -> NDArray[np.int64]:
        position = (step - 1) * self.batch_size + self.first
        return self.samples.take(position, len(self.order))[self.order]

    def __call__(self, step: int) -> list[Batch]:
        if self.reader is None:
            rows = self._read(step)
        else:
            asked = self.next.get(step) or self.reader.submit(self._read, step)
            self.next = {step + 1: self.reader.submit(self._read, step + 1)}
            rows = asked.result()
        return list(map(as_batch, on_device(rows, self.device).split(self.micro)))
