"""A fine-tune by a script that knows nothing of Trunkline."""

import json
from pathlib import Path

import pytest
import transformers

from tests.support.checkpoints import TEMPLATE, checkpoint
from tests.support.post_training import ROWS, jsonl, questions
from tests.support.studies import CHAT, ROOT, identities, plan, report, tables, train
from trunkline.base.errors import InputError
from trunkline.train.export import export_run

# It saves the model that it is given, with another template, and prints as the Trainer does.
SCRIPT = """\
import argparse, pathlib, shutil
parser = argparse.ArgumentParser()
for name in ("model", "out", "lr", "beta", "seed", "data"):
    parser.add_argument(f"--{name}")
given = parser.parse_args()
out = pathlib.Path(given.out, "final")
shutil.copytree(given.model, out, copy_function=shutil.copyfile)
template = out / "chat_template.jinja"
template.write_text("SCRIPT " + template.read_text())
(out.parent / "notes.txt").write_text(open(given.data).read())
for step in (10, 20, 30):
    print({"loss": 60 / step, "grad_norm": 1.5, "learning_rate": float(given.lr), "step": step})
    print({"eval_loss": abs(step / 10 - 2) + float(given.beta), "step": step})
"""
COMMAND = "{python} my.py --model {model} --lr {lr} --beta {beta} --seed {seed} --out {output}"
COMMAND += " --data {data}"


def scripted(**changes):
    if not Path("base").exists():
        checkpoint("base")
        Path("my.py").write_text(SCRIPT)
        Path("rows.txt").write_text("my rows")
    keys = {"model": {"folder": "base"}, "data": {"files": "rows.txt"}, "options": {"beta": 0.5}}
    keys |= {"trainer": {"command": COMMAND}} | changes
    return {"finetune": {key: value for key, value in keys.items() if value is not None}}


def test_a_scripts_runs_are_swept_ranked_by_their_last_loss_and_scored_with_its_tokenizer():
    study = scripted(options=None, grid={"beta": [0.5, 0.25], "lr": [0.01]})
    study["evaluations"] = {"said": questions(), "held": {"files": str(CHAT), "limit": 2}}
    made = report(study, "finetune")
    runs = made["finetune"].set_index("option_beta")
    assert runs["val_loss"].to_dict() == {0.25: 1.25, 0.5: 1.5}
    assert runs.loc[0.25, ["winner", "steps", "first_loss", "final_loss"]].tolist() == [
        True,
        30,
        6,
        2,
    ]
    steps = made["finetune_steps"].query(f"identity == '{runs['identity'][0.25]}'")
    assert steps[["step", "loss"]].to_numpy().tolist() == [[10, 6], [20, 3], [30, 2]]
    assert "nan" not in made["text"].replace("Provenance", "")
    assert [path.read_text() for path in Path("results").rglob("notes.txt")] == ["my rows"] * 2
    scores = report(study, "evaluations")["evaluations_best"].query("metric == 'loss'")
    assert scores["mean"].nunique() == 2, "the same weights, with another template"
    store = plan(study).store
    export_run(store, store.read(runs["identity"][0.25]), Path("out"))
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == f"SCRIPT {TEMPLATE}"

    before = identities(study)
    for path in (Path("rows.txt"), Path("my.py")):
        path.write_text(path.read_text() + "\nprint()")
        assert not set(before) & set(before := identities(study))


def test_later_stages_go_on_with_the_tokenizer_that_a_script_saved():
    start = {"model": {"stage": "finetune"}, "steps": 2, "max_length": 200}
    pairs = {"objective": "dpo", "data": {"files": jsonl("pairs.jsonl", ROWS["dpo"])}}
    stages = {
        "sft": start | {"data": {"files": str(CHAT)}},
        "dpo": start | pairs | {"model": {"stage": "sft"}},
    }
    study = scripted() | {"stages": {name: {"finetune": keys} for name, keys in stages.items()}}
    study["evaluations"] = {"said": questions(limit=2)}
    *_, last = train(study)
    export_run(plan(study).store, last, Path("out"))
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == f"SCRIPT {TEMPLATE}"
    assert list(tables(study, "stages")["stages"]["stage"]) == ["base", "finetune", "sft", "dpo"]


def test_the_shipped_trl_script_needs_no_dummy_and_its_state_is_its_curve():
    checkpoint("base")
    data = {"files": jsonl("pairs.jsonl", ROWS["dpo"])}
    script = ROOT / "config/examples/dpo_script.py"
    command = (
        f"{{python}} {script} --model {{model}} --data {{data}} --beta {{beta}} --out {{output}}"
    )
    keys = {"model": {"folder": "base"}, "data": data, "options": {"beta": 0.1}}
    (record,) = train({"finetune": keys | {"trainer": {"command": command}}})
    assert record.result["steps"] == [1, 2]
    assert record.result["losses"][0] == pytest.approx(0.6931, abs=1e-4)
    assert "rewards/margins" in json.dumps(record.result["logged"])


def test_a_script_may_have_neither_model_nor_data_and_what_it_wrote_is_never_lost():
    Path("my.sh").write_text('echo {} > "$1/adapter_config.json"')
    with pytest.raises(
        InputError, match=r"only an adapter.*What it wrote is in results/trainer-out"
    ):
        train({"finetune": {"trainer": {"command": "sh my.sh {output}"}}})
    assert len(list(Path("results/trainer-outputs").rglob("adapter_config.json"))) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"trainer": {"command": COMMAND + " {betta}"}},
            'placeholder "betta". Did you mean "beta"',
        ),
        ({"trainer": {"command": COMMAND + " {learning-rate}"}}, 'placeholder "learning-rate"'),
        ({"trainer": {"command": COMMAND.replace("{output}", "out")}}, 'needs "{output}"'),
        ({"steps": 3}, 'never hear of "steps", so put "{steps}" into the command'),
        ({"grid": {"gamma": [1, 2]}}, 'never hear of "options.gamma"'),
        ({"packing": True}, 'never hear of "packing", so leave it out'),
        ({"data": None}, 'has "{data}", and the study gives no "data.files"'),
        ({"trainer": {"command": COMMAND.replace("{seed}", "1")}, "seeds": [1, 2]}, '"{seed}"'),
        ({"prune": "race"}, 'the runs of a "trainer" cannot be stopped'),
        ({"budget": {"tokens": 99}}, 'the cost of a "trainer" cannot be known'),
    ],
)
def test_what_a_script_would_not_honour_is_refused_while_planning(changes, cause):
    with pytest.raises(InputError, match=cause):
        plan(scripted(**changes))
