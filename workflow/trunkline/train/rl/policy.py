"""GRPO's loss, the interface of the policy that it trains, and that policy for our own Llama.

A `Policy` gives the log-probs of responses under the actor and under a frozen reference, and hands
its weights to the rollout engine. The one for Transformers models is in `pretrained_policy.py`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trunkline.data.arithmetic import ALPHABET
from trunkline.spec.parts import Shape
from trunkline.spec.recipes import GrpoRecipe
from trunkline.train.device import autocast
from trunkline.train.loop import Batch, Trainer
from trunkline.train.models.llama import Llama
from trunkline.train.optimizers.adamw import AdamW
from trunkline.train.ranks import Ranks
from trunkline.train.rl.engine import Decoder

CLIP_RANGE = 0.2


def summed_objective(
    policy: Tensor,
    reference: Tensor,
    advantage: Tensor,
    kl: float,
    old: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Sum GRPO's loss over the tokens, from their log-probs.

    Each batch is used for one update, so `old` differs from `policy` only by rounding.
    """
    ratio = (policy - (policy.detach() if old is None else old)).exp()
    gain = ratio * advantage[:, None]
    if old is not None:
        gain = gain.minimum(ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantage[:, None])
    gap = reference - policy
    losses = kl * (gap.exp() - gap - 1) - gain
    return (losses if mask is None else losses * mask).sum()


class Policy(ABC):
    """An actor, with the reference that it is kept near.

    A batch's inputs are each prompt with all but the last token of its response, and its targets
    the responses. Its extras are what is seen of the inputs, and for an update also the advantages,
    the reference's log-probs, and perhaps the old ones.
    """

    recipe: GrpoRecipe
    trainer: Trainer

    @abstractmethod
    def log_probs(self, batch: Batch, reference: bool = False) -> Tensor:
        """Compute the log-prob of each response's tokens, as [rows, response length]."""

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the actor's weights, whole and one at a time, under the decoder's names."""

    @abstractmethod
    def held(self) -> list[Tensor]:
        """List this rank's weights, with the reference's, as they are between phases."""

    @abstractmethod
    def decoder(self) -> Decoder: ...

    def new_trainer(self, model: nn.Module, ranks: Ranks) -> Trainer:
        recipe = self.recipe
        optimizer = AdamW(model.named_parameters(), recipe.optimizer)
        settings = (recipe.optimizer.clip, recipe.precision, recipe.steps, ranks)
        return Trainer(model, self.summed_loss, optimizer, *settings)

    def summed_loss(self, batch: Batch) -> Tensor:
        # The old policy's log-probs are there only if the recipe computes them.
        _seen, advantages, reference, *old = batch.extras
        current, mask = self.log_probs(batch), batch.targets >= 0
        return summed_objective(
            current, reference, advantages, self.recipe.kl, next(iter(old), None), mask
        )


class LlamaDecoder(Decoder):
    def __init__(self, recipe: GrpoRecipe, shape: Shape, device: torch.device) -> None:
        with torch.device("meta"):
            model = Llama(shape, len(ALPHABET))
        super().__init__(
            model, torch.float32, device, (shape.layers, shape.heads, model.head_width)
        )
        self.llama, self.precision = model, recipe.precision

    def logits(self, tokens: Tensor, seen: Tensor, cache: Tensor, start: int) -> Tensor:
        with autocast(tokens.device, self.precision):
            return self.llama.embed_tokens(self.llama(tokens, cache, start)[:, -1])


class LlamaPolicy(Policy):
    """Our Llama, for sums, whose rows have no padding. An arm need not import Transformers."""

    def __init__(self, recipe: GrpoRecipe, device: torch.device) -> None:
        assert isinstance(recipe.model, Shape)
        self.recipe, self.shape = recipe, recipe.model
        self.model = Llama(self.shape, len(ALPHABET)).initialize(recipe.seed).to(device)
        self.reference = copy.deepcopy(self.model).requires_grad_(False)
        self.trainer = self.new_trainer(self.model, Ranks())

    def log_probs(self, batch: Batch, reference: bool = False) -> Tensor:
        model, responses = self.reference if reference else self.model, batch.targets
        logits = model.embed_tokens(model(batch.inputs)[:, -responses.shape[1] :]).float()
        return logits.log_softmax(-1).gather(-1, responses[..., None]).squeeze(-1)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.model.state_dict().items())

    def held(self) -> list[Tensor]:
        return [*self.model.parameters(), *self.reference.parameters()]

    def decoder(self) -> Decoder:
        return LlamaDecoder(self.recipe, self.shape, self.trainer.device)
