"""Our Llama with one thing changed, a user's experts counted fairly, and the user's `metrics`."""

import contextlib
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.peers import sharpened
from tests.support.studies import (
    CORPUS,
    horizon,
    identities,
    outcome,
    plan,
    report,
    tables,
    train,
    trunkline,
    write,
)
from tests.train.test_architectures import INPUTS, MUP, SIZES, TARGETS, slope
from tests.train.test_export import STUDY
from tests.train.test_transformers_models import opened_sweep
from trunkline.base.errors import InputError
from trunkline.live import points
from trunkline.plan.architecture import architecture_of
from trunkline.spec.configs import llama_config
from trunkline.spec.parts import PretrainModel
from trunkline.studies.planner import make_plan, read_study
from trunkline.train import user_code
from trunkline.train.export import export_run
from trunkline.train.loop import Batch, Trainer
from trunkline.train.models.as_transformers import transformers_weights
from trunkline.train.models.llama import Llama
from trunkline.train.objectives.loss import plain_nll
from trunkline.train.pretrain import pretrain

LAB = """\
import torch
from torch import nn
from torch.nn.functional import gelu, silu


class Same(nn.Module):
    def __init__(self, width, ffn_width):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, ffn_width, bias=False) for _ in "ab")
        self.down_proj = nn.Linear(ffn_width, width, bias=False)

    def forward(self, x):
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Plain(nn.Module):
    def __init__(self, width, ffn_width, layer, zeroed=False):
        super().__init__()
        self.first, self.down_proj = nn.Linear(width, ffn_width), nn.Linear(ffn_width, width)
        self.layer = layer
        if zeroed:
            self.down_proj.weight.data.zero_()

    def forward(self, x):
        return self.down_proj(gelu(self.first(x)))


class Gated(nn.Module):
    def __init__(self, width, fault=""):
        super().__init__()
        self.qkv, self.gate, self.o_proj = (nn.Linear(width, n * width) for n in (3, 1, 1))
        self.fault = fault

    def forward(self, x, attend):
        if self.fault == "own":
            return self.o_proj(x.cumsum(1))
        x = {"ahead": x.flip(1), "behind": x.cumsum(1)}.get(self.fault, x)
        return self.o_proj(attend(*self.qkv(x).chunk(3, -1)) * self.gate(x).sigmoid())


class Alone(nn.Module):
    def __init__(self, width, heads, window=None):
        super().__init__()
        self.qkv, self.heads, self.window = nn.Linear(width, 3 * width, bias=False), heads, window

    def forward(self, x):
        assert self.heads > 1
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = torch.ones(x.shape[1], x.shape[1]).tril().triu(1 - (self.window or x.shape[1]))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, seen.bool())
        return mixed.transpose(1, 2).flatten(2)


class Routed(nn.Module):
    def __init__(self, width, ffn_width, experts=4):
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(Same(width, ffn_width) for _ in range(experts))

    def forward(self, x):
        shares = self.router(x).softmax(-1)
        (share, chosen), y = shares.max(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            y[chosen == number] = expert(x[chosen == number])
        return y * share[..., None], shares.mean((0, 1)).square().sum()


class Whole(nn.Module):
    def __init__(self, vocab_size, experts=1, added=0, passes=1):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 16), nn.Linear(16, vocab_size)
        self.places = nn.Parameter(torch.zeros(16, 16))
        self.experts = nn.ModuleList(Plain(16, 256, 0) for _ in range(experts))
        self.added, self.passes = added, passes

    def forward(self, tokens):
        x = self.embed(tokens) + self.places[: tokens.shape[1]]
        for _ in range(self.passes):
            y = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                chosen = tokens % len(self.experts) == number
                y[chosen] = expert(x[chosen])
            x = x + y
        logits = self.head(x)
        return (logits, self.added * (self.places - 1).square().mean()) if self.added else logits


def adam(model, lr, eps):
    return torch.optim.AdamW(model.parameters(), lr, eps=eps, weight_decay=0)


def sgd(model, lr):
    return torch.optim.SGD(model.parameters(), lr)
"""
SHORT = {"horizons": {"tokens": [640, 1280]}, "evaluation_tokens": 256}


@pytest.fixture(autouse=True)
def _lab(_own_directory):
    Path("lab.py").write_text(LAB)


