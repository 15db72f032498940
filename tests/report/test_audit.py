"""The audit: on real logs with known faults, on planted ones, and on a study's own runs."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.support.project import RUNS, Project
from tests.support.studies import OUTSIDE, ROOT, horizon, report, trunkline
from tests.tables.test_logs import NAMES, outside, written
from trunkline.analysis.winners import winners
from trunkline.importing.imported import imported_runs
from trunkline.importing.logs.runs import assemble, counted
from trunkline.report.audit import audit, overview
from trunkline.studies.horizon.audit import winner_findings
from trunkline.studies.imported.tables import listed_tables


def serious(runs):
    return {(f.run, f.check): f.message for f in audit(runs) if f.severity != "note"}


def checks(runs):
    return {check for _, check in serious(runs)}


@pytest.mark.parametrize(
    "name",
    ["logs/wandb_sampled.csv", "as-found/train_stats_pasted.txt", "as-found/sweep_runs.json"],
)
def test_a_healthy_file_gets_no_warning(name):
    assert serious(outside(name)) == {}


def test_the_real_logs_get_their_known_findings(capsys):
    assert audit(outside("logs/llmc_main.log")) == []
    found = serious(outside("logs/llmc_stdout_nan_timelimit.log"))
    assert {check for _, check in found} == {"non_finite", "cut_short"}
    assert (
        "step 902 of 19,560, cut by the time limit"
        in found["llmc_stdout_nan_timelimit", "cut_short"]
    )
    found = serious(outside("logs/nanogpt_stdout.log"))
    assert "1.6097 at step 800 to 4.2661 at step 2,000" in found["nanogpt_stdout", "overfitting"]
    assert any(
        "eval_g5_loss rises" in f.message
        for f in audit(outside("logs/hf_multi_eval.trainer_state.json"))
    )
    (stats,) = outside("as-found/train_stats_pasted.txt")
    assert "the JSON stands twice" in capsys.readouterr().err
    assert (round(overview(stats)["tail_loss"], 4), len(stats.totals)) == (1.4215, 3)


def test_the_run_list_has_two_short_runs_and_two_without_partners():
    found = serious(outside("as-found/trackio_run_list.txt"))
    assert set(found) == {
        *(("peft-nll-4096", "cut_short"), ("peft-chunked_nll-8192", "cut_short")),
        *(
            ("peft-chunked_nll-8192", "missing_partner"),
            ("qwen3-1.7b-ulysses-v2-nll", "missing_partner"),
        ),
    }
    assert "step 76" in found["peft-nll-4096", "cut_short"]
    assert "17 pairs" in found["peft-chunked_nll-8192", "missing_partner"]
    assert not any("memory" in message for message in found.values())


def test_the_model_that_never_trained_is_found_out():
    found = serious(outside(name := "as-found/trackio_table_pasted.txt"))
    star, other = "nice-star-11", "run-20250822-001613"
    both = {(run, check) for run in (star, other) for check in ("zero_gradient", "no_learning")}
    assert set(found) == both | {(star, "restart"), (other, "equal_curves")}
    assert found[other, "equal_curves"].startswith("21 of 21 losses")
    done = trunkline("audit", OUTSIDE / name, "--json")
    assert done.returncode == 1
    assert list(json.loads(done.stdout)["findings"][0]) == ["run", "check", "severity", "message"]


def curve(seed, count=200, noise=0.05):
    fall = 2 + 3 * np.linspace(1, 30, count) ** -0.7
    return fall + np.random.default_rng(seed).normal(0, noise, count)


def run_of(name="r", **metrics):
    return assemble(name, {key: counted(values) for key, values in metrics.items()})


@pytest.mark.parametrize("count", [12, 60, 2000])
@pytest.mark.parametrize("noise", [0.01, 0.2])
def test_healthy_curves_are_rarely_warned_of_and_flat_ones_mostly(count, noise):
    healthy = (
        run_of(loss=curve(n, count, noise), val_loss=curve(~n % 999, 12, 0.02)) for n in range(100)
    )
    assert sum(bool(checks([run])) for run in healthy) <= 3
    flat = (run_of(loss=np.random.default_rng(n).normal(3, noise, count)) for n in range(100))
    assert sum(checks([run]) == {"no_learning"} for run in flat) >= 85


STEPS = np.arange(200)


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"loss": np.where(STEPS > 150, np.nan, curve(0))}, {"non_finite"}),
        ({"loss": curve(0) * 1e15}, {"absurd_loss"}),
        ({"loss": curve(0) + 3 * (abs(STEPS - 100) < 3)}, {"spike"}),
        ({"loss": curve(0) + 3 * (STEPS == 100)}, set()),
        ({"loss": curve(0) + 3 * (STEPS > 150)}, {"divergence"}),
        ({"loss": curve(0), "grad_norm": STEPS * 0, "lr": STEPS}, {"zero_gradient"}),
        ({"loss": curve(0), "grad_norm": STEPS * 0, "lr": STEPS * 0}, set()),
        ({"loss": curve(0), "val_loss": 2 + abs(STEPS - 80) / 100}, {"overfitting"}),
        ({"loss": curve(0) * 0 - 0.01, "reward": STEPS}, set()),
    ],
)
def test_a_planted_fault_is_found_and_nothing_else(metrics, expected):
    assert checks([run_of(**metrics)]) == expected


def test_equal_curves_are_a_fault_only_under_different_settings():
    def pair(rate):
        return [
            run_of(name, loss=curve(0), lr=STEPS * 0 + lr) for name, lr in (("a", 1), ("b", rate))
        ]

    assert (checks(pair(1)), checks(pair(2))) == (set(), {"equal_curves"})
    assert checks(written("name,lr,loss\na,1,3.123456789012\nb,2,3.123456789012\n")) == {
        "equal_curves"
    }


def test_totals_that_disagree_are_named_and_a_checkpoint_is_no_fault():
    stats = json.loads((ROOT / "resources/published/train_stats.json").read_text())
    ((_, message),) = serious(written(json.dumps(stats | {"n_tokens": 64_188_400}))).items()
    assert message.startswith(
        "n_tokens is 64,188,400, but train_seconds x tokens_per_second gives 32,094,200"
    )
    history = [{"step": n + 1, "loss": loss} for n, loss in enumerate(curve(0))]
    (finding,) = audit(written(json.dumps({"log_history": history, "max_steps": 900})))
    assert (finding.check, finding.severity) == ("cut_short", "note")


@pytest.mark.parametrize(("gap", "expected"), [(0.001, {"seed_noise"}), (0.5, set())])
def test_a_winner_within_seed_noise_is_warned_of(gap, expected):
    rows = [
        {
            "lr": lr,
            "seed": seed,
            "loss": 3 + gap * abs(lr - 2) + 0.01 * seed * (lr == 1) - 0.009 * (lr == 1),
        }
        for lr in (1, 2, 3)
        for seed in range(3)
    ]
    runs = pd.DataFrame(rows).assign(method="sync", horizon=1, tokens=9)
    runs.loc[runs["lr"] == 3, "loss"] += 1
    assert {finding.check for finding in winner_findings(runs, winners(runs))} == expected


def test_a_studys_own_audit_is_in_its_summary():
    found = report(horizon(grid={"lr": [0.01, 1e12], "clip": [1e6, 1e7]}, seeds=[1, 2]), "horizon")
    table = found["horizon_audit"]
    assert set(table.query("check == 'non_finite'")["severity"]) == {"note"}
    assert set(table.query("severity != 'note'")["check"]) == {
        "equal_curves",
        "grid_edge",
        "seed_noise",
    }
    assert "**Warning.** sync: the runner-up is within seed noise" in found["text"]
    assert found["text"].count("The best lr is at an edge") == 1


def test_a_row_of_an_imported_sweep_has_a_validation_loss_and_no_curve(tmp_path):
    (path := tmp_path / "old.csv").write_text("seed,tokens,loss\n1,1000,3.5\n2,1000,3.25\n")
    listed = imported_runs([{"name": "old", "paths": [path], "tokens_per_step": None}])
    rows = listed_tables(listed)["imported_runs"]
    assert list(rows["val_loss"]) == [3.5, 3.25]
    assert rows[["last_step", "tail_loss"]].isna().all(axis=None)


def test_imported_runs_are_marked_and_are_no_cache_hits(tmp_path):
    project = Project.create(tmp_path / "project")
    project.set_study(study := horizon())
    assert len(project.run(RUNS)) == 2
    own = (project.root / RUNS).rename(project.root / "earlier.csv").read_text()
    (project.root / "results/store").rename(project.root / "unused")
    log = project.root / "their.log"
    log.write_text(
        "".join(f"{n} train {loss}\n{n} val {loss + 0.1}\n" for n, loss in enumerate(curve(0)))
    )
    imported = {NAMES[0]: "earlier.csv", NAMES[1]: {"files": "*.log", "tokens_per_step": "0.1k"}}
    project.set_study(study | {"imported": imported})
    assert len(project.run()) == 2
    table = project.table("horizon_runs")
    assert list(table["method"][2:]) == ["'=1+1, sync (imported)"] * 2 + ["$x_1$ (imported)"]
    assert (list(table["imported"]), table["tokens"].iloc[-1]) == ([False] * 2 + [True] * 3, 19_900)
    assert table["identity"][2:].isna().all()
    assert (project.root / RUNS).read_text().splitlines()[1][:99] == own.splitlines()[1][:99]
    assert set(project.table("horizon_best")["method"]) == {"sync"}

    log.write_text(log.read_text() + "200 train nan\n")
    assert project.run() == []
    text = (project.root / "results/summary.md").read_text()
    assert r"**Error.** \$x_1\$ (imported): train_loss is not finite" in text
    project.set_study(study)
    assert project.run() == []
    assert not list(project.root.glob("results/*/imported*"))
