"""What follows from the list of settings, for every setting in it."""

from pathlib import Path

import pytest

from tests.support.studies import ROOT, horizon, plan
from trunkline.spec import recipes
from trunkline.spec.parts import SweepOptimizer
from trunkline.spec.settings import SETTINGS
from trunkline.studies.horizon.published_recipe import is_published
from trunkline.studies.planner import make_plan, read_study

TWO_VALUES = {
    "lr": [0.1, 0.2],
    "beta1": [0, 0.9],
    "beta2": [0, 0.9],
    "eps": [1e-8, 1e-6],
    "weight_decay": [0, 0.1],
    "clip": [1, 2],
    "batch_size": [2, 4],
    "micro_batch": [1, 2],
    "schedule": ["cosine", "wsd"],
    "warmup_steps": [0, 1],
    "decay_percent": [0, 10],
    "final_percent": [0, 10],
    "layers": [1, 2],
    "width": [8, 16],
    "heads": [1, 2],
    "ffn_width": [8, 16],
    "context": [8, 16],
    "precision": ["bf16", "fp32"],
    "loss": ["chunked_nll", "nll"],
    "loss_chunk": [8, 16],
    "model_function": ["lab:model", "llama"],
    "optimizer_function": ["adamw", "lab:optimizer"],
    "decay_shape": ["linear", "sqrt"],
    "kv_heads": [1, 2],
    "qk_norm": [False, True],
    "untie_head": [False, True],
    "parametrization": ["mup", "standard"],
    "base_width": [4, 8],
    "base_layers": [1, 2],
    "z_loss": [0, 0.1],
    "momentum": [0.8, 0.9],
    "muon_scale": ["match_rms_adamw", "original"],
    "adamw_lr_ratio": [1, 2],
    "precondition_every": [5, 10],
    "beta3": [0.9, 0.99],
    "slow_weight": [1, 2],
    "slow_warmup_steps": [0, 5],
    "activation": ["gelu", "silu"],
    "window": [4, 8],
    "document_mask": [False, True],
    "rope_base": [100, 1000],
    "mlp": ["lab:One", "lab:Other"],
    "attention": ["lab:One", "lab:Other"],
    "model_type": ["llama", "qwen3"],
}
MUP = {"parametrization": "mup", "base_width": 4}


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: setting.name)
def test_a_setting_reaches_the_identity_and_the_speed_as_it_says(setting):
    Path("lab.py").write_text(
        "def model(): return __import__('torch').nn.Linear(50, 50)\ndef optimizer(model): pass\n"
        "from torch import nn\nclass One(nn.Linear):\n"
        "    def __init__(self, width): super().__init__(width, width)\nclass Other(One): pass\n"
    )
    values = TWO_VALUES[setting.name]
    schedule = {"kind": "cosine" if setting.name == "final_percent" else "wsd"}
    model = MUP if setting.name in (*MUP, "base_layers") else {}
    optimizer = {"function": setting.only_for[0]} if setting.only_for else {}
    grid = {setting.name: values}
    study = horizon(horizons=[1], schedule=schedule, model=model, optimizer=optimizer, grid=grid)
    section = plan(study).sections["horizon"]
    assert [names["settings"][setting.name] for _, names in section.rows] == values
    first, second = (run.job for run in section.runs)
    assert first.identity != second.identity
    assert (first.rate_key != second.rate_key) == setting.changes_speed


def test_a_setting_that_acts_after_the_fork_stays_out_of_the_trunk():
    grid = {"decay_percent": [10, 20], "decay_shape": ["sqrt", "linear"]}
    runs = plan(horizon(horizons=[1], grid=grid)).runs
    assert len({run.identity for run in runs}) == 4
    assert {run.job.recipe.trunk for run in runs} == {plan(horizon()).runs[0].job.recipe.trunk}


def test_an_unknown_field_of_the_optimizer_changes_the_speed_key():
    class Muon(SweepOptimizer):
        kind: str = "muon"

    class WithMuon(recipes.PretrainRecipe):
        optimizer: Muon

    job = plan(horizon()).runs[0].job
    muon = WithMuon(**dict(job.recipe) | {"optimizer": Muon()})
    assert job.model_copy(update={"recipe": muon}).rate_key != job.rate_key


def test_a_recipe_with_an_unknown_field_is_not_a_published_one():
    others = dict.fromkeys(["variants", "finetune", "oom"], "null")
    recipe = make_plan(*read_study([ROOT / "config/full.yaml"], others)).runs[0].job.recipe.plain()
    assert is_published(recipe)
    assert not is_published(recipe | {"z_loss": 1e-4})
    assert not is_published(recipe | {"optimizer": recipe["optimizer"] | {"kind": "muon"}})
