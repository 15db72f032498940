"""Redrawing a study where its inputs are absent, and packing it for that."""

import contextlib
import json
import platform
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import checkpoint
from tests.support.corpora import write_questions
from tests.support.project import RUNS, Project
from tests.support.studies import (
    CHAT,
    CORPUS,
    FIXTURES,
    TEXTS,
    as_json,
    finetune,
    from_folder,
    horizon,
    identities,
    oom,
    plan,
    train,
    trunkline,
    variants,
    write,
)
from trunkline.base.errors import InputError
from trunkline.studies.planner import make_plan, read_study

OWN = {"data": {"files": "corpus.jsonl"}}
LOSS = """
import torch, yaml
def smoothed(logits, targets):
    return torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1, reduction="none")
"""


def tables(project):
    return {path.name: path.read_bytes() for path in project.root.glob("results/tables/*.csv")}


def unpacked(study, home):
    """Bundle a study, unpack it, and return all that the bundle holds as one text."""
    as_json("bundle", "out.zip", "--configfile", write(study))
    with zipfile.ZipFile("out.zip") as archive:
        archive.extractall(home)
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


def test_a_bundle_gives_the_same_tables_and_says_what_training_would_need(tmp_path):
    cluster = Project.create(tmp_path / "cluster")
    corpus = shutil.copy(CORPUS, tmp_path / "scratch.jsonl")
    scored = {"evaluations": {"quiz": {"files": str(CORPUS), "limit": 5}}}
    sweep = horizon(data={"files": str(corpus)}, budget={"tokens": "1M"}, horizons=[1, 2, 3, 4])
    cluster.set_study(sweep | scored | {"imported": {"old": str(FIXTURES / "logs/olmo.log")}})
    cluster.run()
    assert cluster.call("trunkline", "bundle", "out.zip").returncode == 0
    Path(corpus).unlink()

    home = Project(tmp_path / "home")
    zipfile.ZipFile(cluster.root / "out.zip").extractall(home.root)
    assert home.run() == []
    assert tables(home) == tables(cluster)
    figure = "results/figures/horizon.png"
    assert (home.root / figure).read_bytes() == (cluster.root / figure).read_bytes()
    assert home.call("trunkline", "verify").returncode == 0

    more = home.call("snakemake", "--config", "horizon={seeds: [42, 43]}")
    assert (more.returncode != 0, "Traceback" in more.stdout) == (True, False)
    assert '"elsewhere/1/scratch.jsonl" does not exist' in more.stdout
    assert "cannot be done here" in more.stdout

    # Trying a corpus that is not quite the same costs the bundle nothing.
    nearly = home.root / "elsewhere/1/scratch.jsonl"
    nearly.parent.mkdir(exist_ok=True)
    nearly.write_bytes(CORPUS.read_bytes() + b"\n")
    home.run("-n")
    assert '"elsewhere/1/scratch.jsonl" is not what the bundle' in home.output
    nearly.unlink()
    assert home.run() == []
    assert tables(home) == tables(cluster)


def test_the_records_alone_are_enough(tmp_path):
    project = Project.create(tmp_path / "cluster")
    project.set_study(horizon(**OWN))
    project.run("results/summary.md")
    home = Project.create(tmp_path / "home")
    (home.root / "corpus.jsonl").unlink()
    home.set_study(horizon(**OWN))
    shutil.copytree(project.root / "results/store/runs", home.root / "results/store/runs")
    shutil.copy(project.root / "results/store/store.json", home.root / "results/store")
    assert home.run("results/summary.md") == []
    assert tables(home) == tables(project)
    assert '"corpus.jsonl" does not exist' in home.output


def test_a_note_never_outranks_a_file_nor_stands_in_for_another_name():
    shutil.copy(CORPUS, "corpus.jsonl")
    train(horizon(**OWN))
    plan(horizon(**OWN)).context.known.save()
    before = identities(horizon(**OWN))
    with pytest.raises(InputError, match=r"corpse\.jsonl\" does not exist"):
        plan(horizon(data={"files": "corpse.jsonl"}))
    Path("corpus.jsonl").write_text("")
    with pytest.raises(InputError, match="is empty"):
        plan(horizon(**OWN))
    Path("corpus.jsonl").write_bytes(CORPUS.read_bytes() * 2)
    assert set(identities(horizon(**OWN))).isdisjoint(before)
    Path("corpus.jsonl").unlink()
    assert identities(horizon(**OWN)) == before