@pytest.mark.parametrize(
    "options",
    [
        *({"activation": name} for name in ("gelu", "gelu_tanh", "relu", "relu2")),
        {"window": 5, "rope_base": 30},
        {"window": 5, "qk_norm": True, "kv_heads": 2},
    ],
    ids=str,
)
def test_an_option_changes_the_logits_as_it_does_in_the_export(options):
    recipe = plan(horizon(model=SIZES | options)).runs[0].job.recipe
    ours, plain = (
        sharpened(Llama(shape, 300).initialize(0))
        for shape in (recipe.model, PretrainModel(**SIZES))
    )
    config = transformers.AutoConfig.for_model(**llama_config(recipe, 0))
    peer = transformers.AutoModelForCausalLM.from_config(config)
    peer.load_state_dict(transformers_weights(recipe.model, ours.state_dict()), strict=False)
    logits = ours.head(ours(INPUTS))
    torch.testing.assert_close(logits, peer(INPUTS).logits, atol=5e-5, rtol=1e-5)
    assert not torch.allclose(logits, plain.head(plain(INPUTS)), atol=1e-3)


def test_a_window_is_charged_for_its_keys_and_one_of_the_whole_context_is_none():
    whole, narrow = (
        architecture_of(plan(horizon(model=m)).runs[0].job.recipe) for m in ({}, {"window": 4})
    )
    assert whole.charged_flops - narrow.charged_flops == 12 * 8 * (16 - 4)
    usual = {"window": 16, "activation": "silu", "rope_base": 1e4, "mlp": "llama"}
    assert identities(horizon(model=usual, parallel="fsdp2")) == identities(horizon())


def test_under_a_document_mask_a_document_is_as_if_it_stood_alone():
    for has_a_mask in (True, False):
        model = sharpened(
            Llama(PretrainModel(**SIZES, document_mask=has_a_mask), 50, 7).initialize(0)
        )
        second = torch.tensor([[7, 1, 2, 3, 4]])
        both = torch.cat([torch.tensor([[9, 8, 6], [5, 4, 3]]), second.expand(2, -1)], 1)
        assert torch.allclose(model(both)[:, 3:], model(second), atol=1e-5) == has_a_mask


def test_a_document_mask_trains_is_scored_and_is_exported_only_when_asked():
    study = horizon(model={"document_mask": True}, horizons=[1])
    Path("probe.py").write_text(
        "def own(model, tokenizer):\n    return float(model.model.eos == tokenizer.eos_token_id)"
    )
    study["evaluations"] = {
        "held": {"files": str(CORPUS), "limit": 2},
        "own": {"function": "probe:own"},
    }
    values = tables(study, "evaluations")["evaluations"].set_index("metric")["value"]
    ((masked,), (plain,)) = train(study), train(horizon(horizons=[1]))
    assert masked.result["loss"] != plain.result["loss"] and values["value"] == 1
    refused = trunkline("export", masked.identity, "out", *STUDY)
    assert (
        refused.returncode == 2 and '"document_mask"' in refused.stderr and not Path("out").exists()
    )
    assert trunkline("export", masked.identity, "out", "--one-document", *STUDY).returncode == 0


def test_a_part_that_equals_ours_gives_our_run_and_is_scored_but_not_exported():
    study = horizon(
        architectures={"ours": {}, "theirs": {"mlp": "lab:Same"}}, horizons={"flops": 3e7}
    )
    study["evaluations"] = {"held": {"files": str(CORPUS), "limit": 2}}
    ours, theirs = train(study)
    assert outcome(ours)[1:] == outcome(theirs)[1:] and theirs.recipe["loss"] == "chunked_nll"
    assert (
        tables(study, "evaluations")["evaluations"].query("metric == 'loss'")["value"].nunique()
        == 1
    )
    assert list(report(study, "horizon")["horizon_runs"]["mlp"]) == ["llama", "lab:Same"]
    with pytest.raises(InputError, match='no model of Transformers has its "mlp"'):
        export_run(plan(study).store, theirs, Path("out"))
    study["finetune"] = {"model": {"stage": "horizon"}, "data": {"files": str(CORPUS)}}
    with pytest.raises(InputError, match='has the "mlp" of that one'):
        plan(study)


@pytest.mark.parametrize("optimizer", ["muon", "soap", "lab:adam"])
def test_parts_chain_bit_for_bit_with_experts_and_masks(optimizer):
    parts = {"mlp": "lab:Routed", "attention": "lab:Gated", "window": 8, "document_mask": True}
    keys = {"model": parts, "optimizer": {"function": optimizer}, "gradient_checkpointing": True}
    _, chained = train(study := horizon(**keys, **SHORT))
    model = architecture_of(plan(study).runs[0].job.recipe)
    assert model.parameters - model.active_parameters == 3 * 3 * 8 * 16
    alone = train(horizon(**keys, **SHORT | {"horizons": {"tokens": 1280}}), store="other")
    assert outcome(chained) == outcome(*alone, "other")
    history = load_file(plan(study).store.run_path(chained.identity) / "history.safetensors")
    assert history["aux_loss"].shape == (20,) and (history["aux_loss"] >= 0.25).all()


