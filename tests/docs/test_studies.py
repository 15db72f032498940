"""Every study in the manual is planned, and in the long tests trained."""

import json
import re

import pytest
import yaml

from tests.docs.exceptions import CUTS
from tests.docs.pages import BLOCKS, blocks
from tests.docs.reader import read_study, write_block
from tests.inputs.test_hub import GPT2, SMOL, need
from tests.support.studies import ROOT, write
from trunkline.spec.load import overlay

EXCERPTS = [block for block in BLOCKS if block.is_study and block.relation == "from"]
STUDIES = [block for block in BLOCKS if block.is_study and block.relation != "from"]
EXAMPLES = sorted(f"config/examples/{path.name}" for path in ROOT.glob("config/examples/*.yaml"))
SECTIONS = {"horizon", "finetune", "variants", "oom", "imported"}
MODEL = {"layers": 1, "width": 16, "heads": 2, "ffn_width": 32}
# The keys that a section gets where a page shows only a part of it.
USUAL = {
    "horizon": {
        "data": {"files": "corpus.txt", "allow_repeats": True},
        "model": MODEL | {"context": 64},
        "schedule": {"warmup_steps": 2},
        "horizons": {"tokens": ["32k", "64k"]},
        "evaluation_tokens": "2k",
    },
    "finetune": {
        "data": {"files": "rows.jsonl", "validation_fraction": 0.25},
        "model": MODEL,
        "steps": 8,
        "batch_size": 2,
        "max_length": 64,
    },
}


def completed(part):
    study = part if SECTIONS & set(part) else part | {"horizon": {}}
    study = study | {name: USUAL[name] | study[name] for name in USUAL if name in study}
    if "trainer" in part.get("finetune", {}):
        study["finetune"] = part["finetune"]
    if "corpora" in study.get("horizon", {}):
        del study["horizon"]["data"]
    if "epochs" in study.get("finetune", {}):
        del study["finetune"]["steps"]
    return study


def study_of(block, folder):
    """The study that a block stands for. The page's files are written into the folder."""
    # A page may change the reader's own study, which is not the clone's default one.
    write(completed({}), folder / "config/config.yaml")
    for other in blocks(block.page):
        is_earlier_study = other.is_study and other.line <= block.line
        if other.file and (other.language == "python" or is_earlier_study):
            write_block(other, folder)
    if block.file:
        return read_study(folder / block.file)
    return completed(yaml.safe_load(block.text))


def is_trained_by_its_page(block):
    """Whether the page writes it to a file and then runs Snakemake, as test_commands.py does."""
    following = next((other for other in blocks(block.page) if other.line > block.line), None)
    return bool(block.file and following and re.search("^snakemake", following.text, re.MULTILINE))


def planned(project, file):
    done = project.call("trunkline", "plan", "--json", "--configfile", file, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stdout
    # Warnings come before it.
    return json.loads(done.stdout[done.stdout.index("{") :])


@pytest.mark.parametrize("block", EXCERPTS, ids=str)
def test_an_excerpt_is_what_its_file_says(block):
    whole = read_study(ROOT / block.file)
    assert overlay(whole, yaml.safe_load(block.text)) == whole


def example_case(file):
    """Planning one that has SmolLM2 is slow where its tokenizer has been downloaded."""
    downloads = SMOL in (ROOT / file).read_text(encoding="utf-8")
    return pytest.param(file, marks=[pytest.mark.long] if downloads else [])


@pytest.mark.parametrize("file", list(map(example_case, EXAMPLES)))
def test_a_shipped_example_is_planned(clone, file):
    assert any(section.get("runs") for section in planned(clone, file).values())


@pytest.mark.parametrize("block", STUDIES, ids=str)
def test_a_study_is_planned(clone, block):
    study = study_of(block, clone.root)
    # A page's files stand for a corpus of any size.
    if "files" in study.get("horizon", {}).get("data", {}):
        study["horizon"]["data"] = study["horizon"]["data"] | {"allow_repeats": True}
    plan = planned(clone, write(study, clone.root / "study.yaml"))
    for name in SECTIONS.intersection(study) - {"imported"}:
        assert plan[name]["runs"] > 0


@pytest.mark.long
@pytest.mark.parametrize("block", [b for b in STUDIES if not is_trained_by_its_page(b)], ids=str)
def test_a_study_is_trained(clone, block):
    for model in (model for model in (GPT2, SMOL) if model in block.text):
        need(model)
    study = study_of(block, clone.root)
    for cut in (cut for cut in CUTS if cut.words in block.text):
        study = overlay(study, cut.change)
    clone.run("--configfile", write(study, clone.root / "study.yaml"))
    assert (clone.root / study.get("results", "results") / "summary.md").exists()


def test_every_cut_is_needed():
    assert [cut for cut in CUTS if not any(cut.words in block.text for block in STUDIES)] == []
