"""A fine-tune's compared lines, with their optimizers, `extend`, fresh seeds and budgets."""

import json
from pathlib import Path

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from tests.studies.finetune.test_sweep import held_out_loss, swept
from tests.support.stand_ins import StandIns, launch
from tests.support.studies import (
    CHAT,
    horizon,
    identities,
    opened,
    plan,
    report,
    tables,
    train,
)
from trunkline.base.errors import InputError
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.store.ledger import entries
from trunkline.train.export import export_run
from trunkline.trial.finetune_arm import open_run
from trunkline.trial.launcher import Launcher

FULL = {"grid": {"lr": [0.003, 0.01]}}
LORA = {"lora": {"rank": 2}, "grid": {"lr": [0.01, 0.03]}}


def compared(**changes):
    study = swept(**{"epochs": None, "steps": 8, "tokenizer": None, "max_length": 256} | changes)
    if "optimizer" not in changes:
        study["finetune"].pop("optimizer", None)
    return study


@pytest.fixture
def in_this_process(monkeypatch):
    """Real training, without a process for each run."""
    from trunkline.train.finetune_run import run_single
    from trunkline.train.ranks import Ranks

    def run(launcher, _):
        job = launcher.job
        opened = open_run(job, job.recipe, torch.device("cpu"), Ranks())
        result = run_single(opened, job, launcher.folder) | {"device_name": "cpu"}
        return json.loads(json.dumps(result))

    monkeypatch.setattr(Launcher, "run", run)


def check_gap(made, a, b, seeds):
    """The gap is scipy's paired t interval over the winners' runs with these seeds."""
    runs, (gap,) = made["finetune"], made["finetune_comparison"].to_dict("records")
    won = runs[runs["winner"] & runs["seed"].isin(seeds)].pivot(
        index="seed", columns="line", values="val_loss"
    )
    expected = stats.ttest_rel(won[b], won[a]).confidence_interval()
    assert (gap["a"], gap["b"], gap["seeds"]) == (a, b, len(seeds))
    assert gap["gap"] == pytest.approx((won[b] - won[a]).mean())
    assert (gap["gap_low"], gap["gap_high"]) == pytest.approx(expected)
    return gap


def test_lora_against_full_with_extend_and_fresh_seeds(in_this_process):
    keys = {"lines": {"lora": LORA, "full": FULL}, "baseline": "full", "extend": ["lr"]}
    made = report(compared(**keys, seeds=[1], winner_seeds=[7, 8, 9]), "finetune")
    runs, best = made["finetune"], made["finetune_best"].set_index("line")
    for name, line in runs[~runs["winner_seed"]].groupby("line"):
        assert best.loc[name, "lr"] == line.loc[line["val_loss"].idxmin(), "lr"]
        assert line["lr"].min() < best.loc[name, "lr"] < line["lr"].max()
        assert len(line) == best.loc[name, "configs"] > 2
    assert runs.loc[runs["winner_seed"], "winner"].all() and runs["winner_seed"].sum() == 6
    assert runs.loc[runs["line"] == "lora", "lora_rank"].eq(2).all()
    gap = check_gap(made, "full", "lora", [7, 8, 9])
    assert gap["gap_low"] > 0
    assert "**lora is worse than full** in validation loss" in made["text"]
    assert "also chose the settings" not in made["text"] and "not fair" not in made["text"]


def test_muon_against_adamw_under_pruning(in_this_process):
    keys = {"optimizers": {"adamw": None, "muon": {"momentum": 0.9}}, "prune": "race"}
    study = compared(
        **keys, grid={"lr": [1e-4, 1e-3, 0.003, 0.01, 0.03]}, seeds=[1], winner_seeds=[7, 8]
    )
    made = report(study, "finetune")
    runs = made["finetune"]
    assert list(runs["optimizer_function"]) == list(runs["line"]) == list(runs["optimizer"])
    assert (runs.loc[runs["winner_seed"], "status"] == "completed").all()
    assert runs["winner_seed"].sum() == 4 and (runs["status"] == "stopped").any()
    assert check_gap(made, "adamw", "muon", [7, 8])["configs_b"] == 5


