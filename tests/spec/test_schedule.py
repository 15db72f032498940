"""The published recipe's steps, rates and costs."""

import pytest
import torch

from tests.support.studies import horizon, plan
from trunkline.spec.schedule import CosineSchedule, WsdSchedule

PUBLISHED = horizon(
    data={"allow_repeats": True},
    tokenizer={"vocab_size": 32_000},
    model={"layers": 8, "width": 320, "heads": 5, "ffn_width": 896, "context": 1024},
    batch_size=128,
    schedule={"warmup_steps": 312},
    horizons=[20, 40, 80, 120, 160],
)


def test_steps_and_forks_are_the_published_ones():
    recipes = [run.job.recipe for run in plan(PUBLISHED).runs]
    assert recipes[0].parameters == 20_403_520
    assert [recipe.rates.steps for recipe in recipes] == [3113, 6227, 12453, 18680, 24907]
    assert [recipe.rates.fork for recipe in recipes] == [2801, 5604, 11207, 16812, 22416]


@pytest.mark.parametrize(
    ("step", "factor"),
    [(1, 1 / 312), (312, 1), (2801, 1), (2802, 0.968956), (3112, 0.001607), (3113, 0)],
)
def test_rates_are_the_published_ones(step, factor):
    assert WsdSchedule(3113, 312, 10).factor(step) == pytest.approx(factor, abs=5e-7)


def test_the_cosine_is_torchs():
    weight, ours = torch.zeros(1, requires_grad=True), CosineSchedule(110, 10, 20)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    peer = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100, 0.2)
    for step in range(10, 111):
        assert ours.factor(step) == pytest.approx(peer.get_last_lr()[0])
        optimizer.step()
        peer.step()


@pytest.mark.parametrize("decay_percent", [0, 10, 30, 99])
def test_no_rate_up_to_the_fork_depends_on_the_horizon(decay_percent):
    longest = WsdSchedule(100_000, 1, decay_percent)
    for steps in range(100, 400):
        own = WsdSchedule(steps, 1, decay_percent)
        assert own.factor(own.fork) == longest.factor(own.fork) == 1
        assert own.fork == steps or own.factor(own.fork + 1) < 1


@pytest.mark.parametrize(
    ("shape", "theirs"), [("sqrt", "1-sqrt"), ("linear", "linear"), ("cosine", "cosine")]
)
def test_the_decays_are_those_of_transformers(shape, theirs):
    from transformers import get_wsd_schedule

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    peer = get_wsd_schedule(optimizer, 10, 30, num_training_steps=100, decay_type=theirs)
    for step in range(1, 101):
        assert WsdSchedule(100, 10, 30, shape).factor(step) == pytest.approx(
            peer.lr_lambdas[0](step)
        )


def test_the_square_decay_is_one_less_the_square():
    assert [WsdSchedule(8, 1, 50, "square").factor(step) for step in range(4, 9)] == [
        1 - x * x for x in (0, 0.25, 0.5, 0.75, 1)
    ]
