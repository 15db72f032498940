"""Fine-tuning sweeps: their grids, their validation, their winners and their weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import TEMPLATE, checkpoint
from tests.support.project import Project
from tests.support.studies import (
    CHAT,
    CORPUS,
    as_json,
    finetune,
    from_folder,
    horizon,
    identities,
    opened,
    plan,
    prepared,
    report,
    tables,
    train,
    trunkline,
    variants,
)
from trunkline.base.errors import InputError
from trunkline.data.rows import IGNORED
from trunkline.train.export import export_run

DATA = {"files": str(CHAT), "max_rows": 24, "validation_fraction": 0.25}
RATES = [0.00001, 0.0001, 0.001, 0.003, 0.01, 0.03]


def swept(**changes):
    study = finetune(**{"data": DATA, "epochs": 2, "steps": None, "validations": 4} | changes)
    if "lr" in changes.get("grid", {}):
        del study["finetune"]["optimizer"]
    return study


def held_out_loss(model, study):
    """By Transformers' own loss, one row at a time."""
    rows, total, count = opened(study).held_out, 0, 0
    for (span,) in rows.rows:
        ids = torch.from_numpy(rows.tokens[span].astype(np.int64))[None]
        labels = ids.where(torch.from_numpy(rows.mask[span].copy()), IGNORED)
        targets = int((labels[0, 1:] != IGNORED).sum())
        total, count = total + model(ids, labels=labels).loss.item() * targets, count + targets
    return total / count


def test_keys_at_their_old_meaning_keep_the_identity():
    same = [{"schedule": "linear"}, {"seeds": [42]}, {"grid": {"lr": [0.01]}}, {"validations": 3}]
    assert all(identities(finetune(**keys)) == identities(finetune()) for keys in same)


def test_each_epoch_reads_every_row_once_and_none_that_validates():
    run = opened(swept(batch_size=4, accumulation=1))

    def read(steps, rows=None):
        batches = (batch for step in steps for batch in run.batches(step, rows))
        return sorted(tuple(row[row != IGNORED].tolist()) for b in batches for row in b.targets)

    assert (len(run.rows), len(run.held_out), run.planned_steps) == (18, 6, 10)
    assert read(range(1, 6)) == read(range(6, 11))
    assert len(set(read(range(1, 6))) | set(read([1, 2], run.held_out))) == 24


def test_answers_to_one_question_stay_on_one_side_and_a_leak_between_files_is_told():
    rows = [{"prompt": f"q{n % 5}", "completion": f"a{n}"} for n in range(20)]
    for name, part in {
        "rows": rows,
        "other": [*rows[:2], {"prompt": "z", "completion": "y"}],
    }.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, part)))
    split = opened(swept(data={"files": "rows.jsonl", "validation_fraction": 0.3}, tokenizer=None))
    assert split.held_out.counts == {"conversations": 8, "cut": 0, "without_targets": 0}
    study = swept(data={"files": "rows.jsonl", "validation_files": "other.jsonl"}, tokenizer=None)
    assert "2 held-out rows ask what a training row asks" in report(study, "finetune")["text"]


