"""`trunkline pairs`, against the published answers and SciPy."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.support.studies import OUTSIDE, ROOT, as_json, trunkline
from trunkline.base.errors import InputError
from trunkline.importing.foreign import read_foreign
from trunkline.importing.recorded_pairs import recorded_pairs
from trunkline.plan.kind import Stored
from trunkline.store.store import Record
from trunkline.studies.oom.statistics import pair_statistics
from trunkline.studies.oom.tables import oom_tables
from trunkline.studies.planner import make_plan, read_study
from trunkline.studies.published.reproduction import reproduction_table

CLEAN, PASTED = (
    ROOT / "resources/published/oom_pairs.csv",
    OUTSIDE / "as-found/oom_pairs_pasted.txt",
)


def statistics(path):
    return pair_statistics(recorded_pairs(read_foreign(Path(path)), None, None, []))


def ends(found, digits):
    return [round(found[key], digits) for key in ("mean", "low", "high")]


@pytest.mark.parametrize("path", [CLEAN, PASTED], ids=["clean", "pasted"])
def test_the_published_pairs_give_the_published_answers(path):
    if not path.exists():
        pytest.skip("the outside data is absent")
    found = as_json("pairs", path)
    counts = ("pairs", "configurations", "both", "release_only", "resident_only", "neither")
    assert [found[key] for key in counts] == [18, 6, 9, 9, 0, 0]
    assert (found["mcnemar_p"], found["sign_test_p"], found["seeds_disagree"]) == (2**-8, 0.25, 0)
    assert ends(found["completion_difference"], 3) == [0.5, 0.167, 0.833]
    assert ends(peak := found["peak_delta_mib"], 1) == [7060.9, 5249.3, 9390.7]
    assert ends(found["time_delta_seconds"], 2) == [-2.22, -7.0, 2.33]
    assert (round(peak["t_low"]), round(peak["t_high"]), peak["configurations"]) == (1798, 12324, 3)
    failures = {row["phase"]: row["resident_failures"] for row in found["by_phase"]}
    assert {k: n for k, n in failures.items() if n} == {"weight_sync": 6, "actor_update": 3}
    assert [(row["tier"], row["rescued"]) for row in found["by_tier"]] == [
        *(("near_boundary", 3), ("safe_margin", 0))
    ]
    assert trunkline("pairs", path).stdout.startswith("Release rescued 3 of 6 configurations")


def test_anyones_table_gives_scipys_tests_and_a_planted_order_effect():
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {"Config": np.repeat(np.arange(40), 4), "Order": ["release", "resident"] * 80}
    )
    table["Release"], table["Resident"] = generator.random((2, 160)) < [[0.9], [0.7]]
    table["release_seconds"] = 10 + 3.0 * (table["Order"] == "release")
    table["resident_seconds"] = np.repeat(generator.normal(12, 1, 40), 4) + generator.normal(
        0, 0.1, 160
    )
    table.to_csv("pairs.csv", sep=";", decimal=",", index=False)
    found = statistics("pairs.csv")
    wins, losses = found["release_only"], found["resident_only"]
    assert found["mcnemar_p"] == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)
    both = table[table["Release"] & table["Resident"]]
    means = (both["resident_seconds"] - both["release_seconds"]).groupby(both["Config"]).mean()
    peer = stats.bootstrap((means,), np.mean, method="percentile", rng=1).confidence_interval
    assert ends(found["time_delta_seconds"], 9)[1:] == pytest.approx(peer, abs=0.02)
    effect = found["order_effect"]["time_delta_seconds"]
    assert effect["t_low"] < -3 < effect["t_high"] < -2.9


def test_one_configuration_or_unanimous_ones_get_no_interval():
    found = as_json("pairs", CLEAN, "--where", "dataset=math", "--where", "risk_tier=safe_margin")
    assert (found["peak_delta_mib"]["configurations"], found["peak_delta_mib"]["low"]) == (1, None)
    found = as_json("pairs", CLEAN, "--where", "risk_tier=safe_margin")
    assert (found["configurations"], found["completion_difference"]["high"]) == (2, None)


def test_a_failed_arms_peak_enters_no_mean():
    rows = [("a", 1, 1, 10, 12), ("b", 1, 0, 10, 99)]
    keys = ("configuration", "release", "resident", "release_peak_mib", "resident_peak_mib")
    Path("pairs.json").write_text(json.dumps([dict(zip(keys, row, strict=True)) for row in rows]))
    assert statistics("pairs.json")["peak_delta_mib"]["mean"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("release,resident\n1,1", "Name it with --configuration"),
        ("config,release,resident\na,1,timeout", 'line 2: "resident" must be 1 or 0'),
        ("pair_id,config,release,resident\nx,a,1,1\nx,a,1,1", 'line 3: the pair "x" stands twice'),
    ],
)
def test_a_table_that_could_mislead_is_refused(text, message):
    Path("pairs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        statistics("pairs.csv")


def test_the_full_study_has_the_published_pairs_and_each_gets_its_row():
    section = make_plan(*read_study([ROOT / "config/full.yaml"], {})).sections["oom"]
    arm = {"status": "completed", "peaks_mib": {"rollout": 1.0}, "seconds": 1.0}
    runs = [
        (Record(key, run.job.recipe.plain(), {"a": arm, "b": arm}, {}), names)
        for run, (key, names) in zip(section.runs, section.rows, strict=True)
    ]
    tables = oom_tables(Stored(runs=runs))
    assert list(tables["oom_pairs"]) == list(pd.read_csv(CLEAN))
    rows = reproduction_table(["oom"], tables.get).query("comparable == 'outcome'")
    assert rows.groupby(["verdict", "published"]).size().to_dict() == {
        ("agrees", "both finish"): 9,
        ("differs", "release only (actor_update_oom)"): 3,
        ("differs", "release only (weight_sync_oom)"): 6,
    }
