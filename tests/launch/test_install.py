"""Trunkline as a user gets it: from a wheel or a git URL, into a folder of their own."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.project import FIGURE, Project
from tests.support.studies import ROOT, horizon
from tests.support.studies import trunkline as command
from trunkline.launch.conda import lent_package
from trunkline.studies.horizon.analysis.latex import winners_table
from trunkline.studies.horizon.analysis.sweep import sweep_tables
from trunkline.studies.published.tables import published_tables
from trunkline.studies.reference import refreshed
from trunkline.studies.schema import descriptions, spec_models, study_schema

TINY = ("--configfile", "config/tiny.yaml")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_an_install_from_a_git_url_plans_and_runs(tmp_path):
    project = Project.installed(tmp_path, f"git+{ROOT.as_uri()}")
    assert len(project.run(*TINY, "-n")) == 12
    assert not (project.root / FIGURE).exists()
    # The tiny study is run from a wheel, which holds the same files.
    project.set_study(horizon())
    assert len(project.run(FIGURE)) == 2
    assert (project.root / FIGURE).exists()


def test_a_conda_job_is_lent_the_package_with_its_version_and_no_library():
    code = "from trunkline.store.provenance import *; print(versions(['trunkline', 'numpy']))"
    shown = subprocess.check_output(
        [sys.executable, "-S", "-c", code], env={"PYTHONPATH": str(lent_package())}, text=True
    )
    assert shown.strip() == str({"trunkline": version("trunkline"), "numpy": "not installed"})


def test_init_overwrites_nothing():
    Path("mine/config").mkdir(parents=True)
    Path("mine/config/config.yaml").write_text("mine")
    done = command("init", "mine")
    assert (done.returncode, "mine/config/config.yaml" in done.stderr) == (2, True)
    assert [path.name for path in Path("mine").rglob("*")] == ["config", "config.yaml"]


def test_the_reference_is_that_of_the_models_and_has_every_key():
    page = (ROOT / "config/README.md").read_text(encoding="utf-8")
    assert refreshed(page) == page, "run `make docs`"
    for name in study_schema()["$defs"]:
        for key in spec_models()[name].model_fields:
            assert f"`{key}`" in page, f"{name}.{key}"
    assert descriptions(spec_models()["Study"]).keys() == spec_models()["Study"].model_fields.keys()


def test_the_schema_takes_every_shipped_study_and_no_misspelt_key():
    validator = jsonschema.Draft202012Validator(json.loads(command("schema").stdout))
    texts = [path.read_text() for path in ROOT.glob("config/**/*.yaml")]
    pages = (
        path.read_text() for name in ("docs", "config", ".") for path in ROOT.glob(f"{name}/*.md")
    )
    texts += [
        block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    ]
    # A site's files are submitted in another test.
    for text in (text for text in texts if not text.startswith("# profiles/")):
        validator.validate(yaml.safe_load(text))
    for text in (
        "horizon: {grid: {rate: 1}}",
        "oom: {base: {cap: 1}}",
        "device: gpu",
        "variants: {changes: {x: {steps: many}}}",
    ):
        assert not validator.is_valid(yaml.safe_load(text))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_table_of_winners_compiles_whatever_the_names():
    best = sweep_tables(published_tables()["horizon_runs"])["horizon_best"]
    names = ["[a]", "*", r"\input{x}", "$x_1$ & 5% #", "<b>|~^"] * 2
    Path("best.tex").write_text(winners_table(best.assign(method=names)))
    paper = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{best}\end{document}"
    )
    Path("paper.tex").write_text(paper)
    assert (
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], stdin=subprocess.DEVNULL).returncode
        == 0
    )
