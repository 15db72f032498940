"""A compact Llama. Its weights have the names that Transformers gives them.

It can hold several workers' models at once. Every weight then has a leading worker axis, the rows
of a batch are sorted by worker, and each layer is one batched product.

`with_parts` puts a user's module in the place of each layer's feed-forward part or its attention.
An attention that asks for `attend` gets ours, and so the same positions, masks and scale.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import cast
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trunkline.spec.configs import NORM_EPS
from trunkline.spec.parts import PretrainModel, Shape
from trunkline.train.objectives.auxiliary import Output

# Mixes each position's values, from queries, keys and values.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
# The attribute of a layer that each of a user's parts replaces.
PLACES = {"mlp": "mlp", "attention": "self_attn"}
INIT_SD = 0.02


def _weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Linear(nn.Module):
    """A linear map without bias. Unlike torch's, it draws no weights of its own."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _weight(outputs, inputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dim() == 2:
            return functional.linear(x, self.weight)
        by_worker = x.reshape(len(self.weight), -1, x.shape[-1])
        return torch.bmm(by_worker, self.weight.mT).view(*x.shape[:-1], -1)

    def embed(self, tokens: Tensor) -> Tensor:
        if self.weight.dim() == 2:
            return functional.embedding(tokens, self.weight)
        workers, size, _ = self.weight.shape
        first_rows = size * torch.arange(workers, device=tokens.device)[:, None]
        shifted = (tokens.reshape(workers, -1) + first_rows).view(tokens.shape)
        return functional.embedding(shifted, self.weight.flatten(0, 1))


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = _weight(width)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dim() == 1:
            return functional.rms_norm(x.float(), self.weight.shape, self.weight.float(), NORM_EPS)
        workers, width = self.weight.shape
        normed = functional.rms_norm(x.float(), (width,), None, NORM_EPS)
        return (normed.view(workers, -1, width) * self.weight[:, None]).view(x.shape)