def test_a_part_keeps_what_it_sets_knows_its_layer_and_compiles_as_one_graph():
    model = {"mlp": "lab:Plain", "attention": "lab:Gated", "layers": 2, "document_mask": True}
    study = horizon(model=model, options={"zeroed": True})
    with user_code.from_snapshot(plan(study).runs[0].job):
        run = opened_sweep(study)
        for number, layer in enumerate(run.model.layers):
            assert (layer.mlp.layer, layer.mlp.down_proj.weight.any()) == (number, False)
            assert layer.mlp.first.weight.std().item() == pytest.approx(0.02, rel=0.3)
        whole = torch.compile(run.eager, backend="eager", fullgraph=True)
        torch.testing.assert_close(whole(run.model, INPUTS)[0], run.model(INPUTS))


def test_an_attention_may_do_without_attend_and_is_charged_for_what_it_sees():
    study = horizon(model={"attention": "lab:Alone", "window": 4} | MUP, horizons=[1])
    assert train(study)[0].result["status"] == "completed"
    gated = horizon(model={"attention": "lab:Gated", "window": 4})
    for each in (study, gated):
        assert plan(each).runs[0].job.recipe.counts.attention_products == 2 * 8 * 4


def change_of_the_stream(width, options, optimizer):
    """The RMS by which three steps move the last residual stream, through the user's part alone."""
    shape = {"layers": 2, "width": width, "heads": width // 16, "ffn_width": 3 * width}
    keys = {"model": shape | options | {"mlp": "lab:Plain"}, "horizons": {"tokens": [1000]}}
    study = horizon(**keys, optimizer={"function": optimizer, "weight_decay": 0})
    with user_code.from_snapshot(plan(study).runs[0].job):
        run, seen = opened_sweep(study), []
        for name, weight in run.model.named_parameters():
            weight.requires_grad_("mlp" in name and weight.dim() == 2)
        run.model.layers[-1].register_forward_hook(lambda *call: seen.append(call[-1][0].detach()))

        def summed_loss(batch):
            return plain_nll(run.model.head(run.model(batch.inputs)), batch.targets)

        trainer = Trainer(run.model, summed_loss, run.new_trainer(4).optimizer, 1, "fp32", 4)
        for _ in range(4):
            trainer.update([Batch(INPUTS, TARGETS, TARGETS.numel())], 0.1)
    return float((seen[-1] - seen[0]).square().mean().sqrt())


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [(MUP, "adamw"), (MUP, "muon"), (MUP, "lion"), (MUP, "lab:adam"), ({}, "lab:adam")],
)
def test_a_users_mlp_and_optimizer_pass_the_coordinate_check_under_mup(options, optimizer):
    # Below 64, the part of a step that is noise has not yet averaged out.
    widths = [64, 160, 384]
    found = slope(widths, [change_of_the_stream(width, options, optimizer) for width in widths])
    assert (abs(found) < 0.15) == bool(options), found


@pytest.mark.parametrize(
    ("model", "keys", "cause"),
    [
        ({}, {"options": {"fault": "ahead"}}, "lab:Gated looks at later tokens"),
        (
            {"window": 4},
            {"options": {"fault": "own"}},
            'never calls "attend", which applies "window"',
        ),
        ({"document_mask": True}, {"options": {"fault": "behind"}}, "sees the document before"),
        ({"qk_norm": True}, {}, 'takes no "qk_norm", which would then change nothing'),
        ({"mlp": "lab:Same", "activation": "gelu"}, {}, 'takes no "activation"'),
        ({"attention": "lab:Alone", "heads": 1}, {}, "the model with your part fails: Assertion"),
        (MUP, {"optimizer": {"function": "lab:sgd"}}, "muP's rule is not known for SGD"),
        (
            MUP | {"function": "lab:Whole", "attention": "llama"},
            {},
            "mup needs our own model, of which",
        ),
        ({}, {"methods": "awc2"}, "awc2 needs our own model"),
    ],
)
def test_a_part_that_would_give_a_wrong_result_is_refused(model, keys, cause):
    with pytest.raises(InputError, match=cause):
        train(horizon(model={"attention": "lab:Gated"} | model, horizons=[1], **keys))


def whole(**options):
    sizes = dict.fromkeys(("layers", "width", "heads", "ffn_width"))
    return horizon(
        model={"function": "lab:Whole", **sizes}, options=options, horizons={"flops": 1e8}
    )


