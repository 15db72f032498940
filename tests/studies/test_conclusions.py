"""Studies whose training is right, and whose conclusion could still be wrong."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.checkpoints import checkpoint
from tests.support.corpora import sums, write_rows
from tests.support.searches import searched
from tests.support.studies import as_json, horizon, prepared, tables, trunkline
from trunkline.analysis.winners import winners
from trunkline.data.run_data import RunData


def with_trainer(code, **changes):
    Path("train.py").write_text(f"from trunkline.trainer import Request\nr = Request()\n{code}\n")
    return horizon(trainer={"command": "{python} train.py"}, **changes)


def corpora(**more):
    best, rest = write_rows("best.jsonl", sums(300)), write_rows("rest.jsonl", sums(300, 400))
    return {"web": {"files": [best, rest]}, "best": {"files": best} | more}


def test_a_loss_that_rises_with_a_harder_annealing_mix_has_not_diverged():
    log = "for s in range(1, r.steps + 1): r.log(s, (1.2 if s <= r.fork_step else 2.4) + 3 / s)"
    keys = {
        "data": None,
        "tokenizer": {"vocab_size": 257},
        "corpora": corpora(),
        "horizons": {"tokens": 32_000},
    }
    for decay, checks in (({"decay_weights": {"best": 1}}, set()), ({}, {"divergence"})):
        mixes = {"anneal": {"weights": {"web": 1}} | decay}
        study = with_trainer(f"{log}\nr.finish(1.3)", **keys, mixes=mixes)
        audit = tables(study, "horizon")["horizon_audit"]
        assert set(audit.loc[audit["severity"] == "error", "check"]) == checks


def documents(stream):
    tokens = stream.read(0, len(stream))
    return {part.tobytes() for part in np.split(tokens, np.flatnonzero(tokens == 0) + 1)[:-1]}


def test_a_mix_never_validates_on_what_another_of_its_corpora_trains_on():
    keys = {
        "data": None,
        "tokenizer": {"vocab_size": 257},
        "corpora": corpora(validation_fraction=0.2),
    }
    job = prepared(horizon(**keys, mixes={"blend": {"weights": {"web": 1, "best": 3}}})).runs[0].job
    data = RunData(job)
    trained = set().union(*(documents(each.samples.tokens) for each in data.corpora.values()))
    assert any(documents(each.held_out) & trained for each in data.corpora.values())
    kept = documents(data.held_out)
    assert kept and not kept & trained


def test_a_trainers_model_is_scored_with_the_tokenizer_that_it_saved():
    checkpoint("base")
    Path("held.txt").write_text("The baker sold bread")
    code = "import shutil; shutil.copytree('base', r.weights, dirs_exist_ok=True); r.finish(3.0)"
    study = with_trainer(code, sources=["base/*"], horizons=[1])
    made = tables(study | {"evaluations": {"held": {"files": "held.txt"}}}, "evaluations")
    ours = made["evaluations"].query("metric == 'bits_per_byte'")["value"].item()
    alone = as_json("evaluate", "base", "held.txt")["metrics"]["bits_per_byte"]
    assert ours == pytest.approx(alone, abs=1e-4)


def test_extend_tries_at_longer_horizons_what_it_found_at_a_shorter_one():
    losses = {10: [3.3, 3.2, 3.1, 3.0, 2.9], 20: [2.95, 2.85, 2.87, 2.7, 2.5]}

    def loss(at, horizon):
        step = round(math.log2(at["lr"] / 0.005))
        return losses[horizon][step] if 0 <= step < 5 else 4.0

    search = searched("none", loss, {"lr": [0.005, 0.01, 0.02]}, (10, 20), extend=["lr"])
    assert search.winners == {10: (0.08,), 20: (0.08,)}


def test_the_models_winner_is_marked_and_extended_by_what_its_own_horizon_tried():
    rows = [(10, 1, 3.2), (10, 2, 3.1), (20, 1, 3.0), (20, 2, 2.8), (20, 4, 2.9)]
    runs = pd.DataFrame(rows, columns=["horizon", "lr", "loss"])
    runs = runs.assign(method="sync", seed=1, tokens=runs["horizon"], prune="model")
    assert list(winners(runs)["at_grid_edge"]) == [True, False]

    def loss(at, horizon):
        return 3 + horizon**-0.5 + 0.05 * math.log2(at["lr"] / (0.0004 * horizon)) ** 2

    search = searched("model", loss, {"lr": [0.001, 0.002, 0.004]}, extend=["lr"])
    for horizon_, (best,) in search.winners.items():
        assert min(search.tried(horizon_)) < (best,) < max(search.tried(horizon_))


def ladder(law):
    sizes = itertools.product((1e7, 2e7, 4e7, 8e7), (1e8, 2e8, 4e8, 8e8))
    table = pd.DataFrame(sizes, columns=["params", "tokens"])
    noise = np.random.default_rng(0).normal(0, 0.002, len(table))
    table.assign(loss=law(table["params"], table["tokens"]) + noise).to_csv("runs.csv", index=False)


def test_a_fit_that_the_runs_cannot_fix_gives_no_advice_and_says_what_to_add():
    ladder(lambda params, tokens: 2 + 410 / tokens**0.28 + params / 1e10)
    done = trunkline("fit", "runs.csv")
    assert "best spent" not in done.stdout and "Warning" not in done.stderr
    assert "add sizes that lie further apart" in done.stdout


def test_a_prediction_beyond_the_runs_has_the_interval_of_a_forecast():
    def law(params, tokens):
        return 1.7 + 406 / params**0.34 + 410 / tokens**0.28

    ladder(law)
    for flags, params in ((["--at-params", 1e9], 1e9), (["--where", "params=1e7"], 1e7)):
        (fit,) = as_json("fit", "runs.csv", *flags, "--at-tokens", "10B")["fits"]
        same = [str(flag).replace("--at-", "--") for flag in flags]
        (made,) = as_json("forecast", "runs.csv", *same, "--tokens", "10B")["forecasts"]
        low, high = (fit["prediction"][f"loss_{end}"] for end in ("low", "high"))
        assert low < law(params, 1e10) < high
        assert (low, high) == pytest.approx((made["loss_low"], made["loss_high"]))
