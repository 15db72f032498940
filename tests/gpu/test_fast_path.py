"""The fast path is checked against the plain one before a run relies on it."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.studies import finetune, horizon, job_file, prepared, train
from trunkline import train as package
from trunkline.base.errors import InputError
from trunkline.store.rates import known_rate
from trunkline.train import pretrain
from trunkline.train.objectives import loss, softmax
from trunkline.worker import probe
from trunkline.worker.runner import run_job

SHORT = {"horizons": [0.15], "evaluation_tokens": 100}
FAULTS = {
    "none": lambda losses, gradient: None,
    "the loss": lambda losses, gradient: losses.mul_(1.01),
    "the gradient's scale": lambda losses, gradient: gradient.mul_(1.1),
    "the last column": lambda losses, gradient: gradient[..., -1].zero_(),
    "a NaN": lambda losses, gradient: gradient[0, 0].fill_(torch.nan),
    # The kernel's own trial has fewer rows, so only a whole step shows this.
    "late rows": lambda losses, gradient: gradient[32:].zero_(),
}


@pytest.fixture
def plant(card, monkeypatch):
    """Puts a kernel of torch's operators in the place of Triton's, with one of the faults."""

    def planted(fault):
        def cross_entropy_(logits, targets, with_gradient):
            losses = -logits.float().log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1)
            hits, gradient = logits.argmax(-1) == targets, logits.float().softmax(-1)
            gradient.scatter_add_(-1, targets[..., None], -torch.ones_like(losses)[..., None])
            FAULTS[fault](losses, gradient)
            if with_gradient:
                logits.copy_(gradient)
            return losses, hits

        kernel = SimpleNamespace(cross_entropy_=cross_entropy_)
        monkeypatch.setitem(sys.modules, "trunkline.train.objectives.softmax_kernel", kernel)
        monkeypatch.setattr(package, "softmax_kernel", kernel, raising=False)
        monkeypatch.setattr(softmax, "has_kernel", lambda device: device.type == "cuda")

    softmax.kernel_is_right.cache_clear()
    monkeypatch.setattr(softmax, "distrusted", set())
    monkeypatch.setattr("trunkline.train.pilot.TIMED_STEPS", 1)
    yield planted
    softmax.kernel_is_right.cache_clear()


def piloted(**changes):
    planned = prepared(horizon(**SHORT, **changes), device="cuda")
    job = planned.runs[0].job.as_pilot()
    run_job(job_file(job))
    return known_rate(planned.store, job.rate_key)["source"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_pilot_catches_a_kernel_with_a_planted_error(plant, capsys, fault, precision):
    plant(fault)
    source, output = piloted(precision=precision), capsys.readouterr()
    is_caught = "off the fast path since the Triton kernel" in source
    assert is_caught == ("slower path" in output.err) == (fault != "none")
    assert ("the Triton kernel agrees with the plain path" in output.out) == (fault == "none")


def test_a_run_without_a_pilot_leaves_a_wrong_kernel_too(plant):
    plant("late rows")
    (on_card,), (on_cpu,) = train(horizon(**SHORT), device="cuda"), train(horizon(**SHORT))
    assert on_card.result["loss_kernel"] == "plain"
    assert on_card.result["loss"] == pytest.approx(on_cpu.result["loss"], abs=1e-4)


def test_a_fine_tune_leaves_a_wrong_kernel(plant):
    plant("the gradient's scale")
    study = finetune(loss="chunked_nll", steps=2)
    (on_card,), (on_cpu,) = train(study, device="cuda"), train(study)
    assert on_card.result["loss_kernel"] == "plain"
    assert on_card.result["grad_norms"] == pytest.approx(on_cpu.result["grad_norms"], rel=1e-3)


def test_a_chunked_loss_that_is_wrong_without_the_kernel_stops_the_pilot(card, monkeypatch):
    monkeypatch.setattr(loss, "_add_product", lambda *_: None)
    with pytest.raises(InputError, match=r"chunked loss gives another gradient .*loss: nll"):
        piloted()


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_a_compiler_that_is_wrong_or_missing_is_left_with_a_warning(monkeypatch, capsys, fault):
    def compiled(function, _):
        def call(*arguments):
            if fault == "missing":
                raise RuntimeError("No working C++ compiler found")
            states, *rest = function(*arguments)
            return states.flip(1), *rest

        return call

    monkeypatch.setattr(pretrain, "compiled", compiled)
    (left,), (eager,) = (train(horizon(**SHORT, compile=choice)) for choice in (True, False))
    assert (left.result["used"]["compile"], left.recipe["compile"]) == (False, True)
    assert left.result["loss"] == eager.result["loss"]
    words = "does not run (No working C++" if fault == "missing" else "gives a"
    assert f"the compiled model {words}" in capsys.readouterr().err


@pytest.mark.parametrize(("fault", "verdict"), [("none", "ok"), ("the last column", "warning")])
def test_the_doctor_tries_the_kernel(plant, fault, verdict):
    plant(fault)
    assert probe._triton(None)[:2] == ("triton", verdict)


def test_the_doctor_says_what_triton_lacks(card, monkeypatch):
    monkeypatch.delattr("trunkline.train.objectives.softmax_kernel", raising=False)
    monkeypatch.setitem(sys.modules, "trunkline.train.objectives.softmax_kernel", None)
    _, verdict, message = probe._triton(None)
    assert (verdict, "needs a C compiler" in message) == ("warning", True)