def test_a_users_model_is_charged_for_the_weights_that_a_token_uses():
    dense, sparse, looped = (
        architecture_of(plan(whole(**options)).runs[0].job.recipe)
        for options in ({}, {"experts": 8}, {"passes": 2})
    )
    expert = 2 * 16 * 256 + 256 + 16
    assert dense.charged_flops == sparse.charged_flops == 6 * dense.parameters
    assert sparse.parameters - 7 * expert == sparse.active_parameters == dense.active_parameters
    assert looped.charged_flops == 6 * (dense.parameters + expert)
    assert not {"counts", "trains_experts"} & plan(whole()).runs[0].job.recipe.plain().keys()


def test_a_users_auxiliary_loss_is_trained_on_and_is_in_no_reported_loss():
    (plain,), (added,) = train(whole()), train(whole(added=100))
    assert added.recipe["trains_experts"]
    store = plan(whole()).store
    first, second = (
        load_file(store.run_path(r.identity) / "history.safetensors") for r in (plain, added)
    )
    assert (second["loss"][0], second["aux_loss"][0]) == (first["loss"][0], 100)
    assert (second["aux_loss"].diff() < 0).sum() > 10 and "aux_loss" not in first


SEEING = """\
import random, torch

def norms(model, optimizer, step, tokens, previous):
    weight = model.layers[0].mlp.up_proj.weight
    moved = (weight - previous["layers.0.mlp.up_proj.weight"]).abs().max()
    found = {"moved": moved, "lr": optimizer.param_groups[0]["lr"]}
    found["rows"] = [len(model(tokens)), step]
    found["mean"] = optimizer.state[weight]["exp_avg"].norm() / weight.grad.norm()
    model.layers[0].register_forward_hook(lambda *_: 1 / 0)
    for each in model.parameters():
        each.data.zero_()
        optimizer.state[each]["exp_avg"].zero_()
    tokens.zero_(), torch.set_default_dtype(torch.float64), torch.rand(1), random.seed()
    return found
"""


@pytest.mark.parametrize(
    "keys", [{}, {"model": {"mlp": "lab:Same"}, "optimizer": {"function": "lab:adam"}}]
)
def test_metrics_see_the_run_change_nothing_and_chain(keys):
    Path("seeing.py").write_text(SEEING)
    study = horizon(**SHORT, **keys, metrics="seeing:norms")
    assert identities(study) == identities(horizon(**SHORT, **keys))
    logged = report(study, "horizon")["horizon_metrics"].pivot(
        index="step", columns="metric", values="value"
    )
    assert list(logged.index) == list(logged["rows/1"]) == [1, 4, 8, 12, 16, 20]
    # Adam's first step moves a weight by the rate, and its first mean is a tenth of the gradient.
    assert logged.loc[1, ["lr", "moved", "mean"]].tolist() == pytest.approx(
        [0.002, 0.002, 0.1], rel=0.01
    )
    assert Path("results/figures/horizon_metrics.png").exists()
    assert outcome(train(study)[1]) == outcome(
        train(horizon(**SHORT, **keys), store="other")[1], "other"
    )
    assert trunkline("bundle", "b.zip", "--configfile", write(study)).returncode == 0
    zipfile.ZipFile("b.zip").extractall("elsewhere")
    with contextlib.chdir("elsewhere"):
        there = make_plan(*read_study([], {}))
        assert there.is_finished and "were trained without" not in " ".join(there.warnings())
    Path("seeing.py").write_text(SEEING.replace("moved", "shifted"))
    assert "2 stored run(s) were trained without this function" in " ".join(plan(study).warnings())
    assert tables(study, "horizon")["horizon_metrics"].empty


def test_metrics_reach_the_live_view_and_one_that_fails_leaves_the_run_whole(capsys):
    Path("seeing.py").write_text("def f(model, optimizer, step):\n    return {'x': 1 / (8 - step)}")
    run = opened_sweep(horizon(**SHORT, metrics="seeing:f"))
    pretrain(run, Path())
    shown = map(points.parse, Path(points.FILE).read_text().splitlines())
    assert {p.step: p.values["metrics/x"] for p in shown if "metrics/x" in p.values} == {
        1: 1 / 7,
        4: 1 / 4,
    }
    assert "without seeing:f: seeing.py: line 2: ZeroDivisionError" in capsys.readouterr().err
    assert run.store.read(run.job.identity).result["status"] == "completed"
    with pytest.raises(InputError, match='"metrics" cannot be used with awc2'):
        plan(horizon(metrics="seeing:f", methods="awc2"))
