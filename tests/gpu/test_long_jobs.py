"""A job that trains many runs in one process."""

import gc
import os
import subprocess
import sys
import weakref

import torch

from tests.support.studies import horizon, job_file, prepared
from trunkline.train import pretrain
from trunkline.train.models import compiling
from trunkline.worker.runner import run_job

UNTIL_IT_COMPILES = """
import os, pathlib, sys, torch
from trunkline.worker import rank
from trunkline.worker.runner import run_job

def opened(*_):
    # As for a deterministic run on a GPU.
    torch.use_deterministic_algorithms(True)
    return torch.device("cpu")

rank.open_device = opened
torch.compile = lambda *_, **__: sys.exit(os.environ["TORCHINDUCTOR_CACHE_DIR"])
run_job(pathlib.Path(sys.argv[1]))
"""


def test_a_finished_run_is_freed_before_the_next_begins(card, monkeypatch):
    runs, alive, start = [], [], pretrain.Pretraining.__init__

    def noted(run, *arguments):
        alive.append(sum(earlier() is not None for earlier in runs))
        runs.append(weakref.ref(run))
        start(run, *arguments)

    monkeypatch.setattr(pretrain.Pretraining, "__init__", noted)
    study = horizon(horizons=[0.2], seeds=[1, 2, 3], evaluation_tokens=50)
    jobs = [job_file(run.job) for run in prepared(study, device="cuda").runs]
    gc.disable()
    try:
        for job in jobs:
            run_job(job)
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


def test_a_process_compiles_any_number_of_models_and_each_only_once(monkeypatch):
    graphs, real_compile = [], torch.compile

    def noting(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda f, **k: real_compile(f, backend=noting, **k))

    def forward(x):
        return x + 1

    for width in range(2, 12):
        for _ in range(2):
            assert (
                compiling.compiled(forward, f"width {width}")(torch.ones(width)).sum() == 2 * width
            )
    assert len(graphs) == 10


def test_a_deterministic_run_compiles_into_the_shared_cache():
    job = job_file(prepared(horizon(compile=True)).runs[0].job)
    variables = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"}
    command = [sys.executable, "-c", UNTIL_IT_COMPILES, job]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1] == str(compiling.COMPILED.absolute())