def test_an_entry_has_the_runs_of_a_study_of_its_own():
    lines = {"full": FULL, "lora": LORA, "short": {"steps": 2, "optimizer": {"lr": 0.5}}}
    section = {"grid": {"lr": [1.0], "weight_decay": [0, 0.1]}}
    alone = [
        compared(grid=FULL["grid"] | {"weight_decay": [0, 0.1]}),
        compared(lora={"rank": 2}, grid=LORA["grid"] | {"weight_decay": [0, 0.1]}),
        compared(steps=2, optimizer={"lr": 0.5}, grid={"weight_decay": [0, 0.1]}),
    ]
    assert identities(compared(lines=lines, **section)) == [i for s in alone for i in identities(s)]


def test_lines_are_compared_if_they_differ_in_one_name_and_share_their_tokens(
    monkeypatch,
):
    StandIns(monkeypatch)
    lines = {"a": {}, "b": {"batch_size": 2}, "cut": {"max_length": 200}}
    made = tables(compared(lines=lines, optimizers={"adamw": None, "lion": None}), "finetune")
    pairs = set(zip(*(made["finetune_comparison"][end] for end in "ab"), strict=True))
    within = {(f"{line}, adamw", f"{line}, lion") for line in lines}
    assert pairs == within | {(f"a, {name}", f"b, {name}") for name in ("adamw", "lion")}


def test_muon_is_torchs_on_the_hidden_matrices_beside_adamw():
    run = opened(compared(optimizer={"function": "muon", "lr": 0.01}, schedule="constant", steps=3))
    ours, theirs = run.new_trainer(3), run.new_trainer(3)
    weights = dict(theirs.model.named_parameters())
    hidden = [w for name, w in weights.items() if "proj" in name]
    rest = [w for name, w in weights.items() if "proj" not in name]
    peers = [
        torch.optim.Muon(hidden, lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, weight_decay=0),
    ]
    theirs.descend = lambda _: [peer.step() for peer in peers]
    for step in (1, 2, 3):
        ours.update(run.batches(step))
        theirs.update(run.batches(step))
    torch.testing.assert_close(dict(ours.model.named_parameters()), weights)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"adamw"}))
def test_every_optimizer_goes_on_exactly_from_a_stop_and_keeps_what_it_validated(
    name, lora, in_this_process
):
    keys = {"optimizer": {"function": name, "lr": 0.01}, "lora": lora}
    study = compared(**keys, prune="race")
    *_, stopped = sorted(train(study), key=lambda record: len(record.result["losses"]))
    (whole,) = train(compared(**keys, validations=1), store="elsewhere")
    assert stopped.result["resumed_from"] == 4
    assert stopped.result["losses"] == whole.result["losses"]
    losses = stopped.result["validation"]["losses"]
    assert losses[-1] == whole.result["validation"]["losses"][-1] < losses[0]
    export_run(plan(study).store, stopped, Path("out"))
    found = held_out_loss(AutoModelForCausalLM.from_pretrained("out"), compared(**keys))
    assert found == pytest.approx(min(losses[1:]), abs=1e-5)


def test_two_ranks_train_with_muon_as_one_does():
    keys = {"optimizer": {"function": "muon", "lr": 0.01}, "steps": 4}
    (one,), (two,) = train(compared(**keys, batch_size=8)), train(compared(**keys, ranks=2))
    assert two.result["losses"] == pytest.approx(one.result["losses"], abs=2e-3)


