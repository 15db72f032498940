"""The Triton kernel against float64: on the GPU, or else in Triton's interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from tests.gpu.conftest import HAS_GPU, needs_a_gpu
from trunkline.train.objectives import log_probs, softmax
from trunkline.train.objectives.loss import chunked_nll
from trunkline.train.parallel.tensors import padded_width

triton = pytest.importorskip("triton")

VOCABULARIES = (257, 32_000, 50_257, 151_936)
# Triton reads this as it is imported, so the interpreter needs a process of its own.
INTERPRETED = bool(os.environ.get("TRITON_INTERPRET"))
DEVICE = "cuda" if HAS_GPU else "cpu"
ROWS = 300 if HAS_GPU else 7
# For the loss and for a gradient. A bf16 logit has eight bits.
TOLERANCES = {torch.float32: (1e-6, 1e-5), torch.bfloat16: (2e-3, 2e-2)}


def relative_gap(found, expected):
    return float(((found.double() - expected).norm() / expected.norm()).detach())


def drawn(vocab_size, *shapes):
    """Random tensors of these shapes, and targets that include both ends and an ignored one."""
    generator = torch.Generator().manual_seed(vocab_size)
    tensors = [torch.randn(shape, generator=generator).to(DEVICE) for shape in shapes]
    targets = torch.randint(vocab_size, (ROWS,), generator=generator)
    targets[:3] = torch.tensor([0, vocab_size - 1, -100])
    return *tensors, targets.to(DEVICE)


@pytest.mark.skipif(not (HAS_GPU or INTERPRETED), reason="runs in the interpreter's own process")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=["fp32", "bf16"])
@pytest.mark.parametrize("vocab_size", VOCABULARIES)
class TestValues:
    @pytest.fixture(autouse=True)
    def _by_the_kernel(self, monkeypatch):
        assert INTERPRETED or softmax.has_kernel(torch.device("cuda", 0))
        for module in (softmax, log_probs):
            monkeypatch.setattr(module, "has_kernel", lambda _: True)

    def test_the_head_gives_the_loss_and_both_gradients(self, vocab_size, dtype):
        *inputs, targets = drawn(vocab_size, (ROWS, 8), (vocab_size, 8))
        ours = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        exact = [tensor.detach().double().requires_grad_() for tensor in ours]
        loss = chunked_nll(*ours, targets, chunk=ROWS // 2)
        expected = functional.cross_entropy(exact[0] @ exact[1].T, targets, reduction="sum")
        loss.backward()
        expected.backward()
        loss_limit, gradient_limit = TOLERANCES[dtype]
        # The product after the kernel adds up the whole vocabulary, and rounds at every term.
        gradient_limit += vocab_size * 2**-31
        assert relative_gap(loss, expected) < loss_limit
        for found, wanted in zip(ours, exact, strict=True):
            assert relative_gap(found.grad, wanted.grad) < gradient_limit

    def test_log_probs_ignore_targets_and_take_each_ones_gradient(self, vocab_size, dtype):
        logits, scales, targets = drawn(vocab_size, (1, ROWS, vocab_size), (1, ROWS))
        ours = (4 * logits).to(dtype).requires_grad_()
        exact = ours.detach().double().requires_grad_()
        found = log_probs.picked_log_probs(ours.clone(), targets[None])
        expected = -functional.cross_entropy(exact[0], targets, reduction="none")[None]
        found.backward(scales)
        expected.backward(scales.double())
        assert relative_gap(found, expected) < 1e-6
        assert relative_gap(ours.grad, exact.grad) < TOLERANCES[dtype][1]
        assert found[0, 2] == 0
        assert not ours.grad[0, 2].any()

    def test_hits_are_counted_and_a_nan_is_not_hidden(self, vocab_size, dtype):
        logits, targets = drawn(vocab_size, (ROWS, vocab_size))
        logits[1, -1], logits[3, -1] = 50, torch.nan
        logits = logits.to(dtype)
        expected = logits.argmax(1) == targets
        losses, hits = softmax.cross_entropy_(logits, targets, with_gradient=False)
        assert hits[:3].tolist() == expected[:3].tolist() == [False, True, False]
        assert losses.isnan().nonzero().tolist() == [[3]]


@pytest.mark.skipif(HAS_GPU or INTERPRETED, reason="the kernel itself runs")
def test_the_values_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestValues"]
    command += ["-p", "no:cacheprovider", "--confcutdir", Path(__file__).parent]
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert re.search(r"^24 passed(, \d+ warnings?)? in", done.stdout, re.MULTILINE), done.stdout


@needs_a_gpu
def test_a_chunk_can_hold_more_than_two_billion_logits():
    logits = torch.zeros(15_000, 151_936, dtype=torch.bfloat16, device="cuda")
    logits[-1, 7] = 30
    targets = torch.full((len(logits),), 7, device="cuda")
    losses, _ = softmax.cross_entropy_(logits, targets, with_gradient=True)
    assert losses[-2:].tolist() == pytest.approx([11.9312, 0], abs=1e-4)


def compiled_for(architecture, vocab_size, kind="bf16"):
    """The kernel as a launch on 16-byte aligned rows would compile it."""
    from triton.backends.compiler import GPUTarget

    from trunkline.train.objectives.softmax_kernel import cross_entropy_kernel, launch_shape

    (block, warps), width = launch_shape(vocab_size), padded_width(vocab_size)
    types = [f"*{kind}", "*i64", "*fp32", "*fp32", "*i1", "i32", *["constexpr"] * 4]
    source = triton.compiler.ASTSource(
        cross_entropy_kernel,
        dict(zip(cross_entropy_kernel.arg_names, types, strict=True)),
        {"vocab_size": vocab_size, "width": width, "block": block, "with_gradient": True},
        {(number,): [["tt.divisibility", 16]] for number in range(6)},
    )
    return triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": warps})


@pytest.mark.parametrize("vocab_size", VOCABULARIES)
@pytest.mark.parametrize("architecture", [80, 90])
def test_it_compiles_without_spills(architecture, vocab_size):
    Path("kernel.cubin").write_bytes(compiled_for(architecture, vocab_size).asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"REG:\d+ STACK:0 SHARED:\d+ LOCAL:0", usage), usage


@pytest.mark.parametrize("vocab_size", VOCABULARIES)
def test_rows_of_any_vocabulary_are_moved_sixteen_bytes_at_a_time(vocab_size):
    code = compiled_for(90, vocab_size).asm["ptx"]
    assert "ld.global.v4" in code
    assert "st.global.v4" in code
    # The one is the target's logit.
    assert code.count("ld.global.b16") <= 1


def test_only_padding_that_every_row_has_is_touched():
    from trunkline.train.objectives.softmax_kernel import _usable_width

    assert _usable_width(torch.zeros(3, 272)[:, :257]) == 272
    assert _usable_width(torch.zeros(3, 257)) == 257
    assert _usable_width(torch.zeros(3, 300)[:, :257]) == 257
    assert _usable_width(torch.zeros(3, 272)[:, 15:]) == 257


def test_a_row_of_the_published_vocabulary_is_read_once_and_written_once():
    code = compiled_for(90, 32_000).asm["ttir"]
    of_rows = [line for line in code.splitlines() if "x!tt.ptr<bf16>>" in line]
    assert sum("tt.load" in line for line in of_rows) == 1
    assert sum("tt.store" in line for line in of_rows) == 1
    assert "scf.for" not in code


def test_without_triton_the_plain_path_runs_and_is_named(card, monkeypatch, capsys):
    monkeypatch.undo()
    monkeypatch.delattr("trunkline.train.objectives.softmax_kernel", raising=False)
    monkeypatch.setitem(sys.modules, "trunkline.train.objectives.softmax_kernel", None)
    logits, targets = torch.zeros(1, 4, device="cuda"), torch.tensor([2], device="cuda")
    softmax.has_kernel.cache_clear()
    try:
        softmax.cross_entropy_(logits, targets, with_gradient=True)
        assert softmax.kernel_name(logits.device) == "plain"
    finally:
        softmax.has_kernel.cache_clear()
    assert logits.tolist() == [[0.25, 0.25, -0.75, 0.25]]
    assert capsys.readouterr().err.count("Triton does not run here") == 1
