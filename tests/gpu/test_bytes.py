"""The bytes that the loss head moves through a card's memory, counted operator by operator."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trunkline.train.objectives import loss, softmax

# A micro-batch of the published recipe.
ROWS, WIDTH, VOCABULARY, CHUNK = 65_536, 320, 32_000, 8192


class Counting(TorchDispatchMode):
    """Each operator reads its inputs once and writes its outputs once. A view moves nothing."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if operator.overloadpacket is torch.ops.aten.addmm and len(args) == 4:
            # Only CUDA has the product with a wider result.
            result = kwargs["out"]
        else:
            result = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or name == "_unsafe_view"):
            # Of these, the first argument is not read.
            read = args[1:] if name in ("copy_", "zeros_like", "gather") else args
            moved = [x for x in tree_leaves([read, result]) if isinstance(x, torch.Tensor)]
            self.bytes += sum(tensor.numel() * tensor.itemsize for tensor in moved)
        return result


def as_the_kernel(logits, targets, with_gradient):
    """One read and one write of each logit, which `test_kernel` finds in the compiled kernel."""
    logits.neg_()
    return targets.float(), targets.bool()


def bytes_for_a_logit(workers):
    leading = (workers,) if workers else ()
    with torch.device("meta"):
        hidden = torch.empty(ROWS, WIDTH, requires_grad=True)
        weight = torch.empty(*leading, VOCABULARY, WIDTH, requires_grad=True)
        targets = torch.empty(ROWS, dtype=torch.int64)
    if workers:
        hidden, targets = hidden.view(workers, -1, WIDTH), targets.view(workers, -1)
    with Counting() as counting:
        arguments = (hidden, weight, None, targets, CHUNK, torch.bfloat16, True, None, 0.0)
        loss._Chunked.apply(*arguments).backward()
    return counting.bytes / (ROWS * VOCABULARY)


@pytest.mark.parametrize("workers", [0, 8], ids=["sync", "awc8"])
def test_the_published_head_moves_at_most_twelve_bytes_a_logit(monkeypatch, workers):
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)
    monkeypatch.setattr(loss, "cross_entropy_", as_the_kernel)
    # Three products and the kernel cannot do with less than ten.
    assert 10 < bytes_for_a_logit(workers) <= 12


def test_without_the_kernel_it_moves_four_times_as_many():
    assert not softmax.has_kernel(torch.device("meta"))
    assert bytes_for_a_logit(0) > 48
