"""Numbers that only a raised numerics version may move.

If one of these fails, the change alters what stored recipes mean. Raise that kind's entry in
`NUMERICS`, and add the new numbers under the new version.
"""

import json
from pathlib import Path

import pytest
import torch

from tests.support.studies import grpo, horizon, oom, prepared, train, variants
from trunkline.spec.base import digest
from trunkline.spec.recipes import NUMERICS
from trunkline.store.entries import file_digest
from trunkline.store.prepared import shard_path
from trunkline.train.finetune import Finetuning

# Processors round differently, by much less than this.
TOLERANCE = 1e-4
REFERENCE = {
    ("tokenizer", 1): "186ce109d243d562",
    ("data", 1): "f9cc80f70e8ae0d0",
    ("pretrain", 1): [4.08933, 3.54313],
    ("packed", 1): [4.60641, 4.36129],
    ("finetune", 1): [5.69365, 5.55594, 5.39912, 5.30196],
    ("grpo", 1): [0.09375, 0.0625, 0.41101, 0.27484],
}


def reference(kind):
    return REFERENCE[kind, NUMERICS[kind]]


def test_tokenizer_and_data():
    prepared(horizon())
    (path,) = Path("results/store/tokenizers").glob("*/tokenizer.json")
    assert digest(json.loads(path.read_text())["model"]["merges"])[:16] == reference("tokenizer")
    prepared(variants())
    files = Path("results/store/data").glob("*/*/*.bin")
    assert digest({path.name: file_digest(path) for path in files})[:16] == reference("data")


def test_pretraining():
    losses = [record.result["loss"] for record in train(horizon())]
    assert losses == pytest.approx(reference("pretrain"), abs=TOLERANCE)


def test_decentralized_and_cosine_pretraining():
    study = horizon(methods=["awc4", "atc2-ring"], horizons=[1], schedule={"kind": "cosine"})
    losses = [record.result["loss"] for record in train(study)]
    assert losses == pytest.approx(REFERENCE["packed", NUMERICS["pretrain"]], abs=TOLERANCE)


@pytest.mark.parametrize("arm", ["a", "b"])
def test_finetuning(arm):
    planned = prepared(variants({"packing": True, "accumulation": 2}))
    recipe = planned.runs[0].job.recipe.arm(arm)
    run = Finetuning(
        recipe,
        shard_path(planned.store.data_path(recipe.data.identity), 0),
        torch.device("cpu"),
        "",
    )
    assert run.train()["losses"] == pytest.approx(reference("finetune"), abs=TOLERANCE)


def test_grpo():
    result = grpo(oom()).run(lambda phase: None)
    assert result["rewards"] + result["grad_norms"] == pytest.approx(
        reference("grpo"), abs=TOLERANCE
    )
