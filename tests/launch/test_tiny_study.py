"""The tiny study, whole, from a wheel that is installed outside the checkout."""

import json
import re
import subprocess
import sys

import pandas as pd
import pytest

import trunkline
from tests.support.project import OFFLINE, Project
from tests.support.starts import warm_servers
from tests.support.studies import ROOT
from trunkline.studies.reference import unexplained

TINY = ("--configfile", "config/tiny.yaml")
COLUMNS = {
    "horizon_runs": "identity method horizon lr beta1 beta2 seed tokens start_tokens status loss",
    "horizon_best": "method horizon tokens lr beta1 beta2 seeds loss_mean loss_sd at_grid_edge",
    "horizon_fit": "method E A alpha alpha_low alpha_high holdout_error",
    "variants": "variant seed status_a status_b max_loss_gap median_loss_gap peak_ratio time_ratio "
    "verdict",
    "reproduction": "claim published ours comparable verdict",
    "oom_pairs": " ".join(pd.read_csv(ROOT / "resources/published/oom_pairs.csv").columns),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    subprocess.run([sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", root, ROOT], check=True)
    project = Project.installed(root, *root.glob("*.whl"))
    with warm_servers(project.python):
        assert len(project.run(*TINY)) == 20
        yield project


@pytest.mark.parametrize("folder", ["results", "results/published"])
def test_every_target_of_the_contract_is_there(project, folder):
    results = project.root / folder
    for name, columns in COLUMNS.items():
        table = pd.read_csv(results / "tables" / f"{name}.csv")
        assert list(table.columns)[: len(columns.split())] == columns.split()
        assert len(table)
    for name in ("horizon", "variants", "oom"):
        assert b"/FontFile2" in (results / "figures" / f"{name}.pdf").read_bytes()
        assert (results / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert f"figures/{name}.png" in (results / "summary.md").read_text()


def test_every_column_that_is_written_has_a_meaning(project):
    paths = list(project.root.glob("results/**/tables/*.csv"))
    assert len(paths) > 30
    for path in paths:
        assert unexplained(path.stem, pd.read_csv(path).columns) == [], path


def test_the_sweeps_other_figures_are_there(project):
    for name in ("figures/horizon_lr", "figures/horizon_curves", "published/figures/horizon_lr"):
        assert b"/FontFile2" in (project.root / "results" / f"{name}.pdf").read_bytes()
    assert "only the direction" in (project.root / "results/summary.md").read_text()


def test_loss_falls_with_the_horizon_and_each_winner_is_inside_the_grid(project):
    best = project.table("horizon_best")
    assert (best["loss_mean"].diff().dropna() < 0).all()
    assert not best["at_grid_edge"].any()


def test_the_chunked_loss_agrees_in_less_memory(project):
    pairs = project.table("variants")
    assert set(pairs["verdict"]) == {"agrees"}
    assert (pairs["peak_ratio"] < 0.5).all()
    assert len(project.table("variants_steps")) == 2 * 2 * 6


def test_an_arm_runs_out_of_memory_and_the_summary_calls_it_a_demonstration(project):
    pairs = project.table("oom_pairs")
    assert list(pairs["release_success"]) == [1, 1]
    assert list(pairs["resident_failure_kind"].fillna("")) == ["", "actor_update_oom"]
    assert "This study is a demonstration" in (project.root / "results/summary.md").read_text()


def test_every_training_log_shows_progress(project):
    identities = [path.parent.name for path in project.entries()]
    for identity in identities:
        (log,) = (project.root / "results/logs").glob(f"{identity}.*.log")
        assert re.search(r"step \d+/\d+ .* left", log.read_text())


def test_afterwards_everything_is_cached(project):
    assert project.run(*TINY) == []
    assert "Nothing to be done" in project.output
    plan = json.loads(project.call("trunkline", "plan", "--json", *TINY).stdout)
    assert {name: (s["cached"], s["tokens_to_train"]) for name, s in plan.items()} == {
        "horizon": (16, 0),
        "variants": (2, 0),
        "oom": (2, 0),
    }


def test_the_report_is_one_file_with_captions_tables_and_provenance(project):
    project.run("--report", "report.html", *TINY)
    report = (project.root / "report.html").read_text()
    assert not re.search(r"""<(script|link|img)[^>]*(src|href)=["']?http""", report)
    for words in (
        "The best validation loss at",
        "horizon_best.tex",
        "provenance.csv",
        "summary.html",
    ):
        assert words in report
    page = (project.root / "results/summary.html").read_text()
    assert (page.count("data:image/png"), page.count("<figcaption>")) == (6, 6)
    assert list(project.table("provenance")["runs"]) == [16, 2, 2]


def test_the_workflow_has_no_lints(project):
    assert project.call("snakemake", "--lint", *TINY).returncode == 0


def test_a_notebook_gets_the_tables_and_fits(project):
    results = trunkline.load(project.root)
    assert list(results["horizon_best"]["horizon"]) == [5, 10, 20, 40]
    (fit,) = results["horizon_fit"].itertuples()
    predicted = results.fits["sync"].prediction(1e6)["loss"]
    assert predicted == pytest.approx(fit.E + fit.A * 1e6**-fit.alpha)
    with pytest.raises(KeyError, match='Did you mean "horizon_best"'):
        results["horizon_bst"]


def test_the_default_study_plans_with_no_flag(tmp_path):
    trained = Project.create(tmp_path / "default").run("-n")
    assert len({re.search(r"horizon=\d+", label)[0] for label in trained if "lr=" in label}) >= 5
    published_names = {"baseline", "gaccum", "packing", "long-seq", "untied-emb", "no-gc"}
    assert published_names <= {label.split()[0] for label in trained}
