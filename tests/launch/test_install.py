"""Trunkline as a user gets it: from a wheel or a git URL, into a folder of their own."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.project import FIGURE, OFFLINE, Project
from tests.support.studies import ROOT, as_json, horizon
from tests.support.studies import trunkline as command
from trunkline.cli.init import STARTS
from trunkline.launch.conda import lent_package
from trunkline.spec.load import overlay
from trunkline.studies.reference import refreshed
from trunkline.studies.schema import descriptions, spec_models, study_schema

TINY = ("--configfile", "config/tiny.yaml")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_an_install_from_a_git_url_plans_and_runs(tmp_path):
    project = Project.installed(tmp_path, f"git+{ROOT.as_uri()}")
    assert len(project.run(*TINY, "-n")) == 20
    assert not (project.root / FIGURE).exists()
    # The tiny study is run from a wheel, which holds the same files.
    project.set_study(horizon())
    assert len(project.run(FIGURE)) == 2
    assert (project.root / FIGURE).exists()


# What is laid over the longer studies that `init` starts with.
ONE_RATE = {"grid": {"lr": [0.01]}, "winner_seeds": [2], "evaluation_tokens": "2k"}
FEW_STEPS = {"finetune": {"steps": 2}}
SHORTER = {
    "optimizers": {"horizon": ONE_RATE},
    "data": {"horizon": ONE_RATE | {"horizons": {"tokens": ["30k"]}}},
    "architectures": {"horizon": ONE_RATE | {"seeds": [1], "horizons": {"flops": [1e10]}}},
    "pipeline": FEW_STEPS
    | {"horizon": {"seeds": [1], "horizons": {"tokens": ["30k"]}}}
    | {"stages": {"dpo": FEW_STEPS, "grpo": FEW_STEPS}},
    "oom": {"oom": {"search": None}},
}


@pytest.mark.parametrize("kind", STARTS)
def test_a_project_of_one_kind_has_that_study_alone_with_its_files(kind):
    files = as_json("init", ".", "--kind", kind)["files"]
    assert [name for name in files if re.match(r"config/.*\.yaml", name)] == ["config/config.yaml"]
    assert any(section.get("runs") for section in as_json("plan").values())


def test_an_unknown_kind_gets_the_list_and_writes_nothing():
    done = command("init", "mine", "--kind", "rl")
    assert (done.returncode, "pipeline" in done.stderr, Path("mine").exists()) == (2, True, False)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp(request.param), f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        build = ["pip", "wheel", *OFFLINE, "--wheel-dir", folder, ROOT]
        subprocess.run([sys.executable, "-m", *build], check=True)
        (source,) = folder.glob("*.whl")
    return Project.installed(folder, source)


@pytest.mark.long
@pytest.mark.parametrize("kind", STARTS)
def test_each_kind_of_project_runs_outside_the_checkout(installed, tmp_path, kind):
    project = Project(tmp_path)
    project.python = installed.python
    assert project.call("trunkline", "init", ".", "--kind", kind).returncode == 0
    study = yaml.safe_load((tmp_path / "config/config.yaml").read_text())
    project.set_study(overlay(study, SHORTER.get(kind, {})))
    project.run()
    assert "are in results/summary.html" in project.output
    assert "## The answer" in (tmp_path / "results/summary.md").read_text()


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
