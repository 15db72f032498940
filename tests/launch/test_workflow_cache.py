"""The cache, through real Snakemake."""

import os
import shutil
import time

import pytest
import yaml

from tests.support.project import FIGURE, RUNS, Project
from tests.support.starts import COLD
from tests.support.studies import horizon, oom, variants

BOTH = ["sync horizon=1 lr=0.001 seed=42", "sync horizon=4 lr=0.001 seed=42"]


def study(**changes):
    base = {"data": {"files": ["corpus.jsonl"]}, "horizons": [1, 4], "grid": {"lr": [0.001]}}
    return horizon(**base | changes)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("original"))
    project.set_study(study())
    assert project.run("-n") == BOTH
    assert not (project.root / "results" / "store").exists()
    assert project.run() == BOTH
    return project


@pytest.fixture
def project(original, tmp_path):
    return original.copy(tmp_path / "it's a $copy")


def test_a_trunks_horizons_share_a_process_and_a_log(project):
    project.set_study(study(horizons=[1, 2, 4, 5], seeds=[42, 43]))
    assert len(project.run(RUNS)) == 6
    assert sorted(job.count("horizon=") for job in project.started) == [2, 4]
    runs = project.table("horizon_runs").query("seed == 43")
    logs = [next(project.root.glob(f"results/logs/{key}.*.log")) for key in runs["identity"]]
    (log,) = {path.resolve() for path in logs}
    assert log.read_text().count("continuing from step") == 3


def test_a_second_run_does_nothing(original):
    for arguments in ([], ["-n"], [FIGURE]):
        assert original.run(*arguments) == []
        assert "Nothing to be done" in original.output


@pytest.mark.parametrize(
    ("change", "new"),
    [
        ({"grid": {"lr": [0.001, 0.002]}}, [label.replace("0.001", "0.002") for label in BOTH]),
        ({"seeds": [42, 43]}, [label.replace("42", "43") for label in BOTH]),
        ({"horizons": [1, 4, 6]}, ["sync horizon=6 lr=0.001 seed=42"]),
        ({"horizons": [1, 2, 4]}, ["sync horizon=2 lr=0.001 seed=42"]),
    ],
    ids=["lr", "seed", "last horizon", "middle horizon"],
)
def test_growing_the_study_trains_only_the_new_runs(project, change, new):
    project.set_study(study(**change))
    assert project.run(RUNS) == new
    runs = project.table("horizon_runs")
    assert len(runs) == 2 + len(new)
    assert ((runs["start_tokens"] > 0) == (runs["horizon"] > 1)).all()


def touch_everything(project):
    for path in project.root.rglob("*"):
        os.utime(path)


def reorder_keys(project):
    project.set_study({"horizon": dict(reversed(study(horizons=[4, 1])["horizon"].items()))})


def respell_numbers(project):
    text = yaml.safe_dump(study(horizons=[1.0, 4.0]))
    assert "0.001" in text
    project.set_study(text.replace("0.001", "1e-3"))


def move_corpus(project):
    (project.root / "corpus.jsonl").rename(project.root / "config" / "my text.jsonl")
    project.set_study(study(data={"files": ["config/my text.jsonl"]}))


def edit_rule(project):
    rules = project.root / "workflow" / "rules" / "train.smk"
    assert '"trunkline run' in rules.read_text()
    rules.write_text(rules.read_text().replace('"trunkline run', '"true; trunkline run'))


def delete_metadata(project):
    shutil.rmtree(project.root / ".snakemake")


def delete_prepared_data(project):
    shutil.rmtree(project.root / "results" / "store" / "data")


@pytest.mark.parametrize(
    "disturb",
    [
        touch_everything,
        reorder_keys,
        respell_numbers,
        move_corpus,
        edit_rule,
        delete_metadata,
        delete_prepared_data,
    ],
)
def test_what_decides_no_result_trains_nothing(project, disturb):
    before = (project.root / RUNS).read_bytes()
    disturb(project)
    assert project.run(RUNS) == []
    assert (project.root / RUNS).read_bytes() == before


