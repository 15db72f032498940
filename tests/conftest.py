import gc
import os
from pathlib import Path
from unittest import mock

import pytest

pytest_plugins = ["tests.support.starts", "tests.support.slurm"]

# No test may reach a real cluster. Those that need one start their own.
os.environ["SLURM_CONF"] = str(Path(__file__).with_name("no-cluster.conf"))
for name in ("SLURM_JOB_ID", "SNAKEMAKE_PROFILE"):
    os.environ.pop(name, None)
# Tests start Python hundreds of times, and each start would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# TRL reports to the Hub, and reads this as it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Each process of pytest holds torch and Transformers, which are slow to search for cycles.
gc.set_threshold(50_000)

# Those that wait for Slurm come first, so that the others can use the cores meanwhile.
SLOWEST = (
    "slurm_sites",
    "slurm_faults",
    "slurm",
    "packed",
    "histories",
    "workflow_cache",
    "parallel",
    "examples",
    "commands",
)
SLOWEST += ("install", "tiny_study", "faults", "oom_searches", "grpo", "budget", "arms", "pairs")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that none runs alone at the end."""
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A variable that a library sets could make the processes of all later tests start cold.
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each run begins with a collection, which would else go through every imported library."""
    gc.collect()
    gc.freeze()
