"""`lines` in the horizon section: each entry is the section with some keys replaced."""

import pandas as pd
import pytest

from tests.support.corpora import evaluations, sums, write_rows
from tests.support.stand_ins import StandIns
from tests.support.studies import as_json, horizon, identities, plan, report, tables
from trunkline.analysis.columns import ranked
from trunkline.analysis.comparison import comparison_table
from trunkline.analysis.winners import winners
from trunkline.base.errors import InputError

MUON = {"optimizer": {"function": "muon"}, "grid": {"lr": [0.02, 0.04]}}


def pairs(table):
    return set(zip(table["a"], table["b"], strict=True))


def test_the_short_forms_are_lines():
    short = horizon(optimizers={"adamw": {}, "muon": {"grid": MUON["grid"]}})
    assert identities(horizon(lines={"adamw": None, "muon": MUON})) == identities(short)
    untied = {"untie_head": True}
    short = horizon(architectures={"plain": {}, "untied": untied})
    assert identities(horizon(lines={"plain": {}, "untied": {"model": untied}})) == identities(
        short
    )


@pytest.mark.parametrize(
    ("section", "entry", "alone"),
    [
        ({}, {"optimizer": {"lr": 0.5}}, {"optimizer": {"lr": 0.5}, "grid": {"lr": None}}),
        (
            {"optimizer": {"beta1": 0.8}},
            {"grid": {"beta1": [0.5, 0.6]}},
            {"grid": {"beta1": [0.5, 0.6]}},
        ),
        (
            {"grid": {"schedule": ["wsd", "cosine"]}},
            {"schedule": "cosine"},
            {"schedule": {"kind": "cosine"}},
        ),
        ({}, {"horizons": [3], "ranks": 2, "tokenizer": {"vocab_size": 280}}, None),
        ({}, {"methods": ["awc2", "sync"], "precision": "bf16"}, None),
    ],
)
def test_an_entry_has_the_runs_of_a_study_of_its_own(section, entry, alone):
    expected = identities(horizon(**alone or entry))
    assert identities(horizon(**section, lines={"mine": entry})) == expected


def test_lines_are_tuned_apart_and_compared_on_fresh_seeds():
    keys = {"lines": {"muon": MUON, "adamw": {}}, "baseline": "adamw", "winner_seeds": [7, 8]}
    made = report(horizon(**keys), "horizon")
    runs, gaps = made["horizon_runs"], pd.read_csv("results/tables/horizon_comparison.csv")
    assert runs.groupby("line")["lr"].agg(set).to_dict() == {"adamw": {0.01}, "muon": {0.02, 0.04}}
    fresh = runs[runs["winner_seed"]].groupby(["line", "horizon"])["loss"].mean()
    assert pairs(gaps) == {("sync, adamw", "sync, muon")}
    assert list(gaps["gap"]) == pytest.approx(list(fresh["muon"] - fresh["adamw"]))
    assert f"**muon against adamw is {gaps['verdict'].iloc[-1]}**" in made["text"]
    compared = as_json("compare", "results/tables/horizon_runs.csv", "--baseline", "adamw")
    assert {row["b"] for row in compared["comparisons"]} == {"sync, muon"}


def test_lines_on_other_text_are_compared_only_on_an_evaluation(monkeypatch):
    StandIns(monkeypatch)
    other = {"data": {"files": write_rows("sums.jsonl", sums(150))}}
    lines = {"code": {}, "wide": {"batch_size": 8}, "sums": other}
    study = horizon(lines=lines, horizons={"tokens": [2048]}) | evaluations()
    assert 'add "choose_by: sums"' in " ".join(plan(study).warnings())

    def compared():
        runs = ranked(tables(study, "horizon")["horizon_runs"])
        return pairs(comparison_table(runs, winners(runs)))

    assert compared() == {("sync, code", "sync, wide")}
    study["horizon"]["choose_by"] = "sums"
    assert len(compared()) == 3


def test_an_entrys_own_short_forms_join_its_name_and_evaluations_follow():
    lines = {
        "plain": {},
        "far": {"methods": "awc2"},
        "own": {"optimizers": {"lion": {}, "muon": {}}},
    }
    study = horizon(lines=lines, horizons=[1]) | evaluations()
    made = report(study, "horizon")
    assert list(made["horizon_runs"]["line"]) == ["plain", "far", "own lion", "own muon"]
    assert len(pd.read_csv("results/tables/horizon_comparison.csv")) == 6
    scored = report(study, "evaluations")["evaluations_best"]
    assert set(scored["line"]) == set(scored["entry"]) == set(made["horizon_runs"]["line"])


def test_each_line_starts_from_its_own_smaller_model(monkeypatch):
    StandIns(monkeypatch)
    models = {"small": {}, "large": {"width": 16, "start_from": "small"}}
    lines = {"adamw": {"grid": {"lr": [0.001, 0.002]}}, "muon": MUON}
    made = tables(horizon(lines=lines, models=models, horizons=[1]), "horizon")
    runs, decisions = made["horizon_runs"], made["horizon_decisions"]
    small = runs[runs["model"] == "small"].sort_values("loss").groupby("line")["lr"].first()
    starts = decisions[decisions["decision"] == "starts"].set_index("line")["lr"]
    assert starts.to_dict() == small.to_dict()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lines": {"a": {"prune": "race"}}}, 'horizon.lines.a: all lines share "prune"'),
        ({"lines": {"a": {"batchsize": 2}}}, 'horizon.lines.a: unknown key "batchsize"'),
        ({"lines": {"a": {"grid": {"lrr": [1]}}}}, 'horizon.lines.a.grid: unknown key "lrr"'),
        ({"lines": {"a": {"data": {"files": "gone.txt"}}}}, "horizon.lines.a.data"),
        ({"data": None, "lines": {"a": {}}}, 'horizon.lines.a: the key "data" is missing'),
        ({"lines": {"a": {"optimizer": {"momentum": 0.9}}, "b": MUON}}, 'lines.a: "momentum" is a'),
        (
            {"lines": {"a": {"batch_size": 8}}, "models": {"m": {"batch_size": 2}}},
            "by both lines.a and",
        ),
        ({"lines": {"a": {"extend": "lr"}, "b": MUON}}, 'lines.a.extend: "lr" needs two values'),
    ],
)
def test_a_bad_entry_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        plan(horizon(**changes))
