"""The model's options against Transformers, muP's coordinate check, z-loss and FLOPs."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.peers import sharpened
from tests.support.studies import as_json, horizon, plan, train
from tests.train.test_export import STUDY, streams, transformers_loss
from trunkline.plan.architecture import architecture
from trunkline.spec.parts import PretrainModel
from trunkline.train.loop import Batch, Trainer
from trunkline.train.models.llama import Llama
from trunkline.train.objectives.loss import chunked_nll, plain_nll, z_term
from trunkline.train.optimizers.named import named_optimizer

SIZES = {"layers": 2, "width": 32, "heads": 4, "ffn_width": 48, "context": 16}
ALL = {"kv_heads": 2, "qk_norm": True, "untie_head": True}
MUP = {"parametrization": "mup", "base_width": 32}
ROWS = torch.randint(50, (3, 17), generator=torch.Generator().manual_seed(0))
INPUTS, TARGETS = ROWS[:, :-1], ROWS[:, 1:]


def mean_loss(logits):
    return cross_entropy(logits.transpose(1, 2), TARGETS)


@pytest.mark.parametrize("options", [*({key: ALL[key]} for key in ALL), ALL], ids=str)
def test_logits_and_gradients_equal_transformers(options):
    shape = PretrainModel(**SIZES, **options)
    ours = sharpened(Llama(shape, 50).initialize(0))
    config = AutoConfig.for_model(
        "qwen3" if shape.qk_norm else "llama",
        vocab_size=50,
        num_hidden_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        num_key_value_heads=shape.kv_heads or 4,
        head_dim=8,
        intermediate_size=48,
        rms_norm_eps=1e-5,
        tie_word_embeddings=not shape.untie_head,
    )
    peer = AutoModelForCausalLM.from_config(config)
    theirs = {name.removeprefix("model."): weight for name, weight in peer.named_parameters()}
    for name, weight in ours.named_parameters():
        theirs[name].data.copy_(weight)
    assert shape.parameters(50) == peer.num_parameters()

    logits, expected = ours.head(ours(INPUTS)), peer(INPUTS).logits
    torch.testing.assert_close(logits, expected, atol=5e-5, rtol=1e-5)
    (mean_loss(logits) + mean_loss(expected)).backward()
    gradients = {name: weight.grad for name, weight in ours.named_parameters()}
    torch.testing.assert_close(gradients, {name: w.grad for name, w in theirs.items()})


@pytest.mark.parametrize(
    "options", [{"kv_heads": 1}, ALL | {"kv_heads": 1}], ids=["llama", "qwen3"]
)
def test_a_run_with_options_and_mup_exports_to_the_same_loss(options):
    mup = MUP | {"base_width": 4, "layers": 2, "base_layers": 1}
    (record,) = train(study := horizon(model=options | mup, horizons=[1], z_loss=0.01))
    as_json("export", record.identity, "out", *STUDY)
    loss, _ = transformers_loss("out", streams(plan(study))[1].tolist(), 16)
    assert loss == pytest.approx(record.result["loss"], abs=1e-5)


def change_of_the_stream(model_settings, optimizer):
    """The RMS by which three steps move the last residual stream. Only hidden matrices train."""
    optimizer = optimizer | {"weight_decay": 0}
    study = horizon(model=model_settings, optimizer=optimizer, horizons={"tokens": [1000]})
    recipe = plan(study).runs[0].job.recipe
    model, seen = Llama(recipe.model, recipe.vocab_size).initialize(0), []
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("proj.weight"))
    model.layers[-1].register_forward_hook(lambda *call: seen.append(call[-1][0].detach()))

    def summed_loss(batch):
        return plain_nll(model.head(model(batch.inputs)), batch.targets)

    trainer = Trainer(
        model,
        summed_loss,
        named_optimizer(recipe.optimizer, model, recipe.vocab_size, ""),
        1,
        "fp32",
        4,
    )
    for _ in range(4):
        trainer.update([Batch(INPUTS, TARGETS, TARGETS.numel())], 0.1)
    return float((seen[-1] - seen[0]).square().mean().sqrt())


def slope(sizes, changes):
    return np.polyfit(np.log(sizes), np.log(changes), 1)[0]


@pytest.mark.parametrize(
    ("options", "optimizer", "passes"),
    [
        (MUP, {}, True),
        (MUP, {"function": "muon"}, True),
        (MUP, {"function": "muon", "muon_scale": "original"}, True),
        ({}, {}, False),
        ({}, {"function": "muon"}, False),
    ],
)
def test_the_coordinate_check_over_width(options, optimizer, passes):
    widths = [32, 64, 128, 256]
    shapes = [{"layers": 2, "width": w, "heads": w // 16, "ffn_width": 3 * w} for w in widths]
    found = slope(widths, [change_of_the_stream(shape | options, optimizer) for shape in shapes])
    assert (abs(found) < 0.15) == passes, found


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(("options", "passes"), [(MUP | {"base_layers": 2}, True), ({}, False)])
def test_the_coordinate_check_over_depth(options, passes, optimizer):
    depths = [2, 4, 8, 16]
    shapes = [SIZES | options | {"layers": depth} for depth in depths]
    found = slope(depths, [change_of_the_stream(s, {"function": optimizer}) for s in shapes])
    assert (abs(found) < 0.15) == passes, found


@pytest.mark.parametrize("chunked", [False, True])
def test_z_loss_has_autograds_gradient_and_stays_out_of_the_loss(chunked):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(3, 16, 8, generator=generator, requires_grad=True)
    weight = torch.randn(50, 8, generator=generator, requires_grad=True)
    logits = hidden @ weight.T
    plain = mean_loss(logits) * TARGETS.numel()
    whole = plain + 0.1 * logits.logsumexp(-1).square().sum()
    expected = torch.autograd.grad(whole, (hidden, weight), retain_graph=True)
    if chunked:
        loss = chunked_nll(hidden, weight, TARGETS, chunk=7, z_loss=0.1)
    else:
        loss = plain_nll(logits, TARGETS) + z_term(logits, 0.1)
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(torch.autograd.grad(loss, (hidden, weight)), expected)


@pytest.mark.parametrize("options", [{}, ALL], ids=["plain", "all"])
def test_the_flops_of_a_token_are_those_that_torch_counts(options):
    shape = PretrainModel(**SIZES, **options)
    model = Llama(shape, 50).initialize(0)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        mean_loss(model.head(model(INPUTS))).backward()
    ours = architecture(shape, shape.parameters(50), None, 50).charged_flops
    assert ours * INPUTS.numel() == counter.get_total_flops()
