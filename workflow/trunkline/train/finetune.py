"""Supervised fine-tuning of a Transformers causal LM."""

import functools
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trunkline.data.rows import IGNORED, ChatRows
from trunkline.errors import InputError
from trunkline.spec.recipes import FinetuneRecipe
from trunkline.spec.schedule import linear_factor
from trunkline.store.entries import read_json
from trunkline.train.causal_lm import load_model, summed_loss
from trunkline.train.device import synchronize
from trunkline.train.loop import Batch, Trainer, finite

SKETCH_SIZE = 256


def sketch(tensors: Iterable[Tensor]) -> list[float]:
    """A count sketch: a few signed sums, whose distances are those of the whole vectors.

    It lets two processes compare their gradients, to about 10% of the gap, at any model size.
    """
    generator = torch.Generator().manual_seed(0)
    sums = torch.zeros(SKETCH_SIZE, dtype=torch.float64)
    for tensor in tensors:
        for part in tensor.detach().flatten().split(2**20):
            draws = torch.randint(2 * SKETCH_SIZE, part.shape, generator=generator)
            sums.index_add_(0, draws // 2, part.cpu().double() * (2 * (draws % 2) - 1))
    return sums.tolist()


class Finetuning:
    def __init__(
        self, recipe: FinetuneRecipe, data: Path, device: torch.device, place: str
    ) -> None:
        self.recipe, self.device, self.place = recipe, device, place
        self.vocab_size = read_json(data, "meta.json")["vocab_size"]
        self.rows = ChatRows(data, recipe.max_length, recipe.packing, recipe.seed)
        if not self.rows.rows:
            raise InputError(
                f"{place}: no conversation has an assistant's token within max_length "
                f"{recipe.max_length}"
            )

    def batches(self, step: int) -> list[Batch]:
        size, accumulation = self.recipe.batch_size, self.recipe.accumulation
        found = []
        for number in range((step - 1) * accumulation, step * accumulation):
            arrays = self.rows.take(number * size, size)
            inputs, targets, positions = (torch.from_numpy(a).to(self.device) for a in arrays)
            found.append(
                Batch(inputs, targets, int((arrays.targets != IGNORED).sum()), (positions,))
            )
        return found

    def largest_step(self) -> int:
        def size(step: int) -> tuple[int, int]:
            return max((batch.inputs.numel(), batch.count) for batch in self.batches(step))

        return max(range(1, self.recipe.steps + 1), key=size)

    def new_trainer(self, steps: int) -> Trainer:
        recipe = self.recipe
        model = load_model(recipe, self.vocab_size, self.place).to(self.device)
        loss = functools.partial(summed_loss, model, recipe)
        return Trainer(model, loss, recipe.optimizer, recipe.precision, steps)

    def first_gradient(self) -> list[float]:
        """A sketch of it. Weights would not do: Adam hides a gradient of the wrong scale."""
        trainer = self.new_trainer(1)
        trainer.backward(self.batches(1))
        weights = trainer.optimizer.weights.values()
        return sketch(weight.grad for weight in weights if weight.grad is not None)

    def train(self) -> dict[str, Any]:
        steps = self.recipe.steps
        trainer = self.new_trainer(steps)
        seconds, last = [], time.perf_counter()
        for _ in trainer.run(self.batches, lambda step: linear_factor(step, steps)):
            synchronize(self.device)
            seconds.append((now := time.perf_counter()) - last)
            last = now
        diverged_at = trainer.diverged_at()
        losses, norms = trainer.history[:diverged_at].T.tolist()
        return {
            "status": "diverged" if diverged_at else "completed",
            "losses": finite(losses),
            "grad_norms": finite(norms),
            "step_seconds": seconds[:diverged_at],
            "rows": self.rows.counts,
        }