def test_a_datasets_own_split_validates():
    Path("set").mkdir()
    lines = CHAT.read_text().splitlines()
    Path("set/train.jsonl").write_text("\n".join(lines[:9]))
    Path("set/test.jsonl").write_text("\n".join(lines[9:12]))
    run = opened(swept(data={"hub": "set", "validation_split": "test"}, tokenizer=None))
    assert [rows.counts["conversations"] for rows in (run.rows, run.held_out)] == [9, 3]


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_the_best_step_is_the_one_that_is_kept(lora):
    folder = checkpoint("model")
    keys = {"epochs": 24, "schedule": "constant", "optimizer": {"lr": 0.001}, "validations": 8}
    # What it learns is wrong for the rows that validate, so their loss rises. At a higher rate it
    # jumps about, and differently on each processor.
    for name, answer in (("train.jsonl", "ababababab"), ("held.jsonl", "ZQZXQZXQXZ")):
        rows = ({"prompt": f"{name} {n}?", "completion": answer * 3} for n in range(6))
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    data = {"files": "train.jsonl", "validation_files": "held.jsonl"}
    study = swept(**from_folder(folder, data=data, lora=lora, **keys))
    (record,) = train(study)
    steps, losses = record.result["validation"].values()
    assert steps == list(range(0, 49, 6))
    assert min(losses[1:]) < losses[-1] - 0.01
    export_run(plan(study).store, record, Path("out"))
    for model, loss in {"out": min(losses[1:]), folder: losses[0]}.items():
        found = held_out_loss(AutoModelForCausalLM.from_pretrained(model), study)
        assert found == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_two_ranks_validate_and_end_their_epochs_as_one_does(parallel):
    keys = {"optimizer": {"lr": 0.1}, "schedule": "constant", "epochs": 3}
    (one,) = train(swept(batch_size=8, **keys))
    (two,) = train(study := swept(batch_size=4, ranks=2, parallel=parallel, **keys))
    assert two.result["losses"] == pytest.approx(one.result["losses"], abs=2e-3)
    losses = two.result["validation"]["losses"]
    assert losses == pytest.approx(one.result["validation"]["losses"], abs=2e-3)
    export_run(plan(study).store, two, Path("out"))
    found = held_out_loss(AutoModelForCausalLM.from_pretrained("out"), swept(**keys))
    assert found == pytest.approx(min(losses[1:]), abs=1e-5)


def test_a_lora_run_stores_its_adapter_alone_and_exports_either_form():
    folder = checkpoint("model")
    (record,) = train(study := finetune(**from_folder(folder, lora={"rank": 4})))
    stored = plan(study).store.weights_path(record.identity)
    assert [path.name for path in stored.rglob("*.safetensors")] == ["adapter_model.safetensors"]
    command = ("export", record.identity, "--configfile", "study.yaml")
    as_json(*command, "adapter", "--adapter")
    shutil.move(folder, "moved")
    lost = trunkline(*command, "merged")
    assert (lost.returncode, "--base" in lost.stderr, list(Path("merged").glob("*"))) == (
        2,
        True,
        [],
    )
    as_json(*command, "merged", "--base", "moved")
    ids, base = torch.arange(9)[None], AutoModelForCausalLM.from_pretrained("moved")
    before = base(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, "adapter")(ids).logits
    merged = AutoModelForCausalLM.from_pretrained("merged")(ids).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    assert (merged - before).abs().max() > 0.01


def test_a_grid_has_a_winner_by_the_mean_over_seeds_and_grows_by_its_new_runs_alone():
    grid = {"lr": [0.001, 0.02], "lora": [None, {"rank": 2}]}
    made = report(swept(grid=grid, seeds=[1, 2]), "finetune")
    runs, (best,) = made["finetune"], made["finetune_best"].to_dict("records")
    means = runs.groupby(["lr", "lora_rank"], dropna=False)["val_loss"].mean().sort_values()
    assert (len(runs), best["lr"], best["val_loss"]) == (8, means.index[0][0], means.iloc[0])
    assert best["lead"] == pytest.approx(means.iloc[1] - means.iloc[0])
    won = runs.loc[runs["winner"], "val_loss"]
    assert best["val_loss_high"] - best["val_loss"] == pytest.approx(12.706 * won.sem(), rel=1e-4)
    assert (best["at_grid_edge"], best["identity"]) == (True, runs.loc[won.index[0], "identity"])
    assert best["configuration"] == "lr=0.02 lora_rank=none"
    assert "The best of 4 was lr=0.02 lora_rank=none." in made["text"]
    assert Path("results/figures/finetune_grid.png").exists()
    wider = plan(swept(grid=grid | {"lr": [0.001, 0.02, 0.05]}, seeds=[1, 2]))
    assert [run.job.recipe.optimizer.lr for run in wider.runs if not run.cached] == [0.05] * 4


