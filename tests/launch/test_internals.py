"""Each use of Snakemake's internals, in real Snakemake. These fail if an upgrade changes one.

Where a patch mends something, its test also runs without it, and so tells when it can go.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HEADER = "import json, os, sys\nfrom trunkline.launch import internals\n"
# A rule with `run` is carried out by a second Snakemake, which is started as a cluster job is.
SPAWNED = """
rule job:
    output: "seen.json"
    run:
        Path(output[0]).write_text(json.dumps([internals.is_head(workflow), config]))
"""


def snakemake(snakefile, *arguments, folder=Path()):
    (folder / "Snakefile").write_text(HEADER + snakefile)
    command = [sys.executable, "-m", "snakemake", "--cores", "1", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def answer(expression, *arguments):
    """An expression's value while Snakemake builds its graph. No job is started."""
    snakefile = f"""
def ask(wildcards):
    print(json.dumps({expression}), flush=True)
    os._exit(0)

rule job:
    input: ask
"""
    done = snakemake(snakefile, *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("taken", [True, False], ids=["patched", "unpatched"])
def test_the_head_takes_the_config_and_a_job_gets_none_of_it(taken):
    Path("study.yaml").write_text("from_file: 1")
    take = """
if internals.is_head(workflow):
    files, overrides = internals.take_config(workflow)
    print(json.dumps([[file.name for file in files], overrides]))
"""
    flags = ["--configfile", "study.yaml", "--config", "typed=2"]
    done = snakemake(take + SPAWNED if taken else SPAWNED, *flags)
    assert done.returncode == 0, done.stderr
    is_head, config = json.loads(Path("seen.json").read_text())
    assert is_head is False
    assert config == ({} if taken else {"from_file": 1, "typed": 2})
    if taken:
        assert json.loads(done.stdout.splitlines()[0]) == [["study.yaml"], {"typed": "2"}]


@pytest.mark.parametrize("quoted", [True, False], ids=["patched", "unpatched"])
def test_a_job_starts_in_a_folder_whose_name_a_shell_would_change(quoted):
    folder = Path("it's $nothing").absolute()
    folder.mkdir()
    patch = "internals.quote_for_the_shell()\n" if quoted else ""
    done = snakemake(patch + SPAWNED, folder=folder)
    assert (folder / "seen.json").exists() == quoted, done.stderr


@pytest.mark.parametrize("quoted", [True, False], ids=["patched", "unpatched"])
def test_a_job_starts_with_a_python_whose_path_has_a_space(quoted):
    python = Path("my python").absolute()
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    patch = "internals.quote_for_the_shell()\n" if quoted else ""
    done = snakemake(f"sys.executable = {str(python)!r}\n{patch}{SPAWNED}")
    assert Path("seen.json").exists() == quoted, done.stderr


@pytest.mark.parametrize("forced", [True, False], ids=["patched", "unpatched"])
def test_a_rule_can_be_forced_while_the_graph_is_built(forced):
    Path("stage").write_text("old")
    snakefile = f"""
def inputs(wildcards):
    if {forced}:
        internals.force_rule(workflow, "stage")
    return "stage"

rule all:
    input: inputs

rule stage:
    output: "stage"
    shell: "printf new > stage"
"""
    assert snakemake(snakefile).returncode == 0
    assert Path("stage").read_text() == ("new" if forced else "old")


def test_the_profile_is_found_by_flag_by_variable_and_from_another_directory(monkeypatch):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("keep-going: true")
    monkeypatch.setenv("PWD", str(Path.cwd()))
    folders = "[str(folder.resolve()) for folder in internals.profile_folders()]"
    expected = [str(Path("mine").resolve())]
    assert answer(folders) == []
    assert answer(folders, "--profile", "mine", "--directory", "elsewhere") == expected
    monkeypatch.setenv("SNAKEMAKE_PROFILE", "mine")
    assert answer(folders) == expected


def test_conda_and_a_cluster_are_recognized():
    both = "[internals.uses_conda(workflow), internals.submits_jobs(workflow)]"
    cluster = ["--executor", "slurm", "--jobs", "1"]
    assert answer(both) == [False, False]
    assert answer(both, *cluster) == [False, True]
    assert answer(both, *cluster, "--dry-run", "--sdm", "conda") == [True, False]
