"""What is compared is kept apart from what is tuned."""

from pathlib import Path

import pandas as pd
import pytest

from tests.support.studies import horizon, identities, plan, train, trunkline
from trunkline.analysis.columns import settings_label, varied_columns
from trunkline.cli.partial import partial
from trunkline.studies.partial import PARTIAL
from trunkline.tables.folder import TableFolder

ODD_NAME = "_$x_{1$, =big"


def tables():
    partial([Path("study.yaml")])
    return lambda name: TableFolder(PARTIAL)(f"horizon_{name}")


def test_any_setting_can_be_tuned_and_is_a_column():
    grid = {"optimizer.weight_decay": [0, 0.5], "batch_size": [4, 8], "loss": ["nll"]}
    train(horizon(grid=grid, horizons=[1]))
    table = tables()
    runs, best = table("runs"), table("best")
    assert len(runs.groupby(["weight_decay", "batch_size", "loss_function"])) == len(runs) == 4
    lowest = runs.loc[runs["loss"].idxmin()]
    for name in ("weight_decay", "batch_size", "tokens"):
        assert best[name].item() == lowest[name]


def test_a_name_is_no_part_of_an_identity_and_its_own_settings_replace_the_sections():
    named = horizon(models={"mine": {}}, optimizers={"adam": {"beta2": 0.98}})
    assert identities(named) == identities(horizon())
    big = {"width": 16, "horizons": [3], "batch_size": 8, "ranks": 2, "grid": {"lr": [0.1, 0.2]}}
    recipes = [run.job.recipe for run in plan(horizon(models={"small": {}, "big": big})).runs]
    found = [
        (r.model.width, r.horizon, r.batch_size, r.world_size, r.optimizer.lr) for r in recipes
    ]
    assert found == [(8, 1, 4, 1, 0.01), (8, 2, 4, 1, 0.01), (16, 3, 8, 2, 0.1), (16, 3, 8, 2, 0.2)]


def test_each_optimizer_has_its_own_winners_and_only_those_get_extra_seeds():
    optimizers = {"wsd": {}, ODD_NAME: {"schedule": "cosine", "grid": {"lr": [0.0001, 0.0003]}}}
    grid = {"lr": [0.003, 0.01]}
    train(horizon(optimizers=optimizers, grid=grid, horizons=[0.5, 1], winner_seeds=[7]))
    table = tables()
    best, extra = table("best"), table("runs").query("seed == 7")
    assert list(best["optimizer"]) == ["wsd", "wsd", ODD_NAME, ODD_NAME]
    assert list(best["lr"]) == list(extra["lr"]) == [0.01, 0.01, 0.0003, 0.0003]
    # The seed that chose the winners has no say in their gap.
    assert (set(best["seeds"]), set(table("comparison")["seeds"])) == ({2}, {1})
    assert (table("comparison")["gap"] > 0).all()
    curves = table("curves").groupby("optimizer", sort=False)["part"].unique()
    assert [set(parts) for parts in curves] == [{"trunk", "decay"}, {"decay"}]


def test_a_label_names_only_what_tells_the_runs_of_a_line_apart():
    runs = pd.DataFrame(
        [("adamw", 0.1, 0.98, ""), ("muon", 0.1, 0.9, "0.8"), ("muon", 0.2, 0.9, "0.95")],
        columns=["optimizer", "lr", "beta2", "option_momentum"],
    )
    shown = ["lr", *varied_columns(runs)]
    labels = [settings_label(run, shown) for run in runs.to_dict("records")]
    assert labels == ["lr 0.1", "lr 0.1, option_momentum 0.8", "lr 0.2, option_momentum 0.95"]


def test_larger_models_start_from_a_smaller_ones_winner_and_get_a_joint_fit():
    models = {
        "small": {"grid": {"beta2": [0.9, 0.99]}},
        "middle": {"width": 12, "start_from": "small"},
        "large": {"width": 16, "start_from": "middle"},
    }
    study = horizon(models=models, grid={"lr": [0.002, 0.004]}, horizons=[0.25, 0.5, 1])
    assert plan(study).sections["horizon"].cost()["runs"] == len(train(study)) == 12 + 9 + 9
    table = tables()
    runs, last = table("runs"), table("best").groupby("model").last()
    for model, smaller in (("middle", "small"), ("large", "middle")):
        own, won = runs[runs["model"] == model], last.loc[smaller]
        assert sorted(set(own["lr"])) == pytest.approx([won["lr"] / 2, won["lr"], 2 * won["lr"]])
        assert set(own["beta2"]) == {won["beta2"]}
    assert list(table("decisions").query("decision == 'starts'")["model"]) == ["middle", "large"]
    joint = table("joint_fit").iloc[0]
    assert (joint["points"], joint["sizes"], joint["B"] > 0) == (9, 3, True)
    assert (PARTIAL / "figures/horizon_sizes.png").exists()
    printed = trunkline("fit", PARTIAL / "tables/horizon_runs.csv").stdout
    assert f"D^-{joint['beta']:.4f}" in printed
