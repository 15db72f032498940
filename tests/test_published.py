"""The published results give the published answers."""

import pytest

from trunkline.analysis.pairs import by_configuration, sign_test
from trunkline.analysis.scaling import fit_table
from trunkline.analysis.summary import oom_section
from trunkline.analysis.winners import winners
from trunkline.tables.published import published_tables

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
    assert best["at_grid_edge"].sum() == 6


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
    assert "+7,060.9 MiB in peak memory and -2.22 s in time: means over 3 configurations" in text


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
