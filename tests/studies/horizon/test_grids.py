"""Unions of grids, and leaving a grid."""

import math
from pathlib import Path

import pandas as pd
import pytest

from tests.support.searches import RATES, bowl, searched
from tests.support.studies import horizon, identities, plan, report, train
from trunkline.base.errors import InputError
from trunkline.sweep.scales import lattice

POLICIES = ["none", "race", "model"]


@pytest.mark.parametrize(
    ("name", "grid", "around"),
    [
        ("lr", [0.001, 0.002], [0.00025, 0.0005, 0.001, 0.002, 0.004, 0.008]),
        ("lr", [0.001, 0.003, 0.01], [0.000333, 0.001, 0.003, 0.01, 0.0333]),
        ("beta2", [0.9, 0.95], [0.2, 0.6, 0.8, 0.9, 0.95, 0.975, 0.9875]),
        ("batch_size", [4, 8], [1, 2, 4, 8, 16]),
        ("weight_decay", [0, 0.1], [0, 0.1, 0.2, 0.4]),
    ],
)
def test_a_grid_goes_on_at_its_own_spacing(name, grid, around):
    found = lattice(name, grid)
    assert found[found.index(around[0]) :][: len(around)] == around
    assert list(map(type, found[-2:])) == list(map(type, around[-2:]))


def test_a_grid_ends_where_its_setting_does():
    assert lattice("decay_percent", [20, 40])[-1] == 80
    assert lattice("beta1", [0.8, 0.9])[0] == 0.2
    assert lattice("beta1", [0.8, 0.9])[-1] < 1


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("best", [0.0000625, 0.064])
def test_a_best_lr_four_steps_outside_the_grid_is_found(policy, best):
    grid = {"lr": RATES[:3], "beta2": [0.9, 0.95]}
    search = searched(policy, bowl(best), grid, extend=["lr"])
    assert {config[0] for config in search.winners.values()} == {best}
    rates = sorted({config[0] for config in search.tried()})
    assert best in rates[1:-1]
    assert {config[1] for config in search.tried()} <= {0.9, 0.95}
    assert any(decision.decision == "added" for decision in search.decisions)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_grid_that_diverges_everywhere_is_left_downwards(policy):
    def loss(at, horizon):
        return math.nan if at["lr"] >= 0.0005 else bowl(0.000125)(at, horizon)

    search = searched(policy, loss, {"lr": RATES[:2]}, extend=["lr"])
    assert list(search.winners.values()) == [(0.000125,)] * 3


@pytest.mark.parametrize("policy", POLICIES)
def test_a_loss_that_falls_for_ever_is_followed_for_ten_steps(policy):
    def loss(at, horizon):
        return 3 - 0.01 * math.log2(at["lr"])

    search = searched(policy, loss, {"lr": RATES[:2]}, extend=["lr"])
    assert search.winners[40] == (2.05,)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_winner_inside_the_grid_adds_nothing(policy):
    search = searched(policy, bowl(0.004), {"lr": RATES}, extend=["lr"])
    assert {lr for (lr,) in search.tried()} <= set(RATES)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_real_sweep_finds_the_whole_grids_winner_from_four_steps_away(policy):
    def winner(**changes):
        report(horizon(horizons=[1], seeds=[1], **changes), "horizon")
        return pd.read_csv("results/tables/horizon_best.csv").iloc[0]

    rates = [float(f"{0.0005 * 2**step:.3g}") for step in range(12)]
    best = rates.index(winner(grid={"lr": rates})["lr"])
    grid = {"lr": rates[best - 5 : best - 3]}
    assert winner(grid=grid)[["at_grid_edge", "edge_settings"]].tolist() == [True, "lr"]
    stored = set(Path("results/store/runs").iterdir())
    found = winner(grid=grid, extend=["lr"], prune=policy)
    assert (found["lr"], found["at_grid_edge"]) == (rates[best], False)
    assert set(Path("results/store/runs").iterdir()) == stored


def test_a_batch_that_leaves_the_grid_trains_as_it_would_inside_one():
    study = horizon(grid={"batch_size": [16, 32]}, extend=["batch_size"], horizons=[1])
    found = train(study)
    sizes = sorted(record.recipe["batch_size"] for record in found)
    assert sizes[0] < 16
    within = identities(horizon(grid={"batch_size": sizes}, horizons=[1]))
    assert sorted(within) == sorted(record.identity for record in found)


def test_every_tuned_setting_has_edges():
    grid = {"lr": [0.001, 0.03, 1e12], "beta2": [0.9, 0.99], "decay_shape": ["linear", "cosine"]}
    made = report(horizon(grid=grid, horizons=[1]), "horizon")
    best = pd.read_csv("results/tables/horizon_best.csv").iloc[0]
    assert best[["lr", "at_grid_edge", "edge_settings"]].tolist() == [0.03, True, "beta2"]
    assert "Widen the search for `beta2`" in made["text"]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_list_of_grids_is_their_union_with_one_winner(policy):
    grids = [{"lr": [0.003, 0.01], "batch_size": [4]}, {"lr": [0.01, 0.03], "batch_size": [4, 8]}]
    grids += [{"lr": [0.01], "beta2": [0.8]}]
    apart = {key for grid in grids for key in identities(horizon(grid=grid))}
    study = horizon(prune=policy)
    study["horizon"]["grid"] = grids
    found = report(study, "horizon")["horizon_runs"]["identity"]
    assert found.is_unique
    assert len(apart) == 12
    assert set(found) == apart if policy == "none" else set(found) <= apart
    assert len(pd.read_csv("results/tables/horizon_best.csv")) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extend": ["beta2"]}, '"beta2" needs two values in a grid'),
        ({"extend": ["lrr"]}, '"lrr" needs two values in a grid .* tune decay_shape, lr|lr, decay'),
        ({"extend": ["decay_shape"]}, '"decay_shape" is no number'),
        ({"extend": ["width"]}, 'compare it under "models"'),
        ({"extend": ["lr"], "prune": "lr_ceiling"}, "not lr_ceiling"),
        ({"extend": ["lr"], "budget": {"tokens": 1e6}}, 'except with "prune: model"'),
        ({"grid": []}, "grid: the list is empty"),
        ({"grid": [{"lr": [0.1]}, {"lr": [-1]}]}, r"grid.*1.*lr"),
    ],
)
def test_what_cannot_be_searched_is_refused_by_name(changes, message):
    study = horizon(grid={"lr": [0.01, 0.02], "decay_shape": ["linear", "cosine"]})
    study["horizon"] |= changes
    with pytest.raises(InputError, match=message):
        plan(study)
