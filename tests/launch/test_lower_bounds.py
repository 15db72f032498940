"""The oldest versions that `pyproject.toml` allows really work together."""

import re
import subprocess
import tomllib
import venv

import pytest

from tests.support.project import FIGURE, Project
from tests.support.starts import COLD
from tests.support.studies import ROOT


def oldest_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["data"], *extras["logs"], *extras["optimizers"]]
    return [re.sub(r"^([\w.-]+)>=", r"\1==", requirement) for requirement in declared]


@pytest.mark.long
def test_the_tiny_study_runs_on_the_oldest_versions_allowed(tmp_path):
    venv.create("env", symlinks=True, with_pip=True)
    python = tmp_path / "env/bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", ROOT, *oldest_allowed()], check=True)
    subprocess.run([python, "-m", "trunkline", "init", "study"], check=True)
    project = Project(tmp_path / "study")
    project.python = python
    assert len(project.run("--configfile", "config/tiny.yaml", **COLD)) == 12
    assert (project.root / FIGURE).exists()
    assert set(project.table("variants")["verdict"]) == {"agrees"}
    # The tiny study has one rank, and an older torch lacks what several need.
    two_ranks = ("--configfile", "config/tiny.yaml", "--config", "horizon={ranks: 2}")
    assert project.run("results/tables/horizon_runs.csv", *two_ranks, **COLD)
