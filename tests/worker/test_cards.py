"""A workstation's GPUs, shared among real processes."""

import os
import subprocess
import sys

import pytest
from filelock import FileLock

from tests.support.studies import finetune, horizon, job_file, plan, prepared, trunkline, variants
from trunkline.base.cards import peak_flops, visible_cards
from trunkline.launch.head import HeadLaunch

HOLDER = """
import os, pathlib, sys
from trunkline.worker.local import free_cards
with free_cards(int(sys.argv[1]), pathlib.Path()):
    print(os.environ["CUDA_VISIBLE_DEVICES"], file=sys.stderr, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start():
    """Starts a process that takes this many of three cards, and holds them until it is killed."""
    started = []

    def start_one(count):
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": "4, 6,GPU-7a"}
        command = [sys.executable, "-c", HOLDER, str(count)]
        started.append(subprocess.Popen(command, env=variables, **pipes))
        return started[-1]

    yield start_one
    for process in started:
        process.kill()
        process.communicate()


def cards_of(process):
    return process.stderr.readline().strip()


def test_jobs_get_different_cards_and_a_killed_one_gives_its_own_back(start):
    holders = {cards_of(process): process for process in [start(1), start(1), start(1)]}
    assert set(holders) == {"4", "6", "GPU-7a"}
    waiting = start(2)
    holders["4"].kill()
    holders["GPU-7a"].kill()
    assert cards_of(waiting) == "4,GPU-7a"


@pytest.mark.parametrize(
    ("study", "at_once"),
    [(horizon(), 4), (horizon(ranks=2), 2), (finetune(), 4), (variants(), 1)],
    ids=["sweep", "two ranks", "fine-tune", "pair"],
)
def test_snakemake_is_told_to_start_a_job_for_every_card(monkeypatch, study, at_once):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    planned = plan(study, device="cuda", hardware="h100")
    assert 16 // HeadLaunch(planned).threads(planned.runs[0].identity, 16) == at_once


def test_a_job_takes_a_card_that_is_free(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    path = job_file(prepared(horizon(), device="cuda").runs[0].job)
    with FileLock(path.with_name("card-0.lock")):
        assert "on GPU 7\n" in trunkline("run", path).stdout


def test_a_job_that_wants_too_many_does_not_wait_for_ever(start):
    assert cards_of(start(4)) == "4, 6,GPU-7a"


@pytest.mark.parametrize(("names", "count"), [("", 0), ("-1", 0), ("0", 1), ("1,3", 2)])
def test_only_the_visible_cards_count(monkeypatch, names, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", names)
    assert len(visible_cards()) == count


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 120GB", 989),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA RTX A1000", None),
        ("AMD EPYC", None),
    ],
)
def test_a_cards_peak_is_known_by_its_name(name, teraflops):
    assert peak_flops(name, "bf16") == (teraflops and teraflops * 1e12)
