"""Edited tables are made again, and the last good results stay until new ones replace them."""

import pytest

from tests.support.project import FIGURE, RUNS, Project
from tests.support.studies import horizon

BEST, NOTICE = "results/tables/horizon_best.csv", "results/OUTDATED.md"
TRAINER = """
from trunkline.trainer import Request
request = Request()
assert request.recipe["seed"] != 13
request.finish(2 + request.recipe["lr"] + request.recipe["options"]["v"].endswith("0"))
"""


def study(**changes):
    keys = {"trainer": {"command": "{python} main.py"}, "options": {"v": "a"}, "horizons": [1]}
    return horizon(**keys | {"grid": {"lr": [0.01, 0.02]}} | changes)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("original"))
    (project.root / "main.py").write_text(TRAINER)
    project.set_study(study())
    project.run()
    return project


@pytest.fixture
def project(original, tmp_path):
    return original.copy(tmp_path / "copy")


def contents(project, *names):
    return [(project.root / name).read_bytes() for name in names]


def test_an_edited_table_is_made_again_from_the_store(project):
    project.run(BEST)
    before = contents(project, RUNS, BEST)
    header, _, last = (project.root / RUNS).read_text().splitlines()
    (project.root / RUNS).write_text(f"{header}\r\n{last.replace('False', 'FALSE')}\r\n")
    assert project.run(BEST) == []
    assert contents(project, RUNS, BEST) == before
    (kept,) = project.root.glob("results/edited/horizon_runs-*.csv")
    assert "FALSE" in kept.read_text()


def test_a_damaged_figure_is_drawn_again(project):
    project.run(FIGURE)
    before = contents(project, FIGURE)
    (project.root / FIGURE).write_text("junk")
    project.run(FIGURE)
    assert contents(project, FIGURE) == before


def test_the_last_good_results_outlast_a_failed_study_and_are_marked_until_replaced(project):
    before = contents(project, RUNS, BEST, FIGURE)
    project.set_study(study(seeds=[13]))
    failed = project.call("snakemake")
    assert (failed.returncode, NOTICE in failed.stdout) == (1, True)
    assert contents(project, RUNS, BEST, FIGURE) == before
    assert "- figures/horizon.pdf" in (project.root / NOTICE).read_text()
    for summary in contents(project, "results/summary.md", "results/summary.html"):
        assert b"OUTDATED" in summary

    project.set_study(study(seeds=[1]))
    project.run(RUNS)
    notice = (project.root / NOTICE).read_text()
    assert ("horizon_runs.csv" in notice, "horizon_best.csv" in notice) == (False, True)
    project.run()
    assert not (project.root / NOTICE).exists()
    assert b"OUTDATED" not in contents(project, "results/summary.html")[0]


def test_a_table_whose_own_job_fails_comes_back(project):
    before = contents(project, RUNS)
    next(project.root.glob("results/store/runs/*/history.safetensors")).unlink()
    assert project.call("snakemake", RUNS).returncode == 1
    assert contents(project, RUNS) == before
    assert "horizon_runs.csv" in (project.root / NOTICE).read_text()


def test_quoted_options_stay_text_from_the_command_line_to_the_table(project):
    change = ("--config", 'horizon={grid: {lr: [0.01], options: {v: ["3.1", "3.10"]}}}')
    assert len(project.run(RUNS, *change)) == 2
    rows = (project.root / RUNS).read_text().splitlines()[1:]
    assert [(",3.10," in row, ",3.01," in row) for row in rows] == [(False, False), (True, True)]
    assert "2 done" in project.call("trunkline", "status", *change).stdout
