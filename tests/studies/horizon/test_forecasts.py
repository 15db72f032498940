"""Forecasts: on real ladders, on known laws, and as a part of a study."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.studies import (
    OUTSIDE,
    as_json,
    horizon,
    job_file,
    plan,
    prepared,
    report,
    tables,
    trunkline,
)
from trunkline.analysis.table_fits import table_ladders
from trunkline.base.errors import InputError
from trunkline.importing.foreign import read_foreign
from trunkline.importing.recorded import Choice, recorded_runs
from trunkline.studies.garbage import leave_root
from trunkline.sweep import ladder
from trunkline.sweep.ladder import Rung, forecast_of, gap_forecast, loss_forecast, places_of
from trunkline.worker.runner import run_job

real = pytest.mark.skipif(not OUTSIDE.exists(), reason="needs the recorded ladders")


def recorded(name):
    return pd.read_csv(OUTSIDE / f"scaling/{name}.csv")


def law(params, tokens):
    return 1.7 + 406 / params**0.34 + 410 / tokens**0.28


def table(sizes=(1e7, 2e7, 4e7, 8e7), ratios=(10, 20, 40, 80), **columns):
    rows = [{"params": n, "tokens": n * r, "loss": law(n, n * r)} for n in sizes for r in ratios]
    return pd.DataFrame(rows).assign(**columns)


@real
def test_the_held_out_runs_of_eight_ladders_lie_in_narrow_intervals():
    errors, inside, widths = [], [], []
    for _, runs in recorded("ladders").groupby("ladder"):
        seen = runs[runs["held_out"] == 0]
        places = places_of(seen["params"], seen["tokens"])
        for run in runs[runs["held_out"] == 1].itertuples():
            found = loss_forecast(places, seen["loss"].to_numpy(), np.log([run.params, run.tokens]))
            errors.append(abs(found.value / run.loss - 1))
            inside.append(found.low <= run.loss <= found.high)
            widths.append((found.high - found.low) / 2 / found.value)
    assert len(errors) == 20
    assert np.mean(errors) <= 0.02 and np.mean(inside) >= 0.9 and np.median(widths) <= 0.06


@real
@pytest.mark.parametrize(("name", "most"), [("steplaw_dense", 0.004), ("oellm_english", 0.002)])
def test_the_settings_of_the_largest_model_are_nearly_its_best(name, most):
    runs, regrets = recorded(name), []
    top = runs["params"].max()
    smaller = read_foreign(OUTSIDE / f"scaling/{name}.csv").where(f"params<{top}")
    ((_, rungs),) = table_ladders(recorded_runs(smaller, Choice()))
    for tokens, tried in runs[runs["params"] == top].groupby("tokens"):
        settings = forecast_of(rungs, ["lr", "batch_size"], top, tokens)["settings"]
        apart = sum(np.log(tried[key] / value) ** 2 for key, value in settings.items())
        regrets.append(tried["loss"][apart.idxmin()] - tried["loss"].min())
    assert np.mean(regrets) <= most


@real
def test_no_verdict_on_an_optimizer_at_520m_is_wrong():
    runs = recorded("optimizers_over_scale")
    losses = runs.pivot(index=["params", "tokens"], columns="optimizer", values="loss")
    inside = []
    for name in losses.columns.drop("adamw"):
        gaps = (losses[name] - losses["adamw"]).dropna()
        seen = gaps[:4e8]
        for tokens, gap in gaps[520_000_000].items():
            places = np.log(np.array(seen.index.tolist(), float))
            found = gap_forecast(places, seen.to_numpy(), np.log([5.2e8, tokens]))
            assert not (found.low > 0 > gap or found.high < 0 < gap)
            inside.append(found.low <= gap <= found.high)
    assert len(inside) == 37 and np.mean(inside) > 0.9


def test_an_exact_law_is_forecast_with_the_best_settings_and_a_lasting_gap():
    def best_lr(params, tokens):
        return 0.004 * (params / 1e7) ** -0.5 * (tokens / 1e8) ** 0.2

    rows = (
        table(optimizer=name, lr=lr, shape=shape).assign(
            loss=lambda t, lr=lr, extra=gap + cost: (
                t["loss"] + extra + 0.01 * np.log2(lr / best_lr(t["params"], t["tokens"])) ** 2
            )
        )
        for name, gap in (("adamw", 0), ("muon", -0.05))
        for shape, cost in (("linear", 0), ("cosine", 0.01))
        for lr in 0.004 * 2 ** np.arange(-4, 4, 0.5)
    )
    pd.concat(rows).to_csv("runs.csv", index=False)
    arguments = "runs.csv", "--params", "640M", "--tokens", "12.8B", "--tuned", "shape"
    adamw, muon = as_json("forecast", *arguments, "--baseline", "adamw")["forecasts"]
    assert adamw["loss_low"] < law(6.4e8, 1.28e10) < adamw["loss_high"] < 1.05 * adamw["loss_low"]
    assert adamw["settings"] == {
        "lr": pytest.approx(best_lr(6.4e8, 1.28e10), 0.05),
        "shape": "linear",
    }
    assert adamw["reach"] == pytest.approx(16) and "gap" not in adamw
    assert (muon["gap"], muon["verdict"]) == (pytest.approx(-0.05), "better")
    for test in adamw["back_tests"]:
        assert test["measured"] == pytest.approx(law(test["params"], test["tokens"]), abs=0.001)
    printed = trunkline("forecast", *arguments, "--baseline", "adamw", "--margin", 0.1).stdout
    assert "muon is equivalent to adamw" in printed and "Back-tests:" in printed


@pytest.mark.parametrize(
    ("runs", "has_a_loss"),
    [(table(sizes=[1e7]), False), (table(ratios=[80]), False), (table(sizes=[1e7, 2e7]), True)],
    ids=["one size", "one ratio", "two sizes"],
)
def test_a_ladder_that_cannot_tell_gives_no_interval_and_names_a_rung(runs, has_a_loss):
    rungs = {(n, d): Rung(n, d, loss, {(): loss}) for n, d, loss in runs.to_numpy()}
    found = forecast_of(rungs, [], 1e9, 2e10)
    assert (found["loss"] is not None, found["loss_low"]) == (has_a_loss, None)
    rung = found["rung_to_add"]
    assert runs["params"].max() < rung["params"] < 1e9
    assert rung["tokens"] / rung["params"] == pytest.approx(20, 0.1)


@pytest.mark.parametrize(
    ("runs", "flags", "words"),
    [
        (table(), [], "give --params too"),
        (table(sizes=[1e7]).drop(columns="params"), ["--params", "1B"], "--params-column"),
        (table().drop(columns="tokens"), ["--params", "1B"], "Name it with --tokens-column"),
        (table(), ["--params", "1B", "--baseline", "muon"], '"muon"'),
        (pd.concat([table(data="a"), table(data="b")]), ["--params", "1B"], 'differ in "data"'),
    ],
)
def test_a_table_that_does_not_fit_the_question_is_refused(runs, flags, words):
    runs.to_csv("runs.csv", index=False)
    done = trunkline("forecast", "runs.csv", "--tokens", "20B", *flags)
    assert done.returncode and words in done.stderr and "Traceback" not in done.stderr


MODELS = {"xl": {"width": 24, "forecast": True}, "s": {}, "m": {"width": 12}, "l": {"width": 16}}


def study(**changes):
    grid = {"lr": [0.003, 0.03]}
    return horizon(**{"models": MODELS, "horizons": [0.2, 0.4], "grid": grid} | changes)


def test_a_model_waits_for_its_ladder_and_is_predicted_before_it_trains(monkeypatch):
    own = study(optimizers={"adamw": {}, "muon": {}}, baseline="adamw")
    first = prepared(own)
    assert not first.decided and {run.job.recipe.model.width for run in first.runs} == {8, 12, 16}
    assert first.sections["horizon"].cost()["runs"] == len(first.runs) + 4
    for run in first.runs:
        run_job(job_file(run.job))
    second = plan(own)
    leave_root(second)
    missing = [run.job.recipe for run in second.sections["horizon"].missing]
    assert second.decided and [recipe.model.width for recipe in missing] == [24] * 4
    notes = [
        fact for key, fact in next(iter(second.store.notes().values())).items() if "forecast" in key
    ]
    # From here on only the notes can give the forecast.
    monkeypatch.setattr(ladder, "forecast_of", None)
    made = report(own, "horizon")
    forecasts, runs = made["horizon_forecast"], made["horizon_runs"].query("model == 'xl'")
    assert list(forecasts["loss"]) == [note["loss"] for note in notes]
    assert (
        list(forecasts["lr"]) == [note["settings"]["lr"] for note in notes] == list(runs["lr"][::2])
    )
    assert list(forecasts["measured"]) == list(runs["loss"][1::2])
    assert list(forecasts["against"]) == ["", "sync, xl, adamw"]
    assert forecasts["measured_gap"][1] == forecasts["measured"].diff()[1]
    for row in forecasts.to_dict("records"):
        outcome = "held" if row["loss_low"] <= row["measured"] <= row["loss_high"] else "missed"
        assert f"The forecast {outcome} for xl, {row['optimizer']}" in made["text"]
    assert "xl" not in "".join(line for line in made["text"].splitlines() if "at an edge" in line)
    assert not any(word in made["text"].split() for word in ("nan", "None"))
    assert json.dumps(plan(own).sections["horizon"].predictions).count("back_tests") == 3


@pytest.mark.parametrize("policy", ["race", "model"])
def test_a_pruned_ladder_gives_a_batch_size_that_can_be_trained(policy):
    grid = {"lr": [0.003, 0.03], "batch_size": [4, 8]}
    own = study(grid=grid, prune=policy, horizons=[0.4], winner_seeds=[1])
    expected = [end.cost()["runs"] for end in plan(own).sections["horizon"].possible_ends()]
    made = tables(own, "horizon")
    runs = made["horizon_runs"].query("model == 'xl'")
    assert list(runs["seed"]) == [1, 42] and runs["lr"].nunique() == 1
    assert math.log2(runs["batch_size"].iloc[0]).is_integer()
    assert made["horizon_forecast"]["measured"].item() == runs["loss"].iloc[0]
    assert 8 <= min(expected) <= max(expected) <= 17


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"models": MODELS | {"l": {"width": 12, "ffn_width": 18}}}, "needs 3 smaller models"),
        ({"models": MODELS | {"l": {"width": 32}}}, "and has 2"),
        ({"models": MODELS | {"xl": {"forecast": True, "grid": {"lr": [1]}}}}, 'takes no "grid"'),
        ({"models": MODELS | {"s": {"start_from": "xl"}}}, 'a "forecast" model has no search'),
        ({"budget": {"tokens": "1M"}}, 'cannot price the runs that a "forecast"'),
    ],
)
def test_what_a_forecast_cannot_do_is_refused_by_name(changes, words):
    with pytest.raises(InputError, match=words):
        plan(study(**changes))
    assert not Path("trunkline.budget.json").exists()