@pytest.mark.parametrize("prune", ["none", "race", "model"])
def test_a_budget_holds_beside_the_horizons_and_gives_each_line_a_winner(prune, monkeypatch):
    StandIns(monkeypatch)
    grid, run_tokens = {"lr": [1e-4, 1e-3, 0.003, 0.01, 0.03, 0.1]}, 8 * 4 * 32
    keys = {"lines": {"full": {}, "lora": {"lora": {"rank": 2}}}, "grid": grid, "prune": prune}
    keys |= {"seeds": [1, 2], "winner_seeds": [7], "budget": {"tokens": 12 * run_tokens}}
    rows = ({"prompt": f"{n}?", "completion": "yes"} for n in range(12))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"files": "rows.jsonl", "validation_fraction": 0.25}
    study = horizon(budget={"tokens": 20_000}, model={"context": 32}) | compared(
        **keys, data=data, max_length=32
    )
    study["finetune"]["model"] = {"winner": "sync"}
    launch(plan(study))
    done = plan(study)
    spent = {}
    for name, section in done.sections.items():
        charges = entries(done.store, section.budget.allowance.ledger)
        spent[name] = sum(entry["tokens"] for entry in charges)
    made = tables(study, "finetune")
    assert spent["finetune"] == made["finetune"]["steps"].sum() * 4 * 32
    assert 6 * run_tokens < spent["finetune"] <= 12 * run_tokens and 0 < spent["horizon"] <= 20_000
    assert list(made["finetune_best"]["line"]) == ["full", "lora"]
    assert made["finetune_comparison"]["gap"].notna().all()


def test_a_budget_with_no_policy_is_told_of_the_model():
    keys = {"grid": {"lr": [0.01, 0.03]}, "budget": {"tokens": "1M"}}
    for make in (compared, horizon):
        assert '"prune: model" finds better' in " ".join(plan(make(**keys)).warnings())
        assert "prune" not in " ".join(plan(make(**keys, prune="none")).warnings())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lines": {"a": {"seeds": [1]}}}, 'finetune.lines.a: all lines share "seeds"'),
        ({"lines": {"a": {"lorra": {}}}}, 'finetune.lines.a: unknown key "lorra"'),
        ({"lines": {"a": {"optimizers": {"muon": None}}}}, 'all lines share "optimizers"'),
        ({"lines": {"a": {"grid": {"lr": [-1]}}}}, "finetune.lines.a.grid.optimizer.lr: expected"),
        ({"lines": {"a": {"grid": 3}}}, "finetune.lines.a.grid: expected keys with lists"),
        ({"lines": {"a": {"extend": "lr"}}}, 'finetune.lines.a.extend: "lr" needs two values'),
        ({"lines": {"a": FULL}, "baseline": "b"}, 'baseline: no method or entry is named "b"'),
        ({"lines": {"a": FULL}, "optimizers": {"muon": FULL}}, '"optimizer.lr" is set by both'),
        ({"model": None, "lines": {"a": {}}}, "finetune.lines.a"),
        ({"optimizer": {"function": "lab:mine"}}, 'schedule_free, and not "lab:mine"'),
        ({"optimizer": {"momentum": 0.9}}, '"momentum" is a setting of muon, which no run'),
        (
            {"optimizers": {"adamw": {"momentum": 0.9}, "muon": None}},
            'optimizers.adamw: "momentum"',
        ),
        ({"optimizers": {"muon": None}, "parallel": "fsdp2", "ranks": 2}, "with adamw alone"),
        ({"grid": {"steps": [4, 8]}, "extend": ["steps"]}, "changes how many tokens"),
        (
            {"grid": {"max_length": [64, 96]}, "extend": "max_length"},
            "part of the model or the data",
        ),
        (FULL | {"extend": "lr", "budget": {"tokens": "1M"}}, 'except with "prune: model"'),
        ({"data": {"files": str(CHAT)}, "winner_seeds": [1]}, "nothing is held out"),
        ({"seed": 1, "winner_seeds": [1]}, '1 is in both "seeds" and "winner_seeds"'),
    ],
)
def test_what_cannot_be_compared_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        plan(compared(**changes))
