"""The search for a mix: on RegMix's runs, on a known law, and as a part of a study."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.support.studies import OUTSIDE, as_json, horizon, plan, report, tables, trunkline
from trunkline.base.errors import InputError
from trunkline.studies.horizon.spec import whole_weights
from trunkline.sweep.mixing_law import MixingLaw, best_shares, designed_shares, fit_law, mean_loss


@pytest.mark.skipif(not OUTSIDE.exists(), reason="needs RegMix's runs")
def test_24_small_runs_rank_the_mixes_of_a_model_a_thousand_times_as_large():
    runs = pd.read_csv(OUTSIDE / "mixes/regmix.csv")
    weights, losses = runs.filter(regex="^w_"), runs.filter(regex="^loss_")
    shares, large = weights.div(weights.sum(axis=1), axis=0), runs["size"] == "1B"
    found = []
    for draw in range(15):
        small = runs[runs["split"] == "train"].sample(24, random_state=draw).index
        laws = {
            n: fit_law(shares.loc[small].to_numpy(), losses[n][small].to_numpy()) for n in losses
        }
        for names in (["loss_pile_cc"], list(losses)):
            predicted = mean_loss([laws[name] for name in names], shares[large].to_numpy())
            found.append(stats.spearmanr(predicted, losses[large][names].mean(axis=1))[0])
    assert np.mean(found[::2]) >= 0.95 and np.mean(found[1::2]) >= 0.70


def test_where_each_evaluation_has_only_its_own_corpus_the_best_shares_follow_their_slopes():
    laws = [MixingLaw(3, b, amounts) for b, amounts in zip((1, 2, 5), np.eye(3), strict=True)]
    assert best_shares(laws, np.ones(3)) == pytest.approx(np.array([1, 2, 5]) / 8, abs=1e-5)
    assert best_shares(laws, np.array([1, 1, 0.4])) == pytest.approx([0.2, 0.4, 0.4], abs=1e-5)


def test_more_trials_keep_the_earlier_ones_and_all_keep_to_their_limits():
    most = np.array([1, 0.1, 0.5, 1])
    shares = designed_shares(24, most)
    assert (designed_shares(32, most)[:24] == shares).all() and len(np.unique(shares, axis=0)) == 24
    assert (shares <= most + 1e-12).all() and shares.sum(1) == pytest.approx(1)


def mixes():
    shares = designed_shares(12, np.ones(3))
    runs = pd.DataFrame(100 * shares, columns=["w_a", "w_b", "w_c"])
    runs["loss_a"] = 3 - 0.1 * np.log(shares @ [1, 0.01, 0.01])
    return runs.assign(loss_b=2 - 0.3 * np.log(shares @ [0.01, 1, 0.01]))


FLAGS = "--weights", "w_*", "--loss", "loss_*"


def test_a_table_gives_its_best_mix_and_predicts_another_in_its_order():
    runs = mixes()
    runs.to_csv("runs.csv", index=False)
    runs[["w_c", "w_b", "w_a"]][::-1].to_csv("other.csv", index=False)
    found = as_json("mix", "runs.csv", *FLAGS, "--predict", "other.csv", "--figure", "mix.png")
    assert found["weights"] == pytest.approx({"w_a": 0.245, "w_b": 0.755, "w_c": 0}, abs=0.02)
    assert found["predictions"] == pytest.approx(
        [*runs.filter(like="loss").mean(axis=1)][::-1], abs=0.01
    )
    assert found["held_out_correlation"] > 0.95 and Path("mix.png").exists()
    assert "w_b     0.7" in trunkline("mix", "runs.csv", *FLAGS, "--predict", "other.csv").stdout


def test_in_a_pattern_of_columns_only_the_star_is_special():
    mixes().rename(columns=lambda name: name.replace("w_", "[%] ")).to_csv("runs.csv", index=False)
    found = as_json("mix", "runs.csv", "--weights", "[%]*", "--loss", "LOSS_*")
    assert list(found["weights"]) == ["[%] a", "[%] b", "[%] c"]


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        (mixes()[:4], "3 corpora need 5 different mixes"),
        (mixes().assign(params=[1, 2] * 6), "--where 'params=1'"),
        (mixes().assign(w_a=-1), 'line 2: "w_a" must be a weight'),
        (mixes().rename(columns=lambda name: name.replace("w_", "")), 'no column "w_*"'),
    ],
)
def test_a_table_that_cannot_give_a_mix_is_refused(runs, words):
    runs.to_csv("runs.csv", index=False)
    done = trunkline("mix", "runs.csv", *FLAGS)
    assert done.returncode and words in done.stderr and "Traceback" not in done.stderr


def test_weights_need_no_rounding_and_exact_ones_stay_exact():
    shares = {"a": 1 / 3, "b": 0.1234567891, "c": 1e-9}
    whole = whole_weights(shares)
    assert whole["c"] == 1 and whole["a"] / whole["b"] == pytest.approx(1 / 3 / shares["b"], 1e-4)
    assert whole_weights({"a": 0.333333, "b": 0.666667}) == {"a": 333333, "b": 666667}


ALPHABETS = {"letters": ("abcdefgh", 400), "digits": ("01234567", 20), "signs": ("+-*/<>=!", 100)}


def study(mix, **changes):
    """Three corpora with no sign in common. Only the small one is what the mix is for."""
    draw = random.Random(0)
    for name, (signs, count) in ALPHABETS.items():
        texts = ("".join(draw.choices(signs, k=99)) for _ in range(count))
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    own = {
        "data": None,
        "tokenizer": None,
        "corpora": {n: {"files": f"{n}.jsonl", "validation_fraction": 0.1} for n in ALPHABETS},
        "mixes": {"best": mix},
        "horizons": {"tokens": [2560, 5120]},
        "grid": {"lr": [0.03]},
        "choose_by": "digits",
    }
    section = {k: v for k, v in (horizon()["horizon"] | own | changes).items() if v is not None}
    return {"horizon": section, "evaluations": {n: {"corpus": n} for n in ("digits", "letters")}}


def test_a_search_finds_the_corpus_that_helps_as_far_as_its_passes_allow():
    own = study({"search": {"runs": 6, "max_passes": 2}}, grid={"lr": [0.0001, 0.03]})
    first = plan(own).sections["horizon"]
    assert not first.runs and len(first.awaited_data) == 3
    assert {end.cost()["runs"] for end in first.possible_ends()} == {7 + 3 * 2 * (2 + 3)}
    made = report(own, "horizon")
    (found,), runs = made["horizon_mix"].to_dict("records"), made["horizon_runs"]
    # 18 documents of 100 tokens make 112 samples, and the longest run has 320.
    assert found["weight_digits"] == found["most_digits"] == 2 * 112 / 320
    assert 1.99 < runs["passes_digits"].max() <= 2 and found["trials"] == 6
    assert list(runs["mix"].unique()) == ["equal shares", "shares by size", "best"]
    by_size = runs.query("mix == 'shares by size'").filter(like="passes_").iloc[-1]
    assert by_size.to_numpy() == pytest.approx(5120 / 46800, 0.1)
    assert set(runs.query("winner_seed")["seed"]) == {43, 44, 45}
    fresh = runs.query("mix == 'best' and winner_seed and horizon == 2560")
    assert found["measured"] == pytest.approx(fresh["score"].mean())
    store = plan(own).store
    trials = map(store.read, made["horizon_mix_trials"]["identity"])
    assert {(r.recipe["optimizer"]["lr"], r.recipe["seed"]) for r in trials} == {(0.03, 42)}
    effects = made["horizon_mix_effects"]
    helps = effects[effects["effect"] < 0].set_index("evaluation")["corpus"]
    assert helps.to_dict() == {"digits": "digits", "letters": "letters"}
    last = pd.read_csv("results/tables/horizon_comparison.csv").query("b == 'sync, best'")
    assert len(last) == 4 and (last["gap"] < 0).all() and set(last["seeds"]) == {3}
    assert "best is better than shares by size" in made["text"]
    assert "70.0% digits (all that its passes allow)" in made["text"]
    longer = plan(
        study(
            {"search": {"runs": 6, "max_passes": 2}},
            grid={"lr": [0.0001, 0.03]},
            horizons={"tokens": [2560, 6400]},
        )
    )
    (again,) = longer.sections["horizon"].predictions["mixes"]
    assert [trial["identity"] for trial in again["trials"]] == list(
        made["horizon_mix_trials"]["identity"]
    )
    assert again["shares"][1] == 2 * 112 / 400


def test_all_tries_of_a_decay_leave_one_trunk():
    mix = {"weights": {"letters": 1}, "decay_search": {"runs": 6}}
    own = study(mix, horizons={"tokens": [6400]}, winner_seeds=[1], prune="model")
    made, store = tables(own, "horizon"), plan(own).store
    results = [store.read(identity).result for identity in made["horizon_mix_trials"]["identity"]]
    assert [result["tokens"] - result["start_tokens"] for result in results] == [6400] + [640] * 5
    assert made["horizon_mix"]["weight_digits"].item() > 0.5
    assert set(made["horizon_runs"].query("seed == 42")["start_tokens"]) <= {0, 5760}


@pytest.mark.parametrize(
    ("mix", "changes", "words"),
    [
        ({"search": {}}, {"choose_by": None}, 'search: say under "choose_by"'),
        ({"search": {"runs": 4}}, {}, "3 corpora need 5"),
        ({"search": None, "weights": {"digits": 1}}, {}, 'give "weights" or "search"'),
        ({"decay_search": None}, {}, '"weights" is missing'),
        (
            {"weights": {"signs": 1}, "decay_search": {}},
            {"schedule": "cosine"},
            "needs the schedule",
        ),
        ({"search": {}}, {"budget": {"tokens": "1M"}}, "cannot price the runs that a mix"),
        ({"search": {}}, {"horizons": {"tokens": [2560, 99000]}}, "fill only 47"),
    ],
)
def test_a_search_that_cannot_be_done_is_refused_before_anything_trains(mix, changes, words):
    with pytest.raises(InputError, match=words):
        tables(study(mix, **changes), "horizon")
    assert not list(Path().glob("results/store/runs/*"))
