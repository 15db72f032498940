"""Other people's tables of runs: which column is taken for what."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.studies import FIXTURES, as_json, trunkline
from tests.tables.test_logs import points, written
from trunkline.importing.logs.read import read_logs
from trunkline.report.audit import audit

TABLES = FIXTURES / "tables"
LAW = {"E": 1.9, "alpha": 0.33, "beta": 0.33}


def law(fit):
    return {name: fit[name] for name in LAW}


def ladder():
    sizes, tokens = zip(
        *itertools.product([2e7, 6e7, 2e8, 6e8], [1e9, 3e9, 1e10, 3e10]), strict=True
    )
    runs = pd.DataFrame({"n_params": sizes, "tokens": tokens})
    loss = 1.9 + 400 * runs["n_params"] ** -0.33 + 900 * runs["tokens"] ** -0.33
    return runs.assign(flops=6 * runs["n_params"] * runs["tokens"], loss=loss)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("sweep_bs.csv", ['"N"', '"D"', "best of lr, bs"]),
        ("runs_export.csv", ['"parameter_count"', '"throughput/total_tokens"']),
    ],
)
def test_a_table_is_fitted_by_its_usual_names_which_are_printed(name, columns):
    (fit,) = as_json("fit", TABLES / name)["fits"]
    assert law(fit) == pytest.approx(LAW, abs=1e-3)
    printed = trunkline("fit", TABLES / name).stdout
    assert [column for column in columns if column not in printed] == []


@pytest.mark.parametrize("lacking", ["n_params", "tokens"])
def test_the_third_of_size_tokens_and_compute_is_derived(lacking):
    ladder().drop(columns=lacking).to_csv("runs.csv", index=False)
    assert law(as_json("fit", "runs.csv")["fits"][0]) == pytest.approx(LAW, abs=1e-3)


def test_a_column_that_changes_the_answer_is_asked_about_and_no_other():
    runs = ladder().assign(shelf=["upper", "lower", "lower"] * 5 + ["upper"])
    runs.to_csv("runs.csv", index=False)
    assert law(as_json("fit", "runs.csv")["fits"][0]) == pytest.approx(LAW, abs=1e-3)
    runs.loc[runs["shelf"] == "upper", "loss"] += 0.2
    runs.to_csv("runs.csv", index=False)
    assert 'the loss depends on "shelf"' in trunkline("fit", "runs.csv").stderr


def test_sizes_that_hardly_differ_give_no_best_size():
    done = trunkline("fit", TABLES / "near_equal_sizes.csv")
    assert (done.returncode, "best spent" in done.stdout) == (0, False)
    assert "0.2" in done.stdout


def test_a_table_of_compute_is_fitted_over_compute():
    done = trunkline("fit", TABLES / "best_by_compute.csv", "--hold", "E=1.75")
    assert 'FLOPs from "flops"' in done.stdout
    assert " C^-0.08" in done.stdout


@pytest.mark.parametrize(("name", "runs"), [("replay_two_sizes", 28), ("replay_rounded_lr", 16)])
def test_a_replay_tells_sizes_apart_and_rounded_rates_not(name, runs):
    replayed = as_json("replay", TABLES / f"{name}.csv", "--prune", "race")
    assert (replayed["runs"], replayed["mean_regret"]) == (runs, 0), json.dumps(replayed)


def test_a_table_of_runs_is_not_audited_as_a_curve():
    runs = read_logs([TABLES / "sweep_bs.csv"])
    assert (len(runs), audit(runs)) == (81, [])


def test_a_chart_over_tokens_keeps_them():
    head = '"throughput/total_tokens","a - train/loss","b - train/loss"\n'
    first, second = written(head + '"1000","5",""\n"2000","4","4.5"\n"3000","3","3.5"\n', "c.csv")
    assert [value for _, value in points(first, "tokens")] == [1000, 2000, 3000]
    assert [value for _, value in points(second, "tokens")] == [2000, 3000]


def test_a_run_without_a_loss_does_not_pass_as_checked():
    Path("speed.csv").write_text("step,tflops\n1,300\n2,310\n3,305\n")
    done = trunkline("audit", "speed.csv")
    assert (done.returncode, "no_loss" in done.stdout) == (1, True)


def ladder_of_runs():
    sizes, budgets = [2e7, 4e7, 8e7, 16e7, 32e7], [5e8, 7e8, 1e9, 2e9, 4e9, 8e9]
    runs = pd.DataFrame(itertools.product(sizes, budgets), columns=["params", "tokens"])
    return runs.assign(loss=1.7 + 406 / runs["params"] ** 0.34 + 411 / runs["tokens"] ** 0.28)


@pytest.mark.parametrize("name", ["eval/quiz", "quiz", "width"])
def test_a_result_or_what_follows_from_the_size_does_not_stop_a_fit(name):
    runs, noise = ladder_of_runs(), np.random.default_rng(0).normal(0, 0.05, 30)
    runs["loss"] += noise
    runs.to_csv("plain.csv", index=False)
    column = runs["params"] ** 0.5 // 8 if name == "width" else (1 - runs["loss"] / 6).round(2)
    runs.assign(**{name: column * 50 // 1 / 50}).to_csv("runs.csv", index=False)
    assert as_json("fit", "runs.csv")["fits"] == as_json("fit", "plain.csv")["fits"]


def test_any_column_can_be_ignored():
    runs = ladder_of_runs().assign(cluster=["a", "b", "b", "a", "b"] * 6)
    runs.assign(loss=runs["loss"] + 0.2 * (runs["cluster"] == "a")).to_csv("runs.csv", index=False)
    assert "--ignore" in trunkline("fit", "runs.csv").stderr
    for pattern in ("clu*", "CLU*"):
        assert trunkline("fit", "runs.csv", "--ignore", pattern).returncode == 0
    assert 'Did you mean "cluster"' in trunkline("fit", "runs.csv", "--ignore", "clustr").stderr


def test_a_final_loss_of_zero_is_a_crash():
    Path("runs.tsv").write_text(
        "name\tfinal_loss\tstatus\nfirst\t3.4\tkeep\ndeeper\t0.000\tcrash\n"
    )
    (finding,) = json.loads(trunkline("audit", "runs.tsv", "--json").stdout)["findings"]
    assert (finding["run"], finding["check"]) == ("deeper", "absurd_loss")