def test_any_key_can_be_in_a_grid_or_in_a_union_of_them():
    grids = [{"schedule": {"kind": ["linear", "cosine"]}, "epochs": [1, 2]}, {"batch_size": 2}]
    recipes = [run.job.recipe for run in plan(swept(grid=grids)).runs]
    found = {(r.schedule.kind, r.epochs, r.batch_size) for r in recipes}
    assert found == {(k, e, 4) for k in ("linear", "cosine") for e in (1, 2)} | {("linear", 2, 2)}


def test_models_with_other_tokenizers_are_ranked_only_on_an_evaluation():
    folders = [checkpoint("one"), checkpoint("two", template="{{ ' ' }}" + TEMPLATE)]
    study = swept(tokenizer=None, epochs=1, grid={"model": [{"folder": f.name} for f in folders]})
    del study["finetune"]["model"]
    assert "each gets a winner of its own" in " ".join(plan(study).warnings())
    assert list(report(study, "finetune")["finetune_best"]["model"]) == ["one", "two"]
    study["evaluations"] = {"prose": {"files": str(CORPUS), "limit": 3}}
    study["finetune"]["choose_by"] = "prose"
    assert not plan(study).sections["finetune"].missing
    made = report(study, "finetune")
    (best,) = made["finetune_best"].to_dict("records")
    assert (best["score"], best["measure"]) == (
        made["finetune"]["score"].min(),
        "prose: bits_per_byte",
    )


def test_the_base_is_scored_beside_the_runs_and_is_no_run_itself():
    folder = checkpoint("model")
    Path("prose.jsonl").write_text("\n".join(CORPUS.read_text().splitlines()[:3]))
    study = swept(**from_folder(folder, lora={"rank": 4}, seeds=[1, 2], epochs=1))
    study["evaluations"] = {"prose": {"files": "prose.jsonl"}}
    made = report(study, "evaluations")
    assert len(plan(study).store.identities()) == len(plan(study).runs) == 2
    best = made["evaluations_best"].query("metric == 'loss'").set_index("line")["mean"]
    assert best["base"] == pytest.approx(
        as_json("evaluate", folder, "prose.jsonl")["metrics"]["loss"]
    )
    run = made["evaluations_seeds"].query("metric == 'loss'").iloc[-1]
    as_json("export", run["identity"], "out", "--configfile", "study.yaml")
    merged = as_json("evaluate", "out", "prose.jsonl")["metrics"]["loss"]
    assert run["value"] == pytest.approx(merged, abs=1e-5)
    gap = made["evaluations_gaps"].query("metric == 'loss'").iloc[0]
    assert gap["gap"] == pytest.approx(best["finetune"] - best["base"])
    assert gap["gap_low"] < gap["gap"] < gap["gap_high"]
    assert "finetune against base" in made["text"]


@pytest.mark.parametrize("policy", ["race", "model"])
def test_pruning_stops_the_hopeless_and_the_winner_is_the_unbroken_run(policy, tmp_path):
    keys = {"grid": {"lr": RATES}, "schedule": {"kind": "cosine", "warmup_percent": 20}}
    study = swept(prune=policy, **keys)
    bound = plan(study).sections["finetune"].cost()["tokens_to_train"]
    made = report(study, "finetune")
    runs, (best,) = made["finetune"], made["finetune_best"].to_dict("records")
    assert "stopped" in set(runs["status"])
    assert runs["steps"].sum() * 4 * 96 <= bound
    assert runs.loc[runs["status"] == "stopped", "steps"].isin([3, 5]).all()
    continued = plan(study).store.read(best["identity"])
    assert continued.result["resumed_from"] in (3, 5)
    (whole,) = train(swept(**keys | {"grid": {"lr": [best["lr"]]}}), store="other")
    assert (whole.identity, whole.result["losses"]) == (
        best["identity"],
        continued.result["losses"],
    )
    weights = (
        next(Path(s).glob(f"weights/{whole.identity}/model-*")) for s in ("other", "results/store")
    )
    assert next(weights).read_bytes() == next(weights).read_bytes()


