"""Stages: lines and seeds that carry on, what a change trains again, and the results of each."""

import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

from tests.support.checkpoints import checkpoint
from tests.support.post_training import ROWS, jsonl, questions
from tests.support.project import Project
from tests.support.stand_ins import StandIns, launch
from tests.support.studies import (
    CHAT,
    as_json,
    finetune,
    from_folder,
    horizon,
    plan,
    tables,
    train,
    write,
)
from trunkline.base.errors import InputError
from trunkline.train.export import export_run

DATA = {"files": str(CHAT), "max_rows": 8, "validation_fraction": 0.25}


def after(stage, **keys):
    own = {"model": {"stage": stage}, "data": DATA, "steps": 2, "max_length": 96, "validations": 1}
    return {"finetune": own | keys}


def pretraining(**keys):
    return horizon(horizons=[1], model={"context": 96}, batch_size=1, **keys)


def pipeline(**last):
    keys = {"optimizers": {"adamw": {}, "muon": {}}, "baseline": "muon", "winner_seeds": [7, 8]}
    stages = {"last": after("finetune", **last)}
    return pretraining(**keys) | after("horizon", grid={"lr": [0.01, 0.03]}) | {"stages": stages}


@pytest.fixture
def quickly(monkeypatch):
    """Train with stand-ins for the arithmetic, and return the finished plan."""
    StandIns(monkeypatch)

    def run(study):
        launch(plan(study))
        return plan(study)

    return run


def rows_of(planned, part):
    recipes = {run.identity: run.job.recipe for run in planned.parts[part].runs}
    rows = [row | {"identity": key} for key, row in planned.parts[part].rows]
    return pd.DataFrame(rows).assign(
        parent=lambda t: [[*recipes[k].made_from, ""][0] for k in t["identity"]]
    )


def test_lines_seeds_and_the_baseline_carry_on_through_every_stage(quickly):
    study = pipeline()
    planned = quickly(study)
    first, second, third = (rows_of(planned, part) for part in planned.sections)
    for earlier, later, name in ((first, second, "optimizer"), (second, third, "parent_line")):
        parents = earlier.set_index("identity").loc[later["parent"]]
        assert list(parents["seed"]) == list(later["seed"])
        assert list(parents[name]) == list(later["parent_line"])
    assert sorted(third["seed"]) == [7, 7, 8, 8, 42, 42]
    assert set(third.query("winner_seed")["seed"]) == {7, 8}
    runs = tables(study, "finetune")["finetune"]
    assert set(third["parent"]) == set(runs.query("winner")["identity"])
    made = tables(study, "stages.last.finetune")
    (gap,) = made["finetune_comparison"].to_dict("records")
    assert (gap["a"], gap["b"], gap["seeds"]) == ("muon", "adamw", 2)
    assert list(made["finetune_best"]["line"]) == ["adamw", "muon"]


def test_a_stages_own_lines_multiply_and_winner_narrows(quickly):
    lines = {"full": {}, "lora": {"lora": {"rank": 2}}}
    study = pipeline(lines=lines, seeds=[42, 9], baseline="full")
    study["stages"]["one"] = after("last", model={"stage": "last", "winner": ["lora", "muon"]})
    planned = quickly(study)
    last, one = (rows_of(planned, f"stages.{name}.finetune") for name in ("last", "one"))
    assert last.groupby(["line", "parent_line"])["parent"].nunique().tolist() == [2] * 4
    assert set(one["parent"]) == set(
        last.query("line == 'lora' and parent_line == 'muon'")["identity"]
    )
    gaps = tables(study, "stages.last.finetune")["finetune_comparison"]
    assert {("full, adamw", "lora, adamw"), ("full, muon", "lora, muon")} <= set(
        zip(gaps["a"], gaps["b"], strict=True)
    )


def test_a_change_trains_only_what_follows_it(quickly):
    study = pipeline()
    before = {run.identity for run in quickly(study).runs}
    study["evaluations"] = {"said": questions()}
    assert plan(study).decided and not any(part.missing for part in plan(study).parts.values())
    study["stages"]["last"]["finetune"]["steps"] = 3
    assert [bool(part.missing) for part in plan(study).sections.values()] == [False, False, True]
    study["finetune"]["steps"] = 3
    planned = quickly(study)
    kept = [{run.identity for run in part.runs} <= before for part in planned.sections.values()]
    assert kept == [True, False, False]


def test_the_plan_bounds_every_stage_and_a_stage_has_its_own_budget(quickly):
    study = pipeline(grid={"lr": [0.01, 0.02, 0.04]}, budget={"tokens": 13_000}, prune="none")
    write(study)
    bound = as_json("plan", "--configfile", "study.yaml")
    assert list(bound) == ["horizon", "finetune", "stages"]
    assert [line["name"] for line in bound["stages"]["last"]["lines"]] == ["adamw", "muon"]
    section = quickly(study).parts["stages.last.finetune"]
    assert 6 <= len(section.runs) <= bound["stages"]["last"]["runs"] < 10
    assert 0 < section.budget.spent <= 13_000
    status = as_json("status", "--configfile", "study.yaml")
    assert status["stages"]["last"]["done"] == len(section.runs)


