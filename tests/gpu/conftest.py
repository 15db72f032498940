"""The `card` that these tests run on: the machine's GPU, or a pretended one where it has none."""

import contextlib
import gc
import importlib
import os
import sys
import warnings

import pytest
import torch

from tests.gpu.pretend import pretended_card

HAS_GPU = torch.cuda.is_available()
needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="no GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
LIBRARIES = (
    "peft",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "trunkline.train.rl.pretrained_policy",
    "trunkline.trial.finetune_arm",
    "trunkline.trial.grpo_arm",
    "trunkline.worker.rank",
)


class RealCard:
    @contextlib.contextmanager
    def watching(self):
        """Gives a list, which then holds each place where the host waited for the card."""
        waits = []
        with warnings.catch_warnings(record=True) as caught:
            torch.cuda.set_sync_debug_mode("warn")
            warnings.simplefilter("always")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                waits.append(f"{warning.filename}:{warning.lineno}")


class PretendedCard:
    def __init__(self, card):
        self.card = card

    @contextlib.contextmanager
    def watching(self):
        waits, before = [], len(self.card.waits)
        yield waits
        waits += self.card.waits[before:]


def run_in_this_process(launcher, spawn, folder):
    from trunkline.trial import arm
    from trunkline.trial.folder import read_trial

    arm.run_rank(read_trial(folder), folder, 0, 0)


def train_in_this_process(job, job_file, folder):
    from trunkline.worker.rank import train_here

    train_here(job, folder)
    sys.modules.pop("lab", None)


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    """`make gpu-check` loads no conftest above this one, since a node lacks what that needs."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pretended(monkeypatch):
    """Arms run in the test's process, and the softmax is that of a node without Triton."""
    from trunkline.train import device
    from trunkline.train.objectives import log_probs, softmax
    from trunkline.trial.launcher import Launcher

    for name in LIBRARIES:
        importlib.import_module(name)
    monkeypatch.setattr(Launcher, "_start", run_in_this_process)
    monkeypatch.setattr("trunkline.worker.watched_rank.train_watched", train_in_this_process)
    for module in (softmax, log_probs):
        monkeypatch.setattr(module, "has_kernel", lambda _: False)
    with pretended_card() as card:
        yield PretendedCard(card)
    device._has_nvml.cache_clear()


@pytest.fixture
def card(request):
    yield RealCard() if HAS_GPU else request.getfixturevalue("pretended")
    # What a run sets for its process must not reach the next test.
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    torch.use_deterministic_algorithms(False)
    torch.backends.cuda.enable_cudnn_sdp(True)
    if HAS_GPU:
        gc.collect()
        torch.cuda.empty_cache()