def test_runs_that_went_to_the_end_are_not_trained_again_to_stop():
    grid = {"lr": [0.0001, 0.01]}
    whole = train(swept(grid=grid))
    assert plan(swept(grid=grid, prune="race")).sections["finetune"].missing[0].tokens_to_train == 0
    first = train(swept(grid=grid, prune="race"))[0].result
    assert first["step_seconds"] == whole[0].result["step_seconds"][:3]
    assert first["validation"]["steps"] == [0, 3]


def test_a_finetune_through_snakemake_starts_from_a_sweeps_winner(tmp_path):
    shape = {"context": 96, "qk_norm": True}
    study = horizon(grid={"lr": [0.0001, 0.02]}, horizons=[1], model=shape, batch_size=1)
    study |= swept(model={"winner": "sync"}, tokenizer=None, epochs=1)
    study["finetune"]["model"] = {"winner": "sync"}
    project = Project.create(tmp_path / "project")
    project.set_study(study)
    assert len(project.run("results/tables/finetune.csv")) == 3
    assert project.run("results/tables/horizon_best.csv", "results/tables/finetune.csv") == []
    runs = project.table("horizon_runs")
    winner, store = runs.loc[runs["loss"].idxmin(), "identity"], project.root / "results/store"
    (record,) = (r for r in train(study, store=str(store)) if r.recipe["kind"] == "finetune")
    assert record.recipe["model"] == {"run": winner}
    planned = plan(study, store=str(store))
    export_run(planned.store, planned.store.read(winner), Path("start"))
    alone = swept(**from_folder("start", epochs=1))
    loss = held_out_loss(AutoModelForCausalLM.from_pretrained("start"), alone)
    assert record.result["validation"]["losses"][0] == pytest.approx(loss, abs=1e-5)


def test_variants_take_epochs_and_schedules():
    base = {"data": {"files": str(CHAT), "max_rows": 10}, "steps": None, "epochs": 2}
    arms = {"a": {}, "b": {"schedule": {"kind": "constant", "warmup_steps": 2}}}
    steps = tables(variants(base, arms=arms), "variants")["variants_steps"]
    assert list(steps.query("arm == 'b'")["lr"]) == [0, 0.005, 0.01, 0.01, 0.01, 0.01]


def test_only_the_winners_weights_stay_if_the_study_says_so():
    study = swept(grid={"lr": [0.0001, 0.01]}, epochs=1) | {"keep": {"weights": "winners"}}
    best = tables(study, "finetune")["finetune_best"]
    as_json("gc", "--delete", "--configfile", "study.yaml")
    assert [path.name for path in Path("results/store/weights").iterdir()] == list(best["identity"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 3}, 'give "steps" or "epochs", not both'),
        ({"seed": 1, "seeds": [2]}, 'give "seed" or "seeds", not both'),
        ({"grid": {"lrr": [1]}}, 'finetune.grid: unknown key "lrr"'),
        ({"grid": {"lora": {"rank": [4, 0]}}}, "finetune.grid.lora.rank: expected greater than 0"),
        ({"grid": {"lr": []}}, 'the list of "lr" is empty'),
        ({"grid": {"seed": [1, 2]}}, 'List them under "seeds"'),
        ({"grid": {"lr": list(range(1, 200)), "batch_size": list(range(1, 99))}}, "the limit is"),
        ({"data": {"files": str(CHAT)}, "prune": "race"}, "it needs rows to validate on"),
        ({"data": {"files": str(CHAT), "validation_files": str(CHAT)}}, "that are trained on"),
        ({"data": DATA | {"validation_files": "x"}}, "not both"),
        ({"data": DATA | {"max_rows": 1}}, "leaves nothing to train on"),
        ({"choose_by": "prose"}, 'no evaluation is named "prose"'),
        ({"budget": {"tokens": 1}}, "finetune.budget: 1 tokens cannot give each line a winner"),
    ],
)
def test_what_cannot_be_swept_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        prepared(swept(**changes))


def test_a_grid_with_nothing_held_out_has_no_winner():
    study = finetune(grid={"batch_size": [2, 4]})
    assert "no run can win" in " ".join(plan(study).warnings())
    made = report(study, "finetune")
    assert (len(made["finetune_best"]), "nothing was held out" in made["text"]) == (0, True)
