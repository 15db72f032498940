"""Tokenizers and models from the Hub. Tests that need it skip where it cannot be reached."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.support.corpora import streams
from tests.support.project import Project
from tests.support.studies import (
    CHAT,
    TEXTS,
    horizon,
    job_file,
    plan,
    prepared,
    train,
    trunkline,
    variants,
    write,
)
from trunkline.base.errors import InputError
from trunkline.data.rows import ChatRows
from trunkline.inputs.hub import Pins
from trunkline.launch.site import Site
from trunkline.launch.tasks import Tasks
from trunkline.studies.variants.tables import compare

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_gpt2(vocab_size=50_257):
    tokenizer = {"hub": GPT2, "vocab_size": vocab_size}
    return horizon(tokenizer=tokenizer, horizons=[0.002])


def from_hub(name, **base):
    return variants({"model": {"hub": name}, "tokenizer": None, **base})


def need(name):
    pins = Pins(Path("probe.lock"))
    try:
        pins.pin(name, None, "")
    except InputError:
        pytest.skip(f"the Hub does not serve {name} here")
    if pins.unreachable:
        pytest.skip("the Hub cannot be reached")


def test_a_hub_tokenizer_is_pinned_once_and_gives_transformers_tokens(monkeypatch):
    need(GPT2)
    (record,) = train(with_gpt2())
    (commit,) = json.loads(Path("trunkline.lock").read_text()).values()
    assert record.recipe["data"]["tokenizer"] == {"hub": GPT2, "revision": commit}
    stream = [token for part in streams(plan(with_gpt2())) for token in part]
    peer = AutoTokenizer.from_pretrained(GPT2)
    assert sorted(stream) == sorted(t for text in TEXTS for t in [*peer.encode(text), 50_256])

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = trunkline("plan", "--configfile", "study.yaml", "--json")
    assert (json.loads(done.stdout)["horizon"]["cached"], done.stderr) == (1, "")
    with pytest.raises(InputError, match='Set its "vocab_size" to 50257'):
        plan(with_gpt2(50_000))


def test_without_the_hub_a_dry_run_warns_and_a_real_one_stops(tmp_path):
    project = Project.create(tmp_path / "project")
    project.set_study(with_gpt2())
    dry = project.call("snakemake", "-n", HF_HUB_OFFLINE="1")
    assert dry.returncode == 0
    assert "its runs count as not cached" in dry.stdout
    assert f"cannot run until {GPT2}@main is pinned" in project.refusal(HF_HUB_OFFLINE="1")
    assert not (project.root / "trunkline.lock").exists()


def test_a_name_that_is_no_repository_is_refused():
    write(from_hub("not a/valid/name"))
    done = trunkline("plan", "--configfile", "study.yaml")
    assert done.returncode == 2
    assert re.search(r"variants.base.model: the Hub has no tokenizer", done.stderr)


def test_a_chat_templates_assistant_turns_are_the_targets():
    need(SMOL)
    prepared(from_hub(SMOL))
    (folder,) = Path("results/store/data").glob("*/*")
    decode = AutoTokenizer.from_pretrained(SMOL).decode
    taught = [decode(row[row >= 0]) for row in ChatRows(folder, 512, False, 0).take(0, 48).targets]
    rows = [json.loads(line)["messages"] for line in CHAT.read_text(encoding="utf-8").splitlines()]
    spoken = ["".join(turn["content"] + "<|im_end|>\n" for turn in row[1::2]) for row in rows]
    assert sorted(taught) == sorted(spoken)


@pytest.mark.long
def test_after_the_fetch_step_a_pair_needs_no_network(monkeypatch, tmp_path):
    need(GPT2)
    planned = plan(from_hub(GPT2, steps=1, batch_size=1, max_length=32))
    tasks = Tasks(planned, Site())
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty cache"))
    for task in tasks.by_identity.values():
        monkeypatch.setenv("HF_HUB_OFFLINE", "0" if task.purpose == "fetch" else "1")
        done = trunkline("run", job_file(task.jobs[0]))
        assert done.returncode == 0, done.stderr
    result = planned.store.read(task.identity).result
    assert compare(result["a"], result["b"], {"fp32"})["verdict"] == "agrees"
    assert result["b"]["losses"][0] < 8  # A model that was not loaded would be at 10.8.
