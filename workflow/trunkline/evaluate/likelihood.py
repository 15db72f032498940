"""Log-likelihoods from a torch model, which all the built-in metrics are computed from.

Windows are sorted by length and batched, so that there is little padding. Where the model's head
can be applied apart from its body, logits are made only for the targets, a chunk at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import InputError, StalledError
from trunkline.base.progress import Progress
from trunkline.evaluate.scores import Coding, Values, Window
from trunkline.spec.base import Precision
from trunkline.train.device import autocast, to_device
from trunkline.train.objectives.softmax import cross_entropy_

# By the type of device: the tokens in a batch, and the logits that are held at once.
BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}
MOST_LOGITS = {"cpu": 2**25, "cuda": 2**28}
# Without cuDNN's attention, which spends long on planning each new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _batches(windows: Sequence[Window], most_tokens: int) -> Iterator[list[int]]:
    """Group the windows' indexes by length. The longest come first, to fail early."""
    order = sorted(range(len(windows)), key=lambda number: -len(windows[number].tokens))
    first = 0
    while first < len(order):
        rows = max(1, most_tokens // (len(windows[order[first]].tokens) - 1))
        yield order[first : first + rows]
        first += rows


@dataclass(frozen=True)
class TorchModel:
    # From tokens, [rows, length], to what `head` turns into logits.
    body: Callable[[Tensor], Tensor]
    # None where the body gives the logits itself.
    head: Callable[[Tensor], Tensor] | None
    vocab_size: int
    context: int
    # None for a run on token files, whose tokenizer is not known.
    tokenizer: Coding | None
    device: torch.device
    precision: Precision
    # Whether it says how far it has come, as a job does.
    reports: bool = True

    @property
    def coding(self) -> Coding:
        assert self.tokenizer
        return self.tokenizer

    def _losses(self, windows: Sequence[Window]) -> Iterator[Tensor]:
        """Yield the loss of each target of one batch, in order and in chunks."""
        length = len(windows[0].tokens) - 1
        # Padding is on the right, where a causal model never looks.
        tokens = np.zeros((len(windows), length + 1), np.int64)
        is_target = np.zeros((len(windows), length), bool)
        for row, window in enumerate(windows):
            end = len(window.tokens) - 1
            tokens[row, : end + 1] = window.tokens
            is_target[row, end - window.targets : end] = True
        if tokens.max() >= self.vocab_size:
            raise InputError(
                f"an evaluation has the token {tokens.max():,}, and the model knows only "
                f"{self.vocab_size:,}. Its tokenizer is not the model's."
            )
        arrays = (tokens[:, :-1].copy(), np.flatnonzero(is_target), tokens[:, 1:][is_target])
        inputs, places, targets = (to_device(torch.from_numpy(a), self.device) for a in arrays)
        states = self.body(inputs).flatten(0, 1)
        chunk = max(1, MOST_LOGITS[self.device.type] // self.vocab_size)
        for some_places, some_targets in zip(
            places.split(chunk), targets.split(chunk), strict=True
        ):
            chosen = states.index_select(0, some_places)
            logits = self.head(chosen) if self.head else chosen
            losses, _ = cross_entropy_(logits, some_targets, with_gradient=False)
            yield losses

    @torch.no_grad()
    def log_likelihoods(self, windows: Sequence[Window]) -> Values:
        most_tokens = BATCH_TOKENS[self.device.type]
        if self.head is None:
            most_tokens = min(most_tokens, MOST_LOGITS[self.device.type] // self.vocab_size)
        order: list[int] = []
        losses: list[Tensor] = []
        progress = Progress("windows", len(windows))
        with autocast(self.device, self.precision), sdpa_kernel(KERNELS):
            for batch in _batches(windows, most_tokens):
                if time_is_up():
                    raise StalledError("the job's time was too short to score an evaluation")
                losses += self._losses([windows[number] for number in batch])
                order += batch
                if self.reports:
                    progress.report(len(order))
        # Read once, since reading makes the host wait for a GPU.
        by_target = torch.cat(losses).cpu().double().numpy()
        owners = np.repeat(order, [windows[number].targets for number in order])
        return -np.bincount(owners, by_target, len(windows)).astype(float)
