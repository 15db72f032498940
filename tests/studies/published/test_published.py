"""The published results give the published answers."""

import pytest

from tests.support.project import Project
from tests.support.studies import ROOT
from trunkline.analysis.scaling import fit_table
from trunkline.analysis.winners import winners
from trunkline.studies.horizon.findings import sweep_tables
from trunkline.studies.horizon.published_recipe import is_published
from trunkline.studies.oom.statistics import by_configuration, sign_test
from trunkline.studies.oom.words import oom_section
from trunkline.studies.planner import make_plan, read_study
from trunkline.studies.published.reproduction import reproduction_table
from trunkline.studies.published.tables import published_tables

TABLES = published_tables()
WINNERS = {
    "sync": [
        (20, 0.004, 0.98, 3.556699),
        (40, 0.004, 0.98, 3.452800),
        (80, 0.003, 0.999, 3.374770),
        (120, 0.003, 0.999, 3.339164),
        (160, 0.003, 0.999, 3.317091),
    ],
    "awc8": [
        (20, 0.006, 0.999, 3.593128),
        (40, 0.006, 0.999, 3.476282),
        (80, 0.003, 0.999, 3.395320),
        (120, 0.003, 0.999, 3.356347),
        (160, 0.003, 0.999, 3.332262),
    ],
}


def test_winners():
    best = winners(TABLES["horizon_runs"]).round({"loss_mean": 6})
    for method, expected in WINNERS.items():
        own = best.loc[best["method"] == method, ["horizon", "lr", "beta2", "loss_mean"]]
        assert list(own.itertuples(index=False, name=None)) == expected
    assert set(best["beta1"]) == {0.95}
    assert best["at_grid_edge"].all()
    edges = best["edge_settings"].str.split().explode().value_counts()
    assert (edges["lr"], edges["beta1"]) == (6, 10)


@pytest.mark.parametrize(
    ("method", "floor", "scale", "alpha", "holdout"),
    [
        ("sync", 3.146795, 1781.689, 0.422511, -0.000081),
        ("awc8", 3.171630, 3925.677, 0.460994, 0.002530),
    ],
)
def test_fits(method, floor, scale, alpha, holdout):
    runs = TABLES["horizon_runs"]
    fit = fit_table(runs, winners(runs)).set_index("method").loc[method]
    assert list(fit[["E", "alpha", "holdout_error"]]) == pytest.approx(
        [floor, alpha, holdout], abs=1e-6
    )
    assert fit["A"] == pytest.approx(scale, rel=1e-6)
    assert fit["alpha_low"] < alpha < fit["alpha_high"]


def test_the_floors_swap_without_the_shortest_horizon():
    runs = TABLES["horizon_runs"]
    floors = fit_table(runs, winners(runs)).set_index("method")["E_without_shortest"]
    assert floors["awc8"] == pytest.approx(3.111, abs=1e-3)
    assert floors["awc8"] < floors["sync"]


def test_the_comparison():
    rows = sweep_tables(TABLES["horizon_runs"])["horizon_comparison"]
    assert list((1 / rows["token_speedup"]).agg(["min", "max"]).round(2)) == [1.20, 1.25]
    assert list(rows[["matched_a_lower", "matched_configs"]].sum()) == [88, 90]
    assert (rows["gap_low"] > 0).all()


def test_the_full_study_costs_what_the_published_grid_does_and_plans_offline(tmp_path):
    project, full = Project.create(tmp_path / "full"), ("--configfile", "config/full.yaml")
    dry = project.call("snakemake", "-n", *full, HF_HUB_OFFLINE="1")
    assert (dry.returncode, dry.stdout.count(": train ")) == (0, 198 + 17 + 2 + 18)
    assert "warning" not in dry.stdout
    study = make_plan(*read_study([ROOT / "config/full.yaml"], {"horizon": {"prune": "none"}}))
    assert list(study.sections["horizon"].cost().values()) == [
        *(990, 0, 751_473_524_736, 1_696_758_497_280)
    ]
    assert all(is_published(run.job.recipe.plain()) for run in study.sections["horizon"].runs)
    for change in ({"batch_size": 64}, {"evaluation_tokens": 10**6}, {"schedule": "cosine"}):
        other = make_plan(*read_study([ROOT / "config/full.yaml"], {"horizon": change}))
        assert not is_published(other.runs[0].job.recipe.plain())


@pytest.mark.parametrize("same_recipe", [True, False])
def test_only_runs_of_the_published_recipe_are_compared_by_value(same_recipe):
    runs = TABLES["horizon_runs"].query("horizon == 160").assign(published_recipe=same_recipe)
    # Turned round, so that this study finds the opposite.
    runs["loss"] += 0.001 + 0.5 * (runs["method"] == "sync")
    tables = sweep_tables(runs := runs.iloc[::-1]) | {"horizon_runs": runs}
    claims = reproduction_table(["horizon"], tables.get).set_index("claim")
    by_value = claims.loc[claims["comparable"] == "value", "verdict"]
    assert list(by_value) == (["differs"] * 36 + ["agrees"] * 36) * same_recipe
    assert list(claims.loc["sync reaches a lower loss than awc8"]) == [
        *("at 5 of 5 horizons", "at 0 of 1 horizons", "direction only", "opposite direction")
    ]
    assert claims.loc["sync: the best loss falls with the horizon", "verdict"] == "not tested"


def test_oom_pairs():
    counts = by_configuration(TABLES["oom_pairs"])
    assert counts.sum().to_dict() == {
        "both": 9,
        "release_only": 9,
        "resident_only": 0,
        "neither": 0,
    }
    assert sign_test(9, 0) == 0.00390625
    text = "\n".join(oom_section(TABLES.get))
    assert "rescued 3 of 6 configurations and harmed none** (sign test p = 0.25)" in text
    assert text.index("configurations") < text.index("18 pairs")
    assert "| peak MiB, resident - release | 3 | +7,060.9 | +5,249.3 to +9,390.7 |" in text


def test_variants():
    table = TABLES["variants"].set_index("variant")
    ratios = {"baseline": 0.67, "gaccum": 0.666, "fsdp2": 0.47, "fsdp2-noreshard": 0.53}
    assert table["peak_ratio"].dropna().to_dict() == ratios
    assert (table[["status_a", "status_b"]] != "missing").all(axis=1).sum() == 17
    assert list(table.loc["peft-4096", ["status_a", "steps_a"]]) == ["stopped", 76]
    assert list(table.loc["peft-8192", ["status_a", "status_b", "steps_b"]]) == [
        "missing",
        "stopped",
        85,
    ]