def rotary(start: int, length: int, head_width: int, base: float, device: torch.device) -> Tensor:
    """Compute RoPE's cosines and sines, signed for `rotate`: [2, length, head_width]."""
    exponents = torch.arange(0, head_width, 2, device=device) / head_width
    angles = torch.arange(start, start + length, device=device)[:, None] / base**exponents
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def rotate(x: Tensor, turn: Tensor) -> Tensor:
    return (x * turn[0] + x.roll(x.shape[-1] // 2, -1) * turn[1]).to(x.dtype)


def visible(tokens: Tensor, window: int | None, eos: int | None) -> Tensor | None:
    """Say which keys each query sees, as [rows, 1, queries, keys], unless it is all before it.

    An EOS begins a document, whose first token is predicted from it.
    """
    if window is None and eos is None:
        return None
    places = torch.arange(tokens.shape[1], device=tokens.device)
    back = places[:, None] - places
    seen = ((back >= 0) & (back < (window or len(places))))[None, None]
    if eos is None:
        return seen
    documents = (tokens == eos).cumsum(1)
    return seen & (documents[:, None, :, None] == documents[:, None, None, :])


def attend(
    turn: Tensor,
    mask: Tensor | None,
    scale: float | None,
    cache: Tensor | None,
    start: int,
    *parts: Tensor,
) -> Tensor:
    """Attend causally, with rotary positions. The parts are queries, keys and values."""
    rows, length = parts[0].shape[:2]
    q, k, v = (part.reshape(rows, length, -1, turn.shape[-1]).transpose(1, 2) for part in parts)
    q, k = rotate(q, turn), rotate(k, turn)
    if cache is not None:
        end = start + length
        cache[0, :, :, start:end], cache[1, :, :, start:end] = k, v
        k, v = cache[:, :, :, :end]
    group = q.shape[1] // k.shape[1]
    if group > 1:
        # Repeated, since not every kernel takes fewer keys than queries.
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    # After the prompt there is one query, and it sees every key.
    mixed = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=start == 0 and mask is None, scale=scale
    )
    return mixed.transpose(1, 2).reshape(rows, length, -1)


class Attention(nn.Module):
    def __init__(self, shape: PretrainModel) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        shared = self.head_width * (shape.kv_heads or shape.heads)
        self.q_proj = Linear(shape.width, shape.width)
        self.k_proj = Linear(shape.width, shared)
        self.v_proj = Linear(shape.width, shared)
        self.o_proj = Linear(shape.width, shape.width)
        self.q_norm = Norm(self.head_width) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(self.head_width) if shape.qk_norm else nn.Identity()

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = (
            projection(x).view(*x.shape[:2], -1, self.head_width)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.o_proj(attend(self.q_norm(q), self.k_norm(k), v))


class FeedForward(nn.Module):
    def __init__(self, shape: PretrainModel) -> None:
        super().__init__()
        self.activation = shape.activation
        self.gate_proj = Linear(shape.width, shape.ffn_width)
        self.up_proj = Linear(shape.width, shape.ffn_width)
        self.down_proj = Linear(shape.ffn_width, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape: PretrainModel) -> None:
        super().__init__()
        self.branch_scale, self.gives_attend = 1 / shape.depth_ratio, True
        self.input_layernorm, self.self_attn = Norm(shape.width), Attention(shape)
        self.post_attention_layernorm, self.mlp = Norm(shape.width), FeedForward(shape)

    def forward(self, x: Tensor, attend: Attend) -> tuple[Tensor, list[Tensor]]:
        """Return the states, and any auxiliary loss that a user's part has returned."""
        losses: list[Tensor] = []

        def added(x: Tensor, output: Tensor | tuple[Tensor, Tensor]) -> Tensor:
            if isinstance(output, tuple):
                losses.append(output[1])
                output = output[0]
            return x.add(output, alpha=self.branch_scale)

        given = {"attend": attend} if self.gives_attend else {}
        x = added(x, self.self_attn(self.input_layernorm(x), **given))
        return added(x, self.mlp(self.post_attention_layernorm(x))), losses


class Llama(nn.Module):
    """The decoder. Its weights are undefined until `initialize` or `load_state_dict`."""

    def __init__(self, shape: Shape, vocab_size: int, eos: int | None = None) -> None:
        super().__init__()
        if not isinstance(shape, PretrainModel):
            shape = PretrainModel(**shape.values(Shape), context=1)
        self.shape, self.head_width = shape, shape.width // shape.heads
        assert eos is not None or not shape.document_mask
        self.eos = eos if shape.document_mask else None
        self.scale = 1 / self.head_width if shape.parametrization == "mup" else None
        # Whether each layer is computed again in the backward pass.
        self.recomputes = False
        # Under muP, the logits are divided by this.
        self.width_ratio = shape.width_ratio
        self.embed_tokens = Linear(shape.width, vocab_size)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = Norm(shape.width)
        # Last, so that with one seed all other weights start as the tied model's do.
        self.lm_head = Linear(shape.width, vocab_size) if shape.untie_head else None

    @property
    def head(self) -> Linear:
        return self.lm_head or self.embed_tokens

    def _initial_sd(self, name: str) -> float:
        if not name.startswith("layers."):
            return INIT_SD
        if self.shape.parametrization == "mup":
            return INIT_SD / math.sqrt(self.shape.width_ratio)
        # These two add to the residual stream, once each in every layer.
        is_residual = name.endswith(("o_proj.weight", "down_proj.weight"))
        return INIT_SD / math.sqrt(2 * len(self.layers)) if is_residual else INIT_SD

    @torch.no_grad()
    def initialize(self, seed: int) -> "Llama":
        """Draw the weights, on the CPU, so that a seed gives the same ones on every device."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if weight.dim() == 1:
                weight.fill_(1.0)
                continue
            sd = self._initial_sd(name)
            weight.copy_(torch.normal(0.0, sd, weight.shape, generator=generator))
        return self

    def with_parts(self, parts: Mapping[str, functools.partial[nn.Module]], seed: int) -> "Llama":
        """Put in a user's parts, each made by a function that may take the number of its `layer`.

        An `nn.Linear` is drawn as our matrices are. One that has the name and shape of ours gets
        its very numbers, so that a gap is due to the change alone. What a part sets itself stays.
        """
        drawn: dict[nn.Linear, Tensor] = {}

        def draw(linear: nn.Linear) -> None:
            nn.init.normal_(linear.weight, 0.0, self._initial_sd("layers."))
            drawn[linear] = linear.weight.detach().clone()
            if linear.bias is not None:
                nn.init.zeros_(linear.bias)

        torch.manual_seed(seed)
        for (number, layer), (kind, make) in itertools.product(
            enumerate(self.layers), sorted(parts.items())
        ):
            ours = getattr(layer, PLACES[kind]).state_dict()
            takes_it = "layer" in make.keywords
            with mock.patch.object(nn.Linear, "reset_parameters", draw):
                part = make(**{"layer": number} if takes_it else {})
            for name, module in part.named_modules():
                twin, first = ours.get(f"{name}.weight"), drawn.pop(module, None)
                if twin is not None and first is not None and twin.shape == first.shape:
                    is_as_drawn = not first.is_meta and torch.equal(first, module.weight)
                    module.weight.data = twin if is_as_drawn else module.weight.data
            setattr(layer, PLACES[kind], part)
            if kind == "attention":
                asked = inspect.signature(part.forward).parameters
                cast(Layer, layer).gives_attend = "attend" in asked
        return self

    def pack(self, workers: int) -> "Llama":
        """Give each worker a copy of the weights."""
        for module in self.modules():
            if isinstance(module, Linear | Norm):
                module.weight = nn.Parameter(torch.stack([module.weight.detach()] * workers))
        return self

    def states(self, tokens: Tensor, cache: Tensor | None = None, start: int = 0) -> Output:
        """Compute the hidden states, [rows, length, width], and the sum of any auxiliary losses.

        `cache` is [layers, 2, rows, heads, positions, head_width]. Give it a whole prompt at
        `start` 0, and after that one token at a time. It takes neither a window nor a mask.
        """
        x, losses = self.embed_tokens.embed(tokens), []
        turn = rotary(start, tokens.shape[1], self.head_width, self.shape.rope_base, tokens.device)
        mask = visible(tokens, self.shape.window, self.eos)
        for number, layer in enumerate(self.layers):
            own = None if cache is None else cache[number]
            mixing = functools.partial(attend, turn, mask, self.scale, own, start)
            if self.recomputes and torch.is_grad_enabled():
                x, added = checkpoint(layer, x, mixing, use_reentrant=False)
            else:
                x, added = layer(x, mixing)
            losses += added
        x = self.norm(x) if self.width_ratio == 1 else self.norm(x) / self.width_ratio
        return x, torch.stack([loss.sum() for loss in losses]).sum() if losses else None

    def forward(self, tokens: Tensor, cache: Tensor | None = None, start: int = 0) -> Tensor:
        """Compute the hidden states, which `head` turns into logits."""
        return self.states(tokens, cache, start)[0]


class WithHead(nn.Module):
    """Our Llama as a module from tokens to logits, as a user's whole model is."""

    def __init__(self, model: Llama) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model.head(self.model(tokens))
