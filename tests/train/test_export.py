"""Transformers loads an exported run, and finds the loss that we did."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.corpora import decoded, streams
from tests.support.studies import CORPUS, ROOT, as_json, horizon, plan, train, trunkline
from trunkline.spec.load import overlay

STUDY = ("--configfile", "study.yaml")


@torch.no_grad()
def transformers_loss(folder, tokens, context):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    tokens, total = torch.as_tensor(tokens), 0.0
    for inputs, targets in zip(tokens[:-1].split(context), tokens[1:].split(context), strict=True):
        logits = model(inputs[None]).logits[0]
        total += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
    return total / (len(tokens) - 1), model


def test_the_published_recipe_trains_some_steps_at_its_real_size():
    """With a batch of one, in fp32 and on local text. Bytes stand in for its tokenizer's tokens."""
    np.frombuffer(CORPUS.read_bytes(), np.uint8).astype("<u2").tofile("bytes.bin")
    full = yaml.safe_load((ROOT / "config/full.yaml").read_text())["horizon"]
    here = {"data": {"tokens": "bytes.bin"}, "batch_size": 1, "micro_batch": 1, "threads": 1}
    here |= {"precision": "fp32", "compile": False, "schedule": {"warmup_steps": 2}, "seeds": 42}
    here |= {
        "methods": "sync",
        "horizons": 0.0002,
        "grid": {"lr": 0.002, "beta1": 0.9, "beta2": 0.98},
    }
    (record,) = train({"horizon": overlay(full, here)})
    assert record.result["tokens"] == 4 * 1024
    as_json("export", record.identity[:8], "out", *STUDY)
    held_out = np.fromfile("bytes.bin", "<u2")[-record.result["validation_tokens"] - 1 :]
    loss, model = transformers_loss("out", held_out.astype(np.int64), 1024)
    assert model.num_parameters() == 20_403_520
    assert loss == pytest.approx(record.result["loss"], abs=1e-4)
    assert loss < np.log(32_000) - 1


def test_an_export_has_the_workers_mean_and_a_tokenizer_that_gives_our_tokens():
    (record,) = train(study := horizon(methods="awc2", horizons=[1]))
    as_json("export", record.identity, folder := "it's/my model", *STUDY)
    tokenizer, planned = AutoTokenizer.from_pretrained(folder), plan(study)
    tokens = [
        t for text in decoded(planned)[1] for t in [*tokenizer.encode(text), tokenizer.eos_token_id]
    ]
    assert tokens == streams(planned)[1].tolist()
    assert transformers_loss(folder, tokens, 16)[0] == pytest.approx(
        record.result["loss"], abs=1e-5
    )


def test_what_cannot_be_exported_says_why_and_touches_nothing():
    good, diverged = train(horizon(grid={"lr": [0.01, 1e12]}, horizons=[1]))
    (unkept,) = train(horizon(horizons=[2]), keep={"weights": "none"})
    Path("taken").mkdir()
    Path("taken/config.json").write_text("mine")
    cases = [
        (good, "taken", "there already"),
        (diverged, "a", "diverged"),
        (unkept, "a", "not kept"),
    ]
    for record, folder, message in cases:
        done = trunkline("export", record.identity, folder, *STUDY)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert Path("taken/config.json").read_text() == "mine"
    assert not Path("a").exists()
