"""Studies that share a folder and a store, each with results of its own."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import trunkline
from tests.support.project import Project
from tests.support.studies import horizon, plan, write
from trunkline.base.errors import InputError
from trunkline.store.attempts import all_attempts
from trunkline.store.store import Store

FOLDERS = {"low": "results/low (v1.0)", "high": "papers/it's $high"}
RATES = {"low": [0.003, 0.01], "high": [0.01, 0.03]}


def test_two_studies_run_at_once_and_train_their_common_runs_once(tmp_path):
    project = Project.create(tmp_path / "project")
    for name, folder in FOLDERS.items():
        write(
            horizon(grid={"lr": RATES[name]}) | {"results": folder}, project.root / f"{name}.yaml"
        )

    def start(name, *flags):
        return project.call("snakemake", "--cores", "1", "--configfile", f"{name}.yaml", *flags)

    with ThreadPoolExecutor() as pool:
        for done in pool.map(start, FOLDERS):
            assert done.returncode == 0, done.stdout
    trainings = [a for a in all_attempts(Store(project.root / "results/store")) if a.devices]
    assert (len(project.entries()), len(trainings)) == (6, 6)
    assert not (project.root / "results/tables").exists()
    for name, folder in FOLDERS.items():
        assert (
            sorted(set(trunkline.load(project.root / folder)["horizon_runs"]["lr"])) == RATES[name]
        )
        assert (project.root / folder / "summary.html").exists()
    assert "Nothing to be done" in start("low").stdout

    # A new look redraws that study's figures and LaTeX tables, and touches nothing else.
    files = [path for folder in FOLDERS.values() for path in project.root.glob(f"{folder}/[tf]*/*")]
    before = {path: path.stat().st_mtime_ns for path in files}
    assert start("low", "--config", "figures={width: 3.3}").returncode == 0
    changed = {path for path in files if path.stat().st_mtime_ns != before[path]}
    changed = {path.parent for path in changed if path.suffix != ".tex"}
    assert changed == {project.root / FOLDERS["low"] / "figures"}

    table = project.root / FOLDERS["high"] / "tables/horizon_runs.csv"
    pd.read_csv(table).head(1).to_csv(table)
    assert "was edited" in start("high").stdout
    assert len(pd.read_csv(table)) == 4


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        (".", "holds the project"),
        ("results/tables", "Trunkline itself uses"),
        ("results/{name}", "braces"),
        ("study.yaml/x", "a file is in its way"),
    ],
)
def test_a_folder_that_cannot_hold_results_is_refused(folder, cause):
    with pytest.raises(InputError, match=rf"study.yaml: results: .*{cause}"):
        plan(horizon() | {"results": folder})
