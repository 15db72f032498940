"""The loss and both its gradients, from hidden states: `loss_head.py CONTENDER SHAPE DEVICE`."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from measuring import Turns
from torch import Tensor
from torch.nn import functional

from trunkline.spec.parts import FinetuneSettings
from trunkline.train.objectives.loss import chunked_nll

Head = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    rows: int
    vocab_size: int
    width: int
    chunk: int


SHAPES = {
    "small": Shape(2048, 32_000, 256, FinetuneSettings().loss_chunk),
    # A micro-batch of the published sweep, and one of the published variants.
    "published": Shape(65_536, 32_000, 320, 8192),
    "qwen3": Shape(8192, 151_936, 2048, 2048),
}


def contender(name: str, chunk: int) -> Head:
    """The mean loss by our head, or by a peer's with its own defaults."""
    if name in ("ours", "halved"):
        rows = chunk // 2 if name == "halved" else chunk
        return lambda x, w, y: chunked_nll(x, w, y, rows, count=len(y)) / len(y)
    if name == "trl":
        from trl.trainer import sft_trainer

        size = sft_trainer._CHUNKED_LM_HEAD_CHUNK_SIZE
        loss = sft_trainer._chunked_cross_entropy_loss
        return lambda x, w, y: loss(x[None], w, size, shift_labels=y[None])[0]
    if name == "torch":
        options = torch.nn.LinearCrossEntropyOptions()
        return lambda x, w, y: functional.linear_cross_entropy(x, w, y, options=options)
    if name == "liger_kernel":
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        return lambda x, w, y: LigerFusedLinearCrossEntropyLoss()(w, x, y)
    if name == "cut_cross_entropy":
        from cut_cross_entropy import linear_cross_entropy

        return linear_cross_entropy
    return lambda x, w, y: functional.cross_entropy((x @ w.T).float(), y)


def main(name: str, shape_name: str, device: str) -> None:
    shape, on_gpu = SHAPES[shape_name], device == "cuda"
    head = contender(name, shape.chunk)
    torch.manual_seed(0)
    with torch.device(device):
        dtype = torch.bfloat16 if on_gpu else torch.float32
        hidden = torch.randn(shape.rows, shape.width, dtype=dtype, requires_grad=True)
        weight = (0.02 * torch.randn(shape.vocab_size, shape.width, dtype=dtype)).requires_grad_()
        targets = torch.randint(shape.vocab_size, (shape.rows,))
    with torch.no_grad():
        expected = contender("plain", shape.chunk)(hidden[:64], weight, targets[:64])
    few = head(hidden[:64], weight, targets[:64])
    few.backward()
    torch.testing.assert_close(few.float(), expected, rtol=1e-2 if on_gpu else 1e-5, atol=0)
    hidden.grad = weight.grad = None
    turns = Turns()
    while True:
        turns.wait()
        # A GPU needs a few to come up to speed.
        for _ in range(5 if on_gpu else 1):
            head(hidden, weight, targets).backward()
            hidden.grad = weight.grad = None


if __name__ == "__main__":
    main(*sys.argv[1:])
