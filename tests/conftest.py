import gc
import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.support.starts", "tests.support.slurm"]

# No test may reach a real cluster. Those that need one start their own.
os.environ["SLURM_CONF"] = str(Path(__file__).with_name("no-cluster.conf"))
for name in ("SLURM_JOB_ID", "SNAKEMAKE_PROFILE"):
    os.environ.pop(name, None)
# Tests start Python hundreds of times, and each start would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
# Each process of pytest holds torch and Transformers, which are slow to search for cycles.
gc.set_threshold(50_000)

SLOWEST = ("tiny_study", "workflow_cache", "slurm", "faults", "own_code", "parallel")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that none runs alone at the end."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOWEST)


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