def test_forceall_trains_nothing_and_draws_the_same_bytes(project):
    before = (project.root / FIGURE).read_bytes()
    # Cold, since all warm processes go through a set in the same order.
    assert project.run("--forceall", **COLD) == []
    assert "figure" in project.output
    assert (project.root / FIGURE).read_bytes() == before


def test_one_changed_byte_of_the_corpus_retrains(project):
    corpus = project.root / "corpus.jsonl"
    stamp, before = corpus.stat(), project.table("horizon_runs")
    corpus.write_bytes(corpus.read_bytes().replace(b"The", b"Tha", 1))
    os.utime(corpus, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert project.run(RUNS) == BOTH
    assert set(project.table("horizon_runs")["identity"]).isdisjoint(before["identity"])


def test_one_changed_hyperparameter_retrains(project):
    before = project.table("horizon_runs")
    assert project.run(RUNS, "--config", "horizon={optimizer: {weight_decay: 0.2}}") == BOTH
    assert set(project.table("horizon_runs")["loss"]).isdisjoint(before["loss"])


@pytest.mark.parametrize("by_hand", [False, True], ids=["forget", "deleted by hand"])
def test_a_dropped_run_is_retrained_and_the_figure_redrawn(project, by_hand):
    project.run(FIGURE)
    before, drawn = project.table("horizon_runs"), (project.root / FIGURE).stat().st_mtime
    identity = before["identity"][1]
    if by_hand:
        shutil.rmtree(project.root / "results" / "store" / "runs" / identity)
    else:
        assert project.call("trunkline", "forget", identity[:8]).returncode == 0
    assert project.run(FIGURE) == BOTH[1:]
    assert (project.root / FIGURE).stat().st_mtime > drawn
    assert project.table("horizon_runs")["loss"].equals(before["loss"])


def test_an_empty_store_retrains(project):
    assert project.run(RUNS, "--config", "store=results/another store") == BOTH


def test_there_and_back_always_leaves_the_current_study(project):
    def shown():
        files = [FIGURE, RUNS, "results/figures/horizon.png", "results/summary.md"]
        return [(project.root / name).read_bytes() for name in files]

    a = shown()
    (project.root / "b.yaml").write_text(yaml.safe_dump(study(horizons=[2]) | oom()))
    assert len(project.run("--configfile", "b.yaml")) == 2
    b = shown()
    assert all(x != y for x, y in zip(a, b, strict=True))
    assert (project.root / "results/figures/oom.pdf").exists()

    delete_metadata(project)
    tomorrow = time.time() + 86_400
    for path in (project.root / "results").rglob("*"):
        os.utime(path, (tomorrow, tomorrow))
    assert project.run() == []
    assert shown() == a
    assert not (project.root / "results/figures/oom.pdf").exists()

    # With one target, the other files of the study before must not pass for this one's.
    assert project.run(FIGURE, "--configfile", "b.yaml") == []
    assert (project.root / FIGURE).read_bytes() == b[0]
    assert (project.root / "results/summary.md").read_text().startswith("**OUTDATED")


def test_a_dry_run_of_another_study_leaves_this_one_current(original):
    assert len(original.run("-n", "--config", "horizon={seeds: [1]}")) == 2
    assert original.run() == []
    assert "Nothing to be done" in original.output


def test_changed_figure_code_redraws(project):
    project.run(FIGURE)
    before = (project.root / FIGURE).read_bytes()
    style = project.copy_package() / "report" / "style.py"
    style.write_text(style.read_text().replace('.width"], 0.7)', '.width"], 1.4)'))
    assert project.run(FIGURE) == []
    assert (project.root / FIGURE).read_bytes() != before


def test_the_horizon_figure_trains_nothing_of_the_other_studies(project):
    project.set_study(study(horizons=[1, 2, 4]) | variants() | oom())
    assert project.run(FIGURE) == ["sync horizon=2 lr=0.001 seed=42"]
    assert project.run(FIGURE) == []
    assert "Nothing to be done" in project.output
    assert project.run("-n") == ["baseline seed=42"] * 2
