"""A compact Llama. Its weights have the names that Transformers gives them.

It can hold several workers' models at once. Every weight then has a leading worker axis, the rows
of a batch are sorted by worker, and each layer is one batched product.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from trunkline.spec.parts import PretrainModel, Shape

NORM_EPS = 1e-5
ROPE_BASE = 10_000.0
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
            return functional.rms_norm(x.float(), self.weight.shape, self.weight, NORM_EPS)
        workers, width = self.weight.shape
        normed = functional.rms_norm(x.float(), (width,), None, NORM_EPS)
        return (normed.view(workers, -1, width) * self.weight[:, None]).view(x.shape)


def rotary(start: int, length: int, head_width: int, device: torch.device) -> Tensor:
    """[2, length, head_width]: the cosines, and the sines with the sign that `rotate` needs."""
    exponents = torch.arange(0, head_width, 2, device=device) / head_width
    angles = torch.arange(start, start + length, device=device)[:, None] / ROPE_BASE**exponents
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def rotate(x: Tensor, turn: Tensor) -> Tensor:
    return (x * turn[0] + x.roll(x.shape[-1] // 2, -1) * turn[1]).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: PretrainModel) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        # The query heads that share each key and value head.
        self.group = shape.heads // (shape.kv_heads or shape.heads)
        self.q_proj = Linear(shape.width, shape.width)
        self.k_proj = Linear(shape.width, shape.width // self.group)
        self.v_proj = Linear(shape.width, shape.width // self.group)
        self.o_proj = Linear(shape.width, shape.width)
        self.q_norm = Norm(self.head_width) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(self.head_width) if shape.qk_norm else nn.Identity()
        self.scale = 1 / self.head_width if shape.parametrization == "mup" else None

    def forward(self, x: Tensor, turn: Tensor, cache: Tensor | None, start: int) -> Tensor:
        rows, length, width = x.shape
        q, k, v = (
            projection(x).view(rows, length, -1, self.head_width)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k, v = (part.transpose(1, 2) for part in (self.q_norm(q), self.k_norm(k), v))
        q, k = rotate(q, turn), rotate(k, turn)
        if cache is not None:
            end = start + length
            cache[0, :, :, start:end], cache[1, :, :, start:end] = k, v
            k, v = cache[:, :, :, :end]
        if self.group > 1:
            # Repeated, since not every kernel takes fewer keys than queries.
            k, v = k.repeat_interleave(self.group, 1), v.repeat_interleave(self.group, 1)
        # After the prompt there is one query, and it sees every key.
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=start == 0, scale=self.scale
        )
        return self.o_proj(mixed.transpose(1, 2).reshape(rows, length, width))


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.width, shape.ffn_width)
        self.up_proj = Linear(shape.width, shape.ffn_width)
        self.down_proj = Linear(shape.ffn_width, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape: PretrainModel) -> None:
        super().__init__()
        self.branch_scale = 1 / shape.depth_ratio
        self.input_layernorm, self.self_attn = Norm(shape.width), Attention(shape)
        self.post_attention_layernorm, self.mlp = Norm(shape.width), FeedForward(shape)

    def forward(self, x: Tensor, turn: Tensor, cache: Tensor | None, start: int) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), turn, cache, start)
        x = x.add(attended, alpha=self.branch_scale)
        return x.add(self.mlp(self.post_attention_layernorm(x)), alpha=self.branch_scale)


class Llama(nn.Module):
    """The decoder. Its weights are undefined until `initialize` or `load_state_dict`."""

    def __init__(self, shape: Shape, vocab_size: int) -> None:
        super().__init__()
        if not isinstance(shape, PretrainModel):
            shape = PretrainModel(**shape.values(Shape), context=1)
        self.shape, self.head_width = shape, shape.width // shape.heads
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

    def pack(self, workers: int) -> "Llama":
        """Give each worker a copy of the weights."""
        for module in self.modules():
            if isinstance(module, Linear | Norm):
                module.weight = nn.Parameter(torch.stack([module.weight.detach()] * workers))
        return self

    def forward(self, tokens: Tensor, cache: Tensor | None = None, start: int = 0) -> Tensor:
        """Hidden states, [rows, length, width], which `head` turns into logits.

        `cache` is [layers, 2, rows, heads, positions, head_width]. Give it a whole prompt at
        `start` 0, and after that one token at a time.
        """
        x = self.embed_tokens.embed(tokens)
        turn = rotary(start, tokens.shape[1], self.head_width, tokens.device)
        for number, layer in enumerate(self.layers):
            x = layer(x, turn, None if cache is None else cache[number], start)
        return self.norm(x) if self.width_ratio == 1 else self.norm(x) / self.width_ratio
