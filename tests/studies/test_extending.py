"""A new model option and a new kind of study, each from one file and one registration."""

import json

import pytest

from tests.support.project import RUNS, Project
from tests.support.studies import finetune, horizon, train

OPTION = """
from trunkline.spec.setting import Setting

SPARKLE = Setting("sparkle", bool, False, "model", "Make the weights sparkle.")
"""
KIND = '''
from trunkline.plan.kind import Figure, Kind, TableRule
from trunkline.plan.section import Section
from trunkline.spec.base import Seeds, Spec
from trunkline.studies.finetune.spec import FinetuneStudy


class LuckStudy(Spec):
    run: FinetuneStudy
    """The fine-tune to repeat."""
    seeds: Seeds = [1, 2]
    """The seeds to try our luck with."""


def plan(context, study):
    from trunkline.studies.finetune.plan import plan_finetune

    parts = [plan_finetune(context, study.run.model_copy(update={"seed": s})) for s in study.seeds]
    runs = [part.runs[0] for part in parts]
    return Section(runs, parts[0].data, [(run.identity, {}) for run in runs])


def tables(stored):
    import pandas as pd

    rows = [(run.recipe["seed"], run.result["losses"][-1]) for run, _ in stored.runs]
    return {"luck": pd.DataFrame(rows, columns=["seed", "loss"])}


def draw(tables, stem):
    from trunkline.report.style import figure

    with figure(stem, 2) as canvas:
        canvas.subplots().plot("seed", "loss", "o", data=tables("luck"))


def words(tables):
    yield "## Luck"
    yield f"{len(tables('luck'))} seeds were tried."


LUCK = Kind(
    name="luck",
    description="One fine-tune with several seeds.",
    spec=LuckStudy,
    plan=plan,
    tables=TableRule("luck_tables", tables, ("luck",)),
    figures=(Figure("luck", "The last loss of each seed.", ("luck",), draw),),
    words=words,
)
'''


@pytest.fixture
def project(tmp_path):
    """A project in the working directory, so that it shares its store with `train`."""
    return Project.create(tmp_path)


def register(path, tuple_name, module, name):
    """Import `name` in a registry's file, and add it to the end of the registry."""
    before, after = path.read_text().split(f"\n{tuple_name} = (\n")
    after = after.replace("\n)\n", f"\n    {name},\n)\n", 1)
    path.write_text(f"{before}\nfrom {module} import {name}\n{tuple_name} = (\n{after}")


def reference(project):
    done = project.call("trunkline.studies.reference", "config/README.md")
    assert done.returncode == 0, done.stdout
    return (project.root / "config/README.md").read_text(encoding="utf-8")


def test_a_new_model_option_reaches_the_grid_the_tables_and_the_reference(project):
    (before,) = train(horizon(horizons=[1]))
    package = project.copy_package()
    (package / "spec/sparkle.py").write_text(OPTION)
    register(package / "spec/settings.py", "SETTINGS", "trunkline.spec.sparkle", "SPARKLE")

    # False is a value, which replaces the section's true. At its default the option trains nothing.
    models = {"plain": {"sparkle": False}, "tuned": {"grid": {"model.sparkle": [False, True]}}}
    project.set_study(horizon(horizons=[1], model={"sparkle": True}, models=models))
    assert project.run(RUNS) == ["sync tuned horizon=1 lr=0.01 sparkle=True seed=42"]
    runs = project.table("horizon_runs")
    assert list(runs["sparkle"]) == [False, False, True]
    assert list(runs["identity"] == before.identity) == [True, True, False]
    record = project.root / "results/store/runs" / runs["identity"][2] / "record.json"
    assert json.loads(record.read_text())["recipe"]["model"]["sparkle"] is True

    page = reference(project)
    assert "| `sparkle` | false | Make the weights sparkle. |" in page
    assert "| `sparkle` |  | Values for `model.sparkle`. |" in page


def test_a_new_kind_of_study_reaches_the_plan_the_tables_and_the_reference(project):
    package = project.copy_package()
    (package / "studies/luck.py").write_text(KIND)
    register(package / "studies/kinds.py", "REGISTERED", "trunkline.studies.luck", "LUCK")
    project.set_study({"luck": {"run": finetune()["finetune"], "seeds": [3, 4]}})
    assert project.run("-n") == [f"llama with random weights seed={seed}" for seed in (3, 4)]

    # The same recipes under another section are the same runs, and these start faster.
    losses = [train(finetune(seed=seed))[0].result["losses"][-1] for seed in (3, 4)]
    assert project.run() == []
    assert list(project.table("luck")["loss"]) == pytest.approx(losses, rel=1e-12)
    assert (project.root / "results/figures/luck.pdf").exists()
    page = (project.root / "results/summary.html").read_text()
    assert "2 seeds were tried." in page
    assert "The last loss of each seed." in page

    page = reference(project)
    assert "| `luck` |  | One fine-tune with several seeds. |" in page
    assert "| `seeds` | `1`, `2` | The seeds to try our luck with. |" in page
