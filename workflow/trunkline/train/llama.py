"""A compact Llama with a tied head. Its weights have the names that Transformers gives them.

It can hold several workers' models at once. Every weight then has a leading worker axis, the rows
of a batch are sorted by worker, and each layer is one batched product.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from trunkline.spec.parts import Shape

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
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(shape.width, shape.width) for _ in range(4)
        )

    def forward(self, x: Tensor, turn: Tensor, cache: Tensor | None, start: int) -> Tensor:
        rows, length, width = x.shape
        q, k, v = (
            projection(x).view(rows, length, self.heads, -1).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(q, turn), rotate(k, turn)
        if cache is not None:
            end = start + length
            cache[0, :, :, start:end], cache[1, :, :, start:end] = k, v
            k, v = cache[:, :, :, :end]
        # After the prompt there is one query, and it sees every key.
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=start == 0)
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
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(shape.width), Attention(shape)
        self.post_attention_layernorm, self.mlp = Norm(shape.width), FeedForward(shape)

    def forward(self, x: Tensor, turn: Tensor, cache: Tensor | None, start: int) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), turn, cache, start)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """The decoder. Its weights are undefined until `initialize` or `load_state_dict`."""

    def __init__(self, shape: Shape, vocab_size: int) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.embed_tokens = Linear(shape.width, vocab_size)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = Norm(shape.width)

    @torch.no_grad()
    def initialize(self, seed: int) -> "Llama":
        """Draw the weights, on the CPU, so that a seed gives the same ones on every device."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if weight.dim() == 1:
                weight.fill_(1.0)
                continue
            # These two add to the residual stream, once each in every layer.
            residual = name.endswith(("o_proj.weight", "down_proj.weight"))
            sd = INIT_SD / math.sqrt(2 * len(self.layers)) if residual else INIT_SD
            weight.copy_(torch.normal(0.0, sd, weight.shape, generator=generator))
        return self

    def pack(self, workers: int) -> "Llama":
        """Give each worker a copy of the weights."""
        for module in self.modules():
            if isinstance(module, Linear | Norm):
                module.weight = nn.Parameter(torch.stack([module.weight.detach()] * workers))
        return self

    def forward(self, tokens: Tensor, cache: Tensor | None = None, start: int = 0) -> Tensor:
        """Hidden states, [rows, length, width], which `embed_tokens` turns into logits.

        `cache` is [layers, 2, rows, heads, positions, head_width]. Give it a whole prompt at
        `start` 0, and after that one token at a time.
        """
        x = self.embed_tokens.embed(tokens)
        turn = rotary(start, tokens.shape[1], self.head_width, tokens.device)
        for number, layer in enumerate(self.layers):
            x = layer(x, turn, None if cache is None else cache[number], start)
        return self.norm(x)
