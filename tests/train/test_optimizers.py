"""The optimizers that a study can name."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load
from schedulefree import AdamWScheduleFree

from tests.support.peers import sharpened
from tests.support.studies import horizon, identities, outcome, plan, prepared, train
from trunkline.base.errors import InputError
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks

NAMED = [name for name in OPTIMIZERS if name != "adamw"]
SCHEDULE_FREE = """
from schedulefree import AdamWScheduleFree

def make(model, lr):
    return AdamWScheduleFree(model.parameters(), lr, betas=(0.9, 0.98))
"""


def opened(study):
    return Pretraining(prepared(study).runs[0].job, torch.device("cpu"), Ranks())


def plain_step(model, optimizers, batch, rate):
    logits = model.head(model(batch.inputs))
    model.zero_grad()
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("peak", group["lr"]) * rate
        optimizer.step()


@pytest.mark.parametrize("scale", ["match_rms_adamw", "original"])
def test_muon_equals_torchs_beside_adamw_in_a_plain_loop(scale):
    settings = {"function": "muon", "momentum": 0.8, "muon_scale": scale, "adamw_lr_ratio": 0.5}
    run = opened(horizon(optimizer=settings, model={"untie_head": True}, loss="nll"))
    peer = copy.deepcopy(sharpened(run.model))
    hidden = [w for w in peer.layers.parameters() if w.dim() == 2]
    groups = [
        {"params": [peer.embed_tokens.weight, peer.lm_head.weight], "weight_decay": 0.1},
        {"params": [w for w in peer.parameters() if w.dim() == 1], "weight_decay": 0},
    ]
    optimizers = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0.1, momentum=0.8, adjust_lr_fn=scale),
        torch.optim.AdamW(groups, 0.005, (0.9, 0.98)),
    ]
    for step in range(1, 6):
        (batch,) = run.batches(step)
        run.trainer.update([batch], step / 5)
        plain_step(peer, optimizers, batch, step / 5)
    torch.testing.assert_close(run.model.state_dict(), peer.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", NAMED)
def test_a_chained_run_equals_the_run_from_scratch_and_learns(name, ranks):
    changes = {"optimizers": {name: {}}, "ranks": ranks}
    _, chained = train(horizon(horizons=[0.5, 1], **changes))
    (alone,) = train(horizon(horizons=[1], **changes), store="other")
    assert chained.recipe["optimizer"]["name"] == name
    assert chained.result["start_tokens"] > alone.result["start_tokens"] == 0
    assert outcome(chained) == outcome(alone, "other")
    assert chained.result["loss"] < 5.5


@pytest.mark.parametrize("own", [False, True])
def test_a_schedule_free_run_is_judged_by_its_average(own):
    Path("lab.py").write_text(SCHEDULE_FREE)
    optimizer = {"function": "lab:make" if own else "schedule_free", "weight_decay": 0}
    schedule = {"warmup_steps": 0, "decay_percent": 0}
    study = horizon(optimizer=optimizer, schedule=schedule, horizons=[0.5], loss="nll")
    (record,) = train(study)
    run = opened(horizon(horizons=[0.5], loss="nll"))
    peer = AdamWScheduleFree(run.model.parameters(), 0.01, betas=(0.9, 0.98))
    peer.train()
    for step in range(1, record.result["tokens"] // 64 + 1):
        plain_step(run.model, [peer], *run.batches(step), rate=1)
    last = run.model.embed_tokens.weight.detach().clone()
    peer.eval()
    stored = load(outcome(record)[3]["weights.safetensors"])
    torch.testing.assert_close(stored, run.model.state_dict(), atol=1e-5, rtol=0)
    assert (stored["embed_tokens.weight"] - last).abs().max() > 1e-3


def test_an_entry_is_the_optimizer_that_it_is_named_for_unless_a_function_is_named():
    by_name = identities(horizon(optimizers={"AdamW": {}, "Muon": {}}))
    assert by_name == identities(horizon()) + identities(horizon(optimizer={"function": "muon"}))
    assert len(set(by_name)) == 4
    named = horizon(optimizers={"muon": {"function": "adamw"}})
    assert identities(named) == identities(horizon())


def test_two_lines_with_the_same_recipes_get_a_warning():
    (warning,) = plan(horizon(optimizers={"adamw": {}, "shampoo": {}})).sections["horizon"].warnings
    assert "the same runs under two names" in warning


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": {"momentum": 0.9}}, "momentum"),
        ({"optimizers": {"muon": {}}, "methods": "awc2"}, "awc2"),
        (
            {"optimizers": {"soap": {}}, "model": {"parametrization": "mup", "base_width": 8}},
            "the rules of mup are not known for soap",
        ),
        ({"optimizers": {"muon": {}}, "baseline": "moun"}, 'no method or entry is named "moun"'),
    ],
)
def test_what_would_change_nothing_or_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        plan(horizon(**changes))