def test_any_stage_can_pretrain_and_the_order_in_the_file_does_not_matter(quickly):
    study = {
        "stages": {"b": after("a"), "twin": after("a"), "a": after("pre"), "pre": pretraining()}
    }
    planned = quickly(study)
    assert [name.split(".")[1] for name in planned.sections] == ["pre", "a", "b", "twin"]
    assert planned.is_finished and Path("results/stages/pre/tables/horizon_runs.csv").exists()
    del study["stages"]["twin"]
    quickly(study)
    assert not list(Path("results/stages/twin").rglob("*.csv"))


def test_forgetting_a_run_takes_all_its_later_stages(quickly):
    planned = quickly(pretraining() | after("horizon") | {"stages": {"last": after("finetune")}})
    first, second, _ = (run.identity for run in planned.runs)
    as_json("forget", second, "--configfile", "study.yaml")
    assert planned.store.identities() == [first]


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ({"a": after("b"), "b": after("a")}, "b.finetune.model: .* a starts from b starts from a"),
        ({"a": after("a")}, "a circle: a starts from a"),
        (
            {"a": after("sft")},
            'stages.a.finetune.model: no stage is named "sft". The study has: hor',
        ),
        ({"a": after("horizon", model={"stage": "horizon", "winner": "x"})}, "names 0 lines"),
        ({"a": {}}, 'exactly one of "horizon" and "finetune"'),
        ({"finetune": after("horizon")}, "has a meaning of its own"),
        ({"a/b": after("horizon")}, "only letters, digits"),
        (
            {
                "a": after("horizon", data={"files": str(CHAT)}, grid={"lr": [1, 2]}),
                "b": after("a"),
            },
            "nothing picks a winner",
        ),
    ],
)
def test_a_bad_stage_is_refused_by_name(stages, cause):
    with pytest.raises(InputError, match=cause):
        plan(pretraining() | {"stages": stages})


def test_a_stage_starts_from_the_weights_that_the_one_before_exports():
    lora = finetune(**from_folder(checkpoint("base"), lora={"rank": 2}, data=DATA, max_length=96))
    study = lora | {"stages": {"next": after("finetune", optimizer={"lr": 1e-30})}}
    first, second = train(study)
    assert second.result["validation"]["losses"][0] == pytest.approx(
        min(first.result["validation"]["losses"][1:]), abs=1e-5
    )
    for name, record in (("first", first), ("second", second)):
        export_run(plan(study).store, record, Path(name))
    load = transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(load("first").state_dict(), load("second").state_dict())


def test_a_pipeline_runs_through_snakemake_and_its_bundle_redraws(tmp_path, monkeypatch):
    project = Project.create(tmp_path / "project")
    monkeypatch.chdir(project.root)
    pairs = {"objective": "dpo", "data": {"files": jsonl("pairs.jsonl", ROWS["dpo"])}}
    dpo = after("finetune", **pairs, grid={"beta": [0.1]}, choose_by="held")
    study = pretraining() | after("horizon") | {"stages": {"d-p-o": dpo, "last": after("d-p-o")}}
    study["evaluations"] = {"held": {"files": str(CHAT), "limit": 2}}
    project.set_study(study)
    assert len(project.run()) == 4
    stages = project.table("stages").query("metric == 'loss'").fillna("")
    assert list(zip(stages["stage"], stages["from_stage"], strict=True)) == [
        *(("horizon", ""), ("finetune", "horizon"), ("d-p-o", "finetune"), ("last", "d-p-o"))
    ]
    own = pd.read_csv("results/stages/last/tables/evaluations_best.csv").query("metric == 'loss'")
    assert list(own["mean"]) == list(stages["mean"])[2:]
    summary, page = (Path(f"results/summary.{end}").read_text() for end in ("md", "html"))
    assert "after finetune, " in summary and "**last against base is undecided**" in summary
    assert page.count("<figure>") == len(list(Path("results").glob("**/figures/*.png")))
    assert project.run() == [] and "Nothing to be done" in project.output
    assert project.call("trunkline", "partial").returncode == 0
    assert Path("results/partial/stages/last/figures/finetune.png").exists()

    assert project.call("trunkline", "bundle", "b.zip").returncode == 0
    zipfile.ZipFile("b.zip").extractall(tmp_path / "elsewhere")
    shutil.rmtree(project.root / "results/store")
    redrawn = Project(tmp_path / "elsewhere")
    assert redrawn.run() == []
    assert redrawn.table("stages").equals(project.table("stages"))
