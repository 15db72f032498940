"""Our model and optimizer against Transformers' and torch's."""

import copy

import pytest
import torch

from tests.support.peers import as_transformers, sharpened
from trunkline.spec.parts import OptimizerSettings, Shape
from trunkline.train.loop import Batch, Trainer
from trunkline.train.models.llama import Llama
from trunkline.train.objectives.loss import plain_nll
from trunkline.train.optimizers.adamw import AdamW

PUBLISHED = Shape(layers=8, width=320, heads=5, ffn_width=896)
SMALL = Shape(layers=2, width=32, heads=4, ffn_width=48)


@pytest.mark.parametrize(("shape", "vocab_size"), [(SMALL, 50), (PUBLISHED, 32_000)])
@torch.no_grad()
def test_logits_match_transformers(shape, vocab_size):
    model = Llama(shape, vocab_size).initialize(0)
    model = sharpened(model) if shape is SMALL else model
    tokens = torch.randint(vocab_size, (2, 200), generator=torch.Generator().manual_seed(0))
    expected = as_transformers(model, shape, vocab_size)(tokens).logits
    torch.testing.assert_close(model.embed_tokens(model(tokens)), expected, atol=5e-5, rtol=1e-5)


def test_the_published_size_has_the_published_parameters_and_init():
    model = Llama(PUBLISHED, 32_000).initialize(0).requires_grad_(False)
    assert sum(w.numel() for w in model.parameters()) == PUBLISHED.parameters(32_000) == 20_403_520
    layer = model.layers[3]
    for part in (model.embed_tokens, layer.self_attn.q_proj, layer.mlp.up_proj):
        assert part.weight.std() == pytest.approx(0.02, rel=0.02)
    for part in (layer.self_attn.o_proj, layer.mlp.down_proj):
        assert part.weight.std() == pytest.approx(0.02 / 4, rel=0.02)


def test_the_loop_matches_a_plain_one_with_torchs_adamw():
    ours = sharpened(Llama(SMALL, 50).initialize(0))
    theirs = copy.deepcopy(ours)
    settings = OptimizerSettings(lr=0.01, beta1=0.8, beta2=0.95, weight_decay=0.3, clip=0.5)
    groups = [
        {"params": [w for w in theirs.parameters() if w.dim() == 2], "weight_decay": 0.3},
        {"params": [w for w in theirs.parameters() if w.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.95))

    def summed_loss(batch):
        return plain_nll(ours.embed_tokens(ours(batch.inputs)), batch.targets)

    adamw = AdamW(ours.named_parameters(), settings)
    trainer = Trainer(ours, summed_loss, adamw, settings.clip, "fp32", 5)
    for step, rows in enumerate(torch.randint(50, (5, 4, 9), generator=torch.manual_seed(0)), 1):
        trainer.update([Batch(r[:, :-1], r[:, 1:], 8 * len(r)) for r in rows.split(3)], step / 5)
        logits = theirs.embed_tokens(theirs(rows[:, :-1]))
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), rows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * step / 5
        optimizer.step()
        torch.testing.assert_close(trainer.history[-1], torch.stack([loss, norm]).detach())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)
