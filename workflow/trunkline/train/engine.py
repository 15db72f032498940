"""The rollout engine: its own copy of the weights, and a KV pool that it reserves up front."""

import math

import torch
from torch import Tensor

from trunkline.data.arithmetic import ALPHABET, prompt_length
from trunkline.spec.recipes import GrpoRecipe
from trunkline.train.device import autocast
from trunkline.train.llama import Llama


class PoolTooSmallError(Exception):
    """The engine's share of the cap cannot hold its weights and one sequence's keys and values."""


class Engine:
    def __init__(self, recipe: GrpoRecipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        shape = recipe.model
        self.dtype = torch.bfloat16 if recipe.precision == "bf16" else torch.float32
        length = prompt_length(recipe.task) + recipe.response_length
        self.slot = (shape.heads, length, shape.width // shape.heads)
        weights = shape.parameters(len(ALPHABET)) * torch.float32.itemsize
        share = int(recipe.engine_fraction * recipe.cap_mib * 2**20)
        self.pool_size = (share - weights) // self.dtype.itemsize
        self.slots = self.pool_size // (shape.layers * 2 * math.prod(self.slot))
        if self.slots < 1:
            raise PoolTooSmallError
        self.model: Llama | None = None
        self.pool: Tensor | None = None

    def sync(self, policy: Llama) -> None:
        """Wake the weights, push the new ones, then take the pool back."""
        if self.model is None:
            with self.device:
                self.model = Llama(self.recipe.model, len(ALPHABET)).requires_grad_(False)
        self.model.load_state_dict(policy.state_dict())
        if self.pool is None:
            # Zeros, so that every page is really taken.
            self.pool = torch.zeros(self.pool_size, dtype=self.dtype, device=self.device)

    def release(self) -> None:
        """The weights are dropped, not parked on the host: the next sync overwrites them all."""
        self.model = self.pool = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def generate(self, prompts: Tensor, generator: torch.Generator | None) -> Tensor:
        """Responses of the full length, as many at a time as fit the pool. No generator: greedy."""
        return torch.cat([self._wave(wave, generator) for wave in prompts.split(self.slots)])

    @torch.no_grad()
    def _wave(self, prompts: Tensor, generator: torch.Generator | None) -> Tensor:
        assert self.model is not None and self.pool is not None, "a released engine needs a sync"
        shape = (self.recipe.model.layers, 2, len(prompts), *self.slot)
        cache = self.pool[: math.prod(shape)].view(shape)
        tokens, start, response = prompts, 0, []
        with autocast(self.device, self.recipe.precision):
            for _ in range(self.recipe.response_length):
                logits = self.model.embed_tokens(self.model(tokens, cache, start)[:, -1]).float()
                if generator is not None:
                    # Gumbel noise samples from the softmax, and never raises on a diverged model.
                    logits -= torch.empty_like(logits).exponential_(generator=generator).log()
                start += tokens.shape[1]
                response.append(tokens := logits.argmax(1, keepdim=True))
        return torch.cat(response, 1)
