"""The oldest versions that `pyproject.toml` allows really work together."""

import re
import subprocess
import tomllib
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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
    assert len(project.run("--configfile", "config/tiny.yaml", **COLD)) == 20
    assert (project.root / FIGURE).exists()
    assert set(project.table("variants")["verdict"]) == {"agrees"}
    # The tiny study has one rank, and an older torch lacks what several need.
    two_ranks = ("--configfile", "config/tiny.yaml", "--config", "horizon={ranks: 2}")
    assert project.run("results/tables/horizon_runs.csv", *two_ranks, **COLD)


def test_the_gpu_kit_has_every_library_that_a_job_or_a_member_of_the_kit_imports():
    lines = (ROOT / "envs/gpu-kit.txt").read_text().splitlines()
    kit = {canonicalize_name(line) for line in lines if not line.startswith("#")}
    # The node's own, with what they bring and where any version will do.
    nodes = {"torch", "triton", "pytest", "pluggy", "packaging", "pygments", "fsspec", "hf-xet"}
    layers = ("base", "spec", "store", "plan", "train", "trial", "worker", "evaluate")
    sources = (
        path for name in layers for path in (ROOT / "workflow/trunkline" / name).rglob("*.py")
    )
    # The kit has none of the extras, of which TRL is one.
    text = "".join(path.read_text() for path in sources if not path.name.startswith("trl_"))
    owners = metadata.packages_distributions()
    imported = re.findall(r"^(?:from|import) (\w+)", text, re.MULTILINE)
    needed = {name for module in imported for name in owners.get(module, ())} - {"trunkline"}
    for name in kit & {canonicalize_name(found.name) for found in metadata.distributions()}:
        asked = map(Requirement, metadata.requires(name) or ())
        needed |= {r.name for r in asked if not r.marker or r.marker.evaluate({"extra": ""})}
    assert set(map(canonicalize_name, needed)) - nodes <= kit
