"""The rollout engine: its own copy of the weights, and a KV pool that it reserves up front.

It takes memory as vLLM does: a fixed share of the cap, whether that is used or not. The pool is cut
into a slot for each sequence, and prompts are sampled in as many batches as that needs. `release`
frees the pool and the weights, and `sync` takes them back.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from trunkline.data.rows import IGNORED
from trunkline.spec.recipes import GrpoRecipe


class PoolTooSmallError(Exception):
    """The engine's share of the cap cannot hold its weights and one sequence's keys and values."""


def compute_type(recipe: GrpoRecipe) -> torch.dtype:
    return torch.bfloat16 if recipe.precision == "bf16" else torch.float32


class Decoder(ABC):
    """A model for the engine, whose weights can be dropped and taken back."""

    def __init__(
        self, model: nn.Module, dtype: torch.dtype, device: torch.device, cached: tuple[int, ...]
    ) -> None:
        """Take the model without its weights. `cached` is its layers, key heads and their width."""
        self.model, self.cached = model.eval(), cached
        self.shapes = {name: weight.shape for name, weight in model.named_parameters()}
        self.bytes = dtype.itemsize * sum(shape.numel() for shape in self.shapes.values())
        for weight in model.parameters():
            # Each stays the same object, so what was tied stays tied.
            empty = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)
            torch.utils.swap_tensors(weight, empty)
        self.model.to(device)

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        held = self.model.state_dict(keep_vars=True)
        for name, shape in self.shapes.items():
            if not held[name].numel():
                held[name].data = held[name].new_empty(shape)
        for name, value in weights:
            held[name].copy_(value)

    def drop(self) -> None:
        for weight in self.model.parameters():
            weight.data = weight.new_empty(0)

    @abstractmethod
    def logits(self, tokens: Tensor, seen: Tensor, cache: Tensor, start: int) -> Tensor:
        """Compute the next token's logits, [rows, vocabulary].

        `seen` is false where a row is padded. `cache` is [layers, 2, rows, heads, positions,
        width], and is filled up to `start`.
        """


class Engine:
    def __init__(
        self,
        recipe: GrpoRecipe,
        device: torch.device,
        decoder: Decoder,
        prompt_length: int,
        rehearsal: bool = False,
    ) -> None:
        self.recipe, self.device, self.decoder = recipe, device, decoder
        self.dtype = compute_type(recipe)
        layers, heads, width = decoder.cached
        self.slot = (heads, prompt_length + recipe.response_length, width)
        slot_size = layers * 2 * math.prod(self.slot)
        share = int(recipe.engine_fraction * recipe.cap_mib * 2**20)
        self.pool_size = (share - decoder.bytes) // self.dtype.itemsize
        if rehearsal:
            self.pool_size = recipe.rank_rows * slot_size
        self.slots = min(self.pool_size // slot_size, recipe.max_sequences or 2**62)
        if self.slots < 1:
            raise PoolTooSmallError
        self.pool: Tensor | None = None

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy in the policy's weights, and then allocate the pool if it was released."""
        self.decoder.load(weights)
        if self.pool is None:
            # Zeros, so that every page is really taken.
            self.pool = torch.zeros(self.pool_size, dtype=self.dtype, device=self.device)

    def release(self) -> None:
        """Free the pool and the weights. No copy is kept: the next sync overwrites them."""
        self.decoder.drop()
        self.pool = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def generate(
        self,
        prompts: Tensor,
        generator: torch.Generator | None,
        seen: Tensor | None = None,
        stop: Sequence[int] = (),
    ) -> Tensor:
        """Sample responses, as many at a time as have a slot. Without a generator it is greedy.

        Prompts are padded on the left. A response has `IGNORED` after its first token of `stop`.
        """
        seen = torch.ones_like(prompts, dtype=torch.bool) if seen is None else seen
        waves = zip(prompts.split(self.slots), seen.split(self.slots), strict=True)
        return torch.cat([self._wave(*wave, generator, stop) for wave in waves])

    @torch.no_grad()
    def _wave(
        self, prompts: Tensor, seen: Tensor, generator: torch.Generator | None, stop: Sequence[int]
    ) -> Tensor:
        assert self.pool is not None, "a released engine needs a sync"
        rows, length = len(prompts), self.recipe.response_length
        shape = (self.decoder.cached[0], 2, rows, *self.slot)
        cache = self.pool[: math.prod(shape)].view(shape)
        seen = torch.cat([seen, seen.new_ones(rows, length)], 1)
        response, ended = prompts.new_full((rows, length), IGNORED), seen.new_zeros(rows)
        tokens, start = prompts, 0
        for at in range(length):
            end = start + tokens.shape[1]
            logits = self.decoder.logits(tokens, seen[:, :end], cache, start).float()
            if generator is not None:
                # Gumbel noise samples from the softmax, and never raises on a diverged model.
                logits -= torch.empty_like(logits).exponential_(generator=generator).log()
            tokens, start = logits.argmax(1, keepdim=True), end
            response[:, at] = tokens[:, 0].masked_fill(ended, IGNORED)
            for token in stop:
                ended |= tokens[:, 0] == token
            if stop and ended.all():
                break
        return response
