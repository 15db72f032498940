"""Bad input and bad runs, through real Snakemake."""

import pytest

from tests.support.project import Project
from tests.support.studies import horizon, oom


@pytest.fixture
def project(tmp_path):
    project = Project.create(tmp_path / "project")
    (project.root / "empty.txt").touch()
    (project.root / "blank.txt").write_text(" \n" * 10_000)
    return project


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"grid": {"learning_rate": [0.1]}},
            'config/config.yaml: horizon.grid: unknown key "learning_rate". Did you mean "lr"?',
        ),
        ({"data": {"files": ["gone.txt"]}}, 'horizon.data.files: "gone.txt" does not exist'),
        ({"data": {"files": ["empty.txt"]}}, 'horizon.data.files: "empty.txt" is empty'),
        ({"horizons": [1, 1000]}, "horizon.data: the corpus is too small: horizon 1000"),
        ({"schedule": {"warmup_steps": 44}}, "44 steps is longer than the first fork"),
    ],
)
def test_a_bad_study_gives_one_line_before_any_job(project, change, message):
    project.set_study(horizon(**change))
    output = project.refusal()
    assert message in output.splitlines()[-1]
    assert "Job" not in output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": {"files": ["blank.txt"]}}, "horizon.data: the corpus is empty"),
        ({"horizons": [1, 15]}, "horizon.data: the corpus is too small: horizon 15"),
    ],
)
def test_data_found_wanting_when_tokenized_stops_every_section(project, change, message):
    project.set_study(horizon(**change) | oom())
    output = project.refusal()
    assert message in output
    assert ": train " not in output


def test_cuda_without_a_gpu_never_falls_back(project):
    project.set_study(horizon(seeds=[1, 2]) | {"device": "cuda"})
    output = project.refusal(CUDA_VISIBLE_DEVICES="")
    assert 'the study asks for "device: cuda"' in output
    assert output.count(": train ") == 1


def test_a_target_of_an_absent_section_is_named(project):
    project.set_study(horizon())
    assert 'this target needs the "oom" section' in project.refusal("results/figures/oom.pdf")


def test_a_diverged_run_is_a_result_and_the_sweep_goes_on(project):
    project.set_study(horizon(grid={"lr": [0.01, 1e12]}))
    assert len(project.run()) == 4
    runs = project.table("horizon_runs").set_index("lr")
    assert set(runs.loc[1e12, "status"]) == {"diverged"}
    assert runs.loc[1e12, "loss"].isna().all()
    assert list(project.table("horizon_best")["lr"]) == [0.01, 0.01]
    assert "4 runs, of which 2 diverged" in (project.root / "results/summary.md").read_text()
    assert project.run() == []