def test_projects_that_disagree_about_a_name_give_no_note(tmp_path):
    store = {"store": str(tmp_path / "store")}
    for copies, name in enumerate(("ours", "theirs", "new"), 1):
        (tmp_path / name).mkdir()
        with contextlib.chdir(tmp_path / name):
            if name == "new":
                with pytest.raises(InputError, match="does not exist"):
                    plan(horizon(**OWN) | store)
                continue
            Path("corpus.jsonl").write_bytes(CORPUS.read_bytes() * copies)
            planned = plan(horizon(**OWN) | store)
            planned.store.create()
            planned.context.known.save()


def test_every_kind_of_input_is_left_behind_with_its_path(tmp_path, monkeypatch):
    scratch, home = tmp_path / "scratch", tmp_path / "home"
    Path("project").mkdir()
    scratch.mkdir()
    monkeypatch.chdir("project")
    checkpoint(scratch / "model")
    shutil.copy(CHAT, scratch / "chat.jsonl")
    np.save(scratch / "tokens.npy", np.arange(9000, dtype=np.uint16) % 300)
    write_questions()
    Path("losses.py").write_text(LOSS)
    sweep = horizon(data={"tokens": str(scratch / "*.npy"), "vocab_size": 300}, horizons=[1])
    del sweep["horizon"]["tokenizer"]
    sweep["horizon"]["loss"] = "losses:smoothed"
    rows = {"data": {"files": "../scratch/chat.jsonl"}}
    study = sweep | finetune(**from_folder(scratch / "model"), **rows) | variants(rows) | oom()
    study |= {"store": str(scratch / "store"), "tensorboard": str(scratch / "live")}
    trained = [record.identity for record in train(study | {"tensorboard": None})]

    packed = unpacked(study, home)
    for private in (str(tmp_path), f'"{platform.node()}"', "weights.safetensors"):
        assert private.encode() not in packed
    shutil.rmtree(scratch)
    # As if the bundle came from a machine with other libraries.
    monkeypatch.setattr("trunkline.store.provenance.version_of", lambda name: "0.1")
    monkeypatch.chdir(home)
    planned = make_plan(*read_study([], {}))
    assert [(run.identity, run.cached) for run in planned.runs] == [(key, True) for key in trained]
    assert planned.shortage() is None
    more = make_plan(*read_study([], {"oom": {"seeds": [1, 2]}}))
    assert "the version of torch" in more.shortage()


def commanded(code="", **changes):
    Path("main.py").write_text(f"{code}\nimport trunkline.trainer as t; t.Request().finish(3)")
    trainer = {"command": "{python} main.py"} | changes.pop("trainer", {})
    return horizon(trainer=trainer, horizons=[0.3], **OWN | changes)


def test_values_and_files_are_withheld_and_the_tables_stay_the_same(tmp_path):
    project = Project.create(tmp_path / "lab")
    variables = {"URI": "https://me:made-up-1@x.invalid", "MODE": "made-up-2", "THREADS": 4}
    command = "{python} main.py corpus.jsonl --password made-up-3 --api-key=made-up-4"
    with contextlib.chdir(project.root):
        Path(".env").write_text("MYSQL_PWD=made-up-5")
        keys = {"sources": ".env", "options": {"token": "made-up-6"}, "budget": {"tokens": "1M"}}
        study = commanded(trainer={"command": command, "env": variables}, **keys)
        project.set_study(study)
        project.run(RUNS)
        packed = unpacked(study, tmp_path / "home")
    assert b"made-up" not in packed and TEXTS[0][:30].encode() not in packed
    assert b"THREADS: '4'" in packed or b"THREADS: 4" in packed
    home = Project(tmp_path / "home")
    assert home.run(RUNS) == [] and home.call("trunkline", "verify").returncode == 0
    columns = ["identity", "loss"]
    assert home.table("horizon_runs")[columns].equals(project.table("horizon_runs")[columns])
    more = home.call("snakemake", RUNS, "--config", "horizon={seeds: [1], budget: null}")
    assert more.returncode and "withheld-from-the-bundle" in more.stdout


@pytest.mark.parametrize(
    ("code", "words", "cause"),
    [
        ("API_KEY = 'hunter2222'", "", "it sets API_KEY"),
        ("", "--cache /scratch/lab/cache", "it has the path /scratch/lab/cache"),
        (f"NOTE = 'hf_{'x' * 34}'", "", "looks like an access token"),
    ],
)
def test_what_cannot_be_withheld_is_refused(code, words, cause):
    shutil.copy(CORPUS, ".")
    train(commanded(code, trainer={"command": f"{{python}} main.py {words}"}))
    refused = trunkline("bundle", "out.zip", "--configfile", "study.yaml")
    assert (cause in refused.stderr, "hunter2" in refused.stderr) == (True, False)
    assert not Path("out.zip").exists()
    packed = trunkline("bundle", "out.zip", "--configfile", "study.yaml", "--as-is", "--json")
    assert json.loads(packed.stdout)["runs"] == 1
