import pytest
import torch
from torch.nn import functional

from trunkline.train.objectives.loss import chunked_nll

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def case(masked, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 41, 24), (517, 24), (517,)]
    tensors = [torch.randn(s, generator=generator).to(device).requires_grad_() for s in shapes]
    targets = torch.randint(517, (3, 41), generator=generator)
    targets[torch.rand(3, 41, generator=generator) < masked] = -100
    return *tensors, targets.to(device)


def plain(hidden, weight, bias, targets):
    logits = functional.linear(hidden, weight, bias).float().flatten(0, 1)
    return functional.cross_entropy(logits, targets.flatten(), reduction="sum")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk", [1, 16, 123, 1000])
@pytest.mark.parametrize("masked", [0.0, 0.6])
@pytest.mark.parametrize("with_bias", [False, True])
def test_chunked_loss_and_gradients_match_plain(device, chunk, masked, with_bias):
    hidden, weight, bias, targets = case(masked, device)
    inputs, bias = ([hidden, weight, bias], bias) if with_bias else ([hidden, weight], None)
    count = (targets >= 0).sum()
    ours = chunked_nll(hidden, weight, targets, chunk, bias, int(count)) / count
    theirs = plain(hidden, weight, bias, targets) / count
    assert abs(ours - theirs) < 1e-5
    for a, b in zip(*(torch.autograd.grad(loss, inputs) for loss in (ours, theirs)), strict=True):
        assert (a - b).abs().max() < 1e-5 * b.abs().max()


@pytest.mark.parametrize("device", DEVICES)
def test_under_autocast_the_loss_is_fp32_and_close(device):
    hidden, weight, _, targets = case(0.3, device)
    with torch.autocast(device, torch.bfloat16):
        losses = chunked_nll(hidden, weight, targets, 16), plain(hidden, weight, None, targets)
    assert losses[0].dtype == torch.float32
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    for a, b in zip(*(torch.autograd.grad(loss, [hidden, weight]) for loss in losses), strict=True):
        assert (a - b).norm() < 0.01 * b.norm()


def test_a_batch_with_no_targets_gives_a_zero_that_is_joined_to_the_graph():
    hidden, weight, _, targets = case(1.1)
    loss = chunked_nll(hidden, weight, targets, 16)
    loss.backward()
    assert loss == 0
    assert not hidden.grad.any()
    assert not weight.grad.any()


def test_a_frozen_head_and_evaluation_need_no_weight_gradient():
    hidden, weight, _, targets = case(0.3)
    expected = plain(hidden, weight, None, targets)
    with torch.no_grad():
        torch.testing.assert_close(chunked_nll(hidden, weight, targets, 16), expected)
    loss = chunked_nll(hidden, weight.detach(), targets, 16)
    assert loss.grad_fn.gradients[1] is None
    torch.testing.assert_close(*(torch.autograd.grad(x, hidden) for x in (loss, expected)))
