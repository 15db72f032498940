"""`trunkline fit`, on other people's tables and on tables as people save them."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

from tests.support.studies import OUTSIDE, ROOT, as_json, trunkline
from trunkline.analysis.joint_fit import JointFit, Surface
from trunkline.analysis.sizes import Sizes
from trunkline.analysis.table_fits import table_fits
from trunkline.base.errors import InputError
from trunkline.importing.foreign import read_foreign
from trunkline.importing.recorded import Choice, recorded_runs

TRUTH = Surface(1.7, 400.0, 0.34, 410.0, 0.28)
POINTS = [(1000, 3.5), (2000, 3.25), (4000, 3.1), (8_000_000, 2.75)]


def outside(name):
    if not (path := OUTSIDE / "scaling" / f"{name}_runs.csv").exists():
        pytest.skip(f"the outside data {path.name} is not here")
    return pd.read_csv(path), path


def fitted(content, **columns):
    path = Path("runs.csv")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    recorded = recorded_runs(read_foreign(path), Choice(**columns))
    return [fit.line for fit in table_fits(recorded, False, "huber")]


def test_the_published_sweep_with_a_prediction_and_a_figure():
    table = ROOT / "resources/published/horizon_runs.csv"
    result = as_json("fit", table, "--at-tokens", "10B", "-o", "my.fit.pdf")
    ratios = [row["tokens_to_match"] / row["tokens"] for row in result["matches"]]
    assert [min(ratios), max(ratios)] == pytest.approx([1.20, 1.25], abs=0.005)
    sync, awc8 = result["fits"]
    assert (sync["lr_optima"], sync["lr_exponent"] < 0) == (2, True)
    assert (sync["group"], awc8["group"]) == ("sync", "awc8")
    found = [sync["E"], sync["alpha"], awc8["holdout_error"]]
    assert found == pytest.approx([3.146795, 0.422511, 0.002530], abs=1e-6)
    at = sync["prediction"]
    assert at["loss"] == pytest.approx(3.146795 + 1781.689 * 1e10**-0.422511, abs=1e-5)
    assert at["loss_low"] < at["loss"] < at["loss_high"] < at["loss_low"] + 0.1
    assert sorted(path.name for path in Path().glob("my*")) == ["my.fit.pdf", "my.fit.png"]


def test_overtraining_predicts_its_large_runs_as_published():
    runs, _ = outside("overtraining")
    runs = runs[runs["train_set"] == "rpj"].set_index(["model", "tokens_per_param"])
    chosen = [(m, n) for m, n in runs.index if m.startswith("d=") and n == 20]
    runs.loc[[*chosen, ("d=96_l=8_h=4", 320)]].to_csv("five.csv")
    (fit,) = as_json("fit", "five.csv", "--shared-exponent", "--objective", "squares")["fits"]
    assert [fit["E"], fit["alpha"], fit["beta"]] == pytest.approx(
        [1.8366, 0.2729, 0.2729], abs=1e-4
    )
    surface = Surface(*(fit[name] for name in ("E", "A", "alpha", "B", "beta")))
    large = runs.loc[[("open_lm_7b", 20), ("open_lm_1b", 640)]]
    errors = abs(surface(large["params"], large["tokens"]) / large["c4_val_loss"] - 1)
    assert list(100 * errors) == pytest.approx([0.7320, 0.7103], abs=2e-3)
    assert fit["alpha_low"] is None


def test_datablations_gives_its_published_fit():
    runs, _ = outside("datablations")
    runs[runs["tokens"] / runs["unique_tokens"] <= 2.5].to_csv("few repeats.csv", index=False)
    (fit,) = as_json("fit", "few repeats.csv", "--shared-exponent")["fits"]
    assert fit["points"] == 62
    assert [fit["alpha"], math.log(fit["E"])] == pytest.approx([0.3595, 0.640], abs=5e-4)
    assert fit["objective"] == pytest.approx(0.00121894, abs=1e-8)
    assert fit["alpha_high"] - fit["alpha_low"] > 0.02


def test_a_series_with_the_wrong_form_is_flagged():
    _, path = outside("overtraining")
    series = ("--where", "train_set=rpj", "--where", "model=d=1024_l=24_h=8")
    (early,) = as_json("fit", path, *series, "--where", "tokens_per_param<=80")["fits"]
    (late,) = as_json("fit", path, *series, "--where", "tokens_per_param>=40")["fits"]
    assert [early["alpha"], late["alpha"]] == pytest.approx([0.97, 0.10], abs=0.01)
    assert "predicts the longest horizon poorly" in as_json("fit", path, *series)["fits"][0]["note"]


def simulated(generator):
    params = np.repeat(np.geomspace(1e7, 1e9, 5), 5)
    tokens = params * np.tile([10, 20, 40, 80, 160], 5)
    return params, tokens, TRUTH(params, tokens) * np.exp(generator.normal(0, 0.002, 25))


def test_resampled_fits_spread_as_much_as_fits_to_fresh_noise():
    generator = np.random.default_rng(0)
    fits = [JointFit(*simulated(generator), False, "huber") for _ in range(25)]
    assert np.mean([fit.surface.alpha for fit in fits]) == pytest.approx(TRUTH.alpha, abs=0.005)
    true_spread = np.std([fit.surface.alpha for fit in fits])
    assert 0.5 < np.std([other.alpha for other in fits[0].resampled]) / true_spread < 2.5


def test_an_exponent_that_the_runs_leave_open_has_no_limit():
    params, tokens, _ = simulated(np.random.default_rng(0))
    # Only the smallest model is worse, which any large alpha fits.
    losses = TRUTH(math.inf, tokens) + 0.3 * (params == params.min())
    runs = pd.DataFrame({"params": params, "tokens": tokens, "loss": losses})
    assert Sizes({}, runs).row()["alpha_high"] == math.inf


def test_the_best_split_is_the_lowest_loss_at_that_compute():
    def loss(log):
        return TRUTH(math.exp(log), 1e21 / 6 / math.exp(log))

    best = math.exp(optimize.minimize_scalar(loss, bounds=(10, 30), options={"xatol": 1e-9}).x)
    assert TRUTH.optimal(1e21) == pytest.approx((best, 1e21 / 6 / best), rel=1e-5)


@pytest.mark.parametrize(
    ("params", "ratios", "note"),
    [([1, 2], [1, 3, 9], "needs 3 model sizes"), ([1, 2, 4, 8, 16, 32], [20], "grow in step")],
)
def test_runs_that_cannot_fix_a_surface_get_none(params, ratios, note):
    runs = pd.DataFrame([(n, n * r) for n in params for r in ratios], columns=["params", "tokens"])
    row = Sizes({}, runs.assign(loss=TRUTH(runs["params"], runs["tokens"]))).row()
    assert note in row["note"]
    assert "alpha" not in row


def lines(form, head, tokens=str, loss=str):
    return head + "".join(form.format(tokens(d), loss(value)) for d, value in POINTS)


@pytest.mark.parametrize(
    "content",
    [
        lines("{}, {}\r\n", "\ufeff\r\nTokens , Val Loss\r\n") + ",\r\n\r\n",
        lines("{}\t{}\n", "tokens\teval/loss\n").encode("utf-16"),
        lines(
            "{};{};é\n", "sep=;\ntokens;loss;x\n", loss=lambda v: str(v).replace(".", ",")
        ).encode("cp1252"),
        lines('"{:,}",{}\n', "tokens,loss\n", tokens=int),
        lines("{}k   {}\n", "# my runs\nD   L\n", tokens=lambda d: d / 1000),
        lines("{},{}\n", "```csv\nMy sweep,\n\ntokens,loss\n") + "```\n",
        lines("| {} | {} |\n", "| tokens | loss |\n|---|:--:|\n"),
        lines("{},{}\n", "tokens,loss\n") + "tokens,loss\n16e6,nan\n32e6,\n",
        lines("{0},{1},1e-3\n{0},9,0.01\n", "tokens,loss,learning_rate\n"),
        lines('{{"tokens": {}, "loss": {}}}\n', ""),
        json.dumps([{"tokens": d, "loss": value} for d, value in POINTS[::-1]], indent=1),
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_ones_points(content):
    (line,) = fitted(content)
    assert list(zip(line.tokens, line.mean, strict=True)) == POINTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "expected a line of column names"),
        ("tokens,loss\n", "expected a line of column names"),
        (b"PK\x03\x04\0\0", "cannot be read: File is not a zip"),
        (
            "steps,loss\n1,2\n",
            'no column "tokens". Name it with --tokens. The columns are: steps, loss',
        ),
        ("tokens,val_loss,test_loss\n1,2,3\n", 'both "val_loss" and "test_loss" could be meant'),
        ("tokens,loss,loss\n1,2,3\n", 'two columns have the name "loss"'),
        ("tokens,loss\n1,2\n\n2,oops\n", 'line 4: "loss": "oops" is no number'),
        ("tokens,loss\n0,2\n", 'line 2: "tokens" must be above zero, not "0"'),
        ("tokens,loss\n1,3,5\n", "line 2: it has 3 cells, under 2 columns"),
        ("tokens;loss\n1;3,125\n", 'line 2: "loss": "3,125" could be 3.125 or 3125'),
        ("method,tokens,loss\nsync,1,4\nSync,2,3\n", 'line 3: "method" has both "sync" and "Sync"'),
        ("lr,tokens,loss\n0.1,1,4\n,2,3\n", 'line 3: "lr" is empty'),
        ("tokens,loss\n1,nan\n", 'no row has a number in "loss"'),
        ("tokens,loss,mix\n1,4,a\n1,5,b\n2,3,a\n2,4,b\n", 'the same tokens differ in "mix"'),
    ],
)
def test_a_bad_table_is_named_with_its_place(content, message):
    with pytest.raises(InputError, match=f"^runs.csv: .*{re.escape(message)}"):
        fitted(content)


def test_a_column_can_be_compared_or_tuned():
    content = "tokens,loss,mix\n1,4,a\n1,5,b\n2,3.5,a\n2,3,b\n"
    assert [list(line.mean) for line in fitted(content, group=["mix"])] == [[4, 3.5], [5, 3]]
    assert [list(line.mean) for line in fitted(content, tuned=["mix"])] == [[4, 3]]


def test_a_horizon_is_one_point_however_its_batches_round_it():
    (line,) = fitted("horizon,batch_size,tokens,loss\n1,4,100,4\n1,8,104,5\n2,4,200,4\n2,8,208,3\n")
    assert (list(line.tokens), list(line.mean)) == ([100, 208], [4, 3])


def test_too_few_points_are_drawn_and_get_no_fit():
    Path("two.csv").write_text("method,tokens,loss\n_$x_{1$,1,4\n_$x_{1$,2,3\nfailed,1,\n")
    two, failed = as_json("fit", "two.csv", "-o", "two.png")["fits"]
    assert (two["alpha"], failed["E"]) == (None, None)
    assert "a fit needs three horizons" in two["note"]
    assert Path("two.png").stat().st_size > 10_000
    done = trunkline("fit", "absent.csv")
    assert (done.returncode, done.stderr) == (
        2,
        "absent.csv: cannot be read: No such file or directory\n",
    )
