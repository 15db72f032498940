"""Numbers that only a raised numerics version may move.

If one of these fails, the change alters what stored recipes mean. Raise that kind's entry in
`NUMERICS`, and add the new numbers under the new version.
"""

import json
from pathlib import Path

import pytest
import torch

from tests.support.corpora import evaluations, mixed
from tests.support.studies import (
    CHAT,
    finetune,
    grpo,
    horizon,
    oom,
    prepared,
    tables,
    train,
    variants,
)
from trunkline.spec.base import digest
from trunkline.spec.recipes import NUMERICS
from trunkline.store.entries import file_digest
from trunkline.store.prepared import shard_path
from trunkline.train.finetune import Finetuning

# Processors round differently, by much less than this.
TOLERANCE = 1e-4
# Muon computes in bf16, and the eigenvectors of SOAP's first steps are decided by rounding.
ROUGHER = {"optimizers": 5e-4, "mup": 5e-4, "soap": 1e-2}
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


OPTIMIZERS = ("muon", "lion", "ademamix", "schedule_free")
OPTIONS = {"grouped": {"kv_heads": 1}, "normed": {"qk_norm": True}, "untied": {"untie_head": True}}
SWEEPS = {
    "optimizers": {"optimizers": {name: {} for name in OPTIMIZERS}},
    "soap": {"optimizer": {"function": "soap"}},
    "mup": {
        "model": {"parametrization": "mup", "base_width": 4, "layers": 2, "base_layers": 1},
        "optimizers": {"adamw": {}, "muon": {}},
    },
    "options": {"architectures": OPTIONS},
    "z_loss": {"z_loss": 0.1},
    "mixes": {
        "mixes": {
            "steady": {"weights": {"web": 3, "math": 1}},
            "annealed": {"weights": {"web": 3, "math": 1}, "decay_weights": {"math": 1}},
        },
        "schedule": {"warmup_steps": 5, "decay_percent": 30, "decay_shape": "linear"},
    },
}
FEATURES = {
    ("optimizers", 1): [4.02994, 4.12186, 4.08715, 4.21506],
    ("soap", 1): [4.05214],
    ("mup", 1): [4.18382, 4.18557],
    ("options", 1): [4.1196, 4.05781, 3.50908],
    ("z_loss", 1): [4.2291],
    ("mixes", 1): [4.06469, 4.14964],
    ("lora", 1): [5.69629, 5.68877, 5.68457, 5.68135, 5.69885, 5.67452],
    ("scores", 1): [7.12065, 10.08037, 1.0, 0.66667, 4.62985],
}


def sweep_losses(name):
    study = (mixed if name == "mixes" else horizon)(horizons=[1], **SWEEPS[name])
    return [record.result["loss"] for record in train(study)]


def lora_losses():
    data = {"files": str(CHAT), "validation_fraction": 0.25}
    (record,) = train(finetune(lora={"rank": 2}, data=data, validations=1))
    return record.result["losses"] + record.result["validation"]["losses"]


def scores():
    study = horizon(horizons=[1]) | evaluations()
    return list(tables(study, "evaluations")["evaluations"]["value"])


@pytest.mark.parametrize("name", SWEEPS)
def test_each_feature_of_pretraining(name):
    expected = FEATURES[name, NUMERICS["pretrain"]]
    assert sweep_losses(name) == pytest.approx(expected, abs=ROUGHER.get(name, TOLERANCE))


def test_lora():
    assert lora_losses() == pytest.approx(FEATURES["lora", NUMERICS["finetune"]], abs=TOLERANCE)


def test_evaluations():
    assert scores() == pytest.approx(FEATURES["scores", NUMERICS["evaluation"]], abs=TOLERANCE)
