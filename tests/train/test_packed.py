"""Decentralized training, and what a step asks of its device."""

import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.peers import sharpened
from tests.support.studies import horizon, job_file, prepared, train, trunkline
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks

CPU = torch.device("cpu")
SETTINGS = {"beta1": 0.8, "beta2": 0.95, "weight_decay": 0.3, "clip": 1.2, "eps": 1e-5}
# Whom worker i of n averages with at step t, counted from 0.
PEERS = {
    "exponential": lambda i, n, t: [i, (i - 2 ** (t % {4: 2, 6: 3, 8: 3}[n])) % n],
    "ring": lambda i, n, t: [i, (i + (1 if t % 2 == 0 else -1)) % n],
    "complete": lambda i, n, t: range(n),
}


def pretraining(**changes):
    return Pretraining(prepared(horizon(**changes)).runs[0].job, CPU, Ranks())


def torch_adamw(model):
    groups = [
        {"params": [w for w in model.parameters() if w.dim() == dims], "weight_decay": decay}
        for dims, decay in ((2, 0.3), (1, 0.0))
    ]
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.95), eps=1e-5)


@pytest.mark.parametrize(
    ("kind", "count", "topology", "changes"),
    [
        ("awc", 8, "exponential", {}),
        ("awc", 6, "exponential", {"loss": "nll"}),
        ("atc", 4, "exponential", {"micro_batch": 4, "loss_chunk": 20}),
        ("awc", 3, "ring", {}),
        ("atc", 4, "complete", {}),
    ],
)
def test_packed_workers_match_a_loop_over_separate_models(kind, count, topology, changes):
    batch, name = 2 * count, f"{kind}{count}-{topology}"
    run = pretraining(methods=name, batch_size=batch, optimizer=SETTINGS, **changes)
    start = sharpened(copy.deepcopy(run.model))
    run.workers.load_state_dict(copy.deepcopy(start).pack(count).state_dict())
    models = [copy.deepcopy(start) for _ in range(count)]
    optimizers, clipped = list(map(torch_adamw, models)), set()

    def mix(step):
        old = [copy.deepcopy(model.state_dict()) for model in models]
        for i, model in enumerate(models):
            peers = [old[j] for j in PEERS[topology](i, count, step)]
            model.load_state_dict({key: sum(p[key] for p in peers) / len(peers) for key in old[0]})

    for step in range(7):
        run.trainer.update(run.batches(step + 1))
        rows = torch.from_numpy(run.data.samples.take(step * batch, batch))
        for i, model in enumerate(models):
            model.zero_grad()
            logits = model.embed_tokens(model(rows[i::count, :-1]))
            torch.nn.functional.cross_entropy(logits.mT, rows[i::count, 1:]).backward()
            clipped.add(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.2)) > 1.2)
        if kind == "awc":
            mix(step)
        for optimizer in optimizers:
            optimizer.step()
        if kind == "atc":
            mix(step)
    assert clipped == {True, False}
    separate = {k: torch.stack([m.state_dict()[k] for m in models]) for k in start.state_dict()}
    torch.testing.assert_close(run.workers.state_dict(), separate, atol=2e-5, rtol=0)
    run.evaluate()
    mean = {key: weights.mean(0) for key, weights in separate.items()}
    torch.testing.assert_close(run.model.state_dict(), mean, atol=2e-5, rtol=0)


def test_one_worker_matches_sync():
    sync, *others = train(horizon(methods=["sync", "awc1", "atc1"], horizons=[1]))
    weights = [
        load_file(f"results/store/weights/{record.identity}/weights.safetensors")
        for record in (sync, *others)
    ]
    for record, own in zip(others, weights[1:], strict=True):
        assert record.result["loss"] == pytest.approx(sync.result["loss"], abs=1e-5)
        torch.testing.assert_close(own, weights[0], atol=1e-4, rtol=0)


def test_workers_that_are_spread_over_ranks_match_those_of_one():
    one, two = (train(horizon(methods="awc2", horizons=[0.5], ranks=n))[0] for n in (1, 2))
    assert two.result["loss"] == pytest.approx(one.result["loss"], abs=1e-4)


@pytest.mark.parametrize("method", ["sync", "awc2"])
def test_a_step_has_no_operation_that_would_make_a_gpus_host_wait(method):
    run, seen = pretraining(methods=method, precision="bf16", micro_batch=2), set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.update(operation.tags)
            return operation(*args, **kwargs or {})

    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    with Noting():
        run.trainer.update(run.batches(1))
        assert not seen & waits
        run.trainer.diverged_at()
    assert seen & waits


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="no C++ compiler")
@pytest.mark.parametrize(
    "own", [{"methods": "awc2"}, {"optimizer": {"function": "lab:sgd"}}], ids=str
)
def test_compiled_jobs_share_their_kernels_and_match_the_eager_ones(cold, monkeypatch, own):
    Path("lab.py").write_text(
        "import torch\ndef sgd(m, lr): return torch.optim.SGD(m.parameters(), lr)"
    )
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    # Otherwise each job first compiles and loads a probe for every set of vector instructions.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    changes, kernels = own | {"horizons": [0.3, 0.5]}, []
    planned = prepared(horizon(compile=True, **changes))
    for run in planned.runs:
        done = trunkline("run", job_file(run.job))
        assert done.returncode == 0, done.stderr
        assert "the compiled model agrees with the plain path" in done.stdout
        kernels.append({p: p.stat().st_mtime_ns for p in Path("results/.work").rglob("*.so")})
    assert kernels[0] and kernels[0] == kernels[1]
    compiled = planned.store.read(planned.runs[1].identity).result["loss"]
    assert compiled == pytest.approx(train(horizon(**changes))[1].result["loss"], abs=1e-4)
