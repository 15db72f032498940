"""Judging a model on its answers: by generation, by the harness, and on held-out conversations."""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import transformers

from tests.support.checkpoints import checkpoint
from tests.support.post_training import PROMPTS, jsonl, questions, turn
from tests.support.starts import SOCKETS
from tests.support.studies import (
    CHAT,
    as_json,
    finetune,
    from_folder,
    horizon,
    plan,
    report,
    tables,
    train,
    trunkline,
)
from trunkline.base.errors import InputError
from trunkline.data.items import asked, checked_items
from trunkline.evaluate import generation
from trunkline.spec.recipes import Generating, RowChoice
from trunkline.store.evaluations import read_evaluation
from trunkline.train.export import export_run

STUDY = ("--configfile", "study.yaml")


def plain_loop(model, tokenizer, prompts, new):
    for turns in prompts:
        inputs = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=new, do_sample=False)
        yield tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def loaded(folder):
    kinds = (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    return [kind.from_pretrained(folder) for kind in kinds]


def metrics_of(study, name):
    run = plan(study).runs[0]
    identity = run.scoring.identities[name]
    return read_evaluation(plan(study).store, run.identity, identity).result


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_batches_give_the_answers_of_a_plain_loop(kind, monkeypatch):
    model, tokenizer = loaded(checkpoint("m", kind))
    expected = list(plain_loop(model, tokenizer, [row["prompt"] for row in PROMPTS], 6))
    rows = [row | {"answer": expected[n] if n % 2 else "no"} for n, row in enumerate(PROMPTS)]
    items = [asked(row, RowChoice(), "here") for row in rows]
    monkeypatch.setitem(generation.BATCH_TOKENS, "cpu", 120)
    model.generation_config.repetition_penalty = 9.0
    scores = generation.score(
        model, tokenizer, 512, items, Generating(max_new_tokens=6, extract=None)
    )
    assert [sample.generated for sample in scores.samples] == expected
    assert list(scores.metrics["exact_match"].amounts) == [0, 1] * 6


def test_a_pattern_finds_the_answer_in_both_texts():
    assert generation.extracted("So.\n#### 72 \n#### 3", "#### (.*)") == "72"
    assert generation.extracted("It is 72.", r"\d+") == "72"
    assert generation.extracted("No idea.", "#### (.*)") is None


def test_a_fine_tune_is_prompted_as_it_was_trained_and_its_answers_are_kept_out_of_bundles():
    rows = [{"prompt": row["prompt"], "completion": f"#### {row['answer']}"} for row in PROMPTS[:3]]
    keys = {"steps": 300, "optimizer": {"lr": 0.01}, "tokenizer": None}
    study = finetune(data={"files": jsonl("rows.jsonl", rows)}, **keys)
    study["evaluations"] = {"said": questions(extract="#### (.*)", max_new_tokens=9)}
    (record,) = train(study)
    export_run(plan(study).store, record, Path("out"))
    expected = list(plain_loop(*loaded("out"), [row["prompt"] for row in PROMPTS], 9))
    samples = as_json("samples", record.identity[:8], *STUDY)["samples"]["said"]
    assert [sample["generated"] for sample in samples] == expected
    assert expected[:3] == [row["completion"] for row in rows]
    assert metrics_of(study, "said")["metrics"] == {"exact_match": 3 / 12}
    shown = trunkline("samples", record.identity[:8], "--wrong", *STUDY).stdout
    assert "item 5: wrong" in shown and "item 1:" not in shown and "3 of 12 answers" in shown
    assert trunkline("bundle", "b.zip", *STUDY).returncode == 0
    with zipfile.ZipFile("b.zip") as archive:
        assert not any(b"Say 1." in archive.read(name) for name in archive.namelist())


def test_held_out_conversations_score_as_they_validate():
    rows = [json.loads(line) for line in CHAT.read_text().splitlines()[:3]]
    rows.append({"messages": [*turn("user", "a"), *turn("assistant", "b")] * 2})
    data = {"files": str(CHAT), "validation_files": jsonl("held.jsonl", rows)}
    keys = from_folder(checkpoint("base"), data=data, max_length=512, validations=1)
    study = finetune(**keys) | {"evaluations": {"held": {"files": "held.jsonl"}}}
    values = tables(study, "evaluations")["evaluations"].query("metric == 'loss'")["value"]
    before, after = train(study)[0].result["validation"]["losses"]
    assert list(values) == pytest.approx([after, before], abs=1e-5)


TASKS = {
    "pick": """\
output_type: multiple_choice
doc_to_text: "{{goal}}"
doc_to_choice: "{{[sol1, sol2]}}"
doc_to_target: label
num_fewshot: 1
fewshot_split: test
""",
    "last": """\
output_type: loglikelihood
doc_to_text: "{{goal}}"
doc_to_target: !function utils.target
""",
    "write": """\
output_type: generate_until
doc_to_text: "{{goal}}"
doc_to_target: sol1
generation_kwargs: {until: ["."], max_gen_toks: 3}
filter_list: [{name: first, filter: [{function: take_first}]}]
""",
}


def own_tasks():
    Path("tasks").mkdir()
    rows = [
        {"goal": f"To get {n},", "sol1": "add" * n, "sol2": "wait", "label": n % 2}
        for n in range(1, 9)
    ]
    pd.DataFrame(rows).to_csv("tasks/i.csv", index=False)
    Path("tasks/README.md").write_text("Three tasks.")
    data = (
        "dataset_path: csv\ndataset_kwargs: {data_files: {test: tasks/i.csv}}\ntest_split: test\n"
    )
    for name, text in TASKS.items():
        Path(f"tasks/{name}.yaml").write_text(f"task: {name}\n{data}{text}")
    Path("tasks/utils.py").write_text("def target(doc):\n    return ' ' + doc['sol2']\n")


def test_the_harness_gives_its_own_numbers_with_each_items_score():
    import lm_eval
    from lm_eval.tasks import TaskManager

    own_tasks()
    study = finetune(
        **from_folder(checkpoint("base")), choose_by={"evaluation": "t", "metric": "pick/acc"}
    )
    study["evaluations"] = {"t": {"harness": list(TASKS), "include_path": "tasks"}}
    (record,) = train(study)
    export_run(plan(study).store, record, Path("out"))
    manager = TaskManager(include_path="tasks", include_defaults=False)
    theirs = lm_eval.simple_evaluate(
        "hf", "pretrained=out", list(TASKS), device="cpu", task_manager=manager, bootstrap_iters=0
    )
    expected = {
        f"{task}/{key}".removesuffix(",none"): value
        for task, values in theirs["results"].items()
        for key, value in values.items()
        if "," in key and "stderr" not in key
    }
    result = metrics_of(study, "t")
    assert result["metrics"] == pytest.approx(expected, rel=1e-4)
    assert result["items"] == dict.fromkeys(expected, 8) | {"last/perplexity": 1}
    best = tables(study, "evaluations")["evaluations_best"].set_index("metric")["better"]
    assert (set(best["pick/acc"]), set(best["last/perplexity"])) == ({1}, {-1})
    assert len(as_json("samples", record.identity, *STUDY)["samples"]["t"]) == 8
    assert trunkline("bundle", "b.zip", *STUDY).returncode == 0
    for path, added in (("tasks/i.csv", "Go,a,b,0\n"), ("tasks/utils.py", "MORE = 1\n")):
        before = plan(study).runs[0].scoring.identities
        Path(path).write_text(Path(path).read_text() + added)
        assert plan(study).runs[0].cached and plan(study).runs[0].scoring.identities != before


def test_one_process_scores_all_and_each_function_sees_only_its_own_files(monkeypatch):
    Path("a.py").write_text(
        "import os, torch\ndef probe(model, tokenizer):\n"
        "    torch.set_default_dtype(torch.float64)\n"
        "    model.lm_head.weight.zero_()\n    return os.getpid()\n"
    )
    Path("b.py").write_text(
        "import os, sys, torch\ndef probe(model, tokenizer):\n"
        "    assert 'a' not in sys.modules and torch.ones(1).dtype == torch.float32\n"
        "    assert model.lm_head.weight.any()\n    return os.getpid()\n"
    )
    own = {name: {"function": f"{name}:probe", "try_first": False} for name in "ab"}
    study = horizon(horizons=[1]) | {"evaluations": own | {"said": questions()}}
    assert [len(run.scoring.jobs) for run in plan(study).runs] == [1]
    train(study)
    assert metrics_of(study, "a")["metrics"] == metrics_of(study, "b")["metrics"]
    Path("c.py").write_text(
        "def probe(model, tokenizer):\n    return len(open('se' + 'cret').read())"
    )
    Path("secret").write_text("abc")
    own["a"]["sources"], own["c"] = "secret", {"function": "c:probe", "try_first": False}
    monkeypatch.setenv(SOCKETS, "")
    with pytest.raises(InputError, match=r'evaluations\.c: the code reads "secret"'):
        train(study | {"evaluations": own})


NORM = """\
def probe(model, tokenizer):
    norm = sum(weight.norm().item() for weight in model.parameters())
    return {"hits": norm, "misses": -norm, "acc": [norm / 1000] * 2, "same": 1}
"""


def chosen(kind, choose_by, **keys):
    Path("lab.py").write_text(NORM)
    probe = {
        "function": "lab:probe",
        "higher_is_better": ["hits", "acc", "same"],
        "try_first": False,
    }
    return kind(choose_by=choose_by, **keys) | {"evaluations": {"p": probe, "said": questions()}}


def test_a_fine_tune_is_chosen_and_compared_in_its_metrics_own_direction():
    lines = {"slow": {"grid": {"lr": [0.001, 0.002]}}, "fast": {"grid": {"lr": [0.05, 0.1]}}}
    keys = {"lines": lines, "baseline": "slow", "winner_seeds": [1, 2, 3], "steps": 2}
    made = report(chosen(finetune, {"evaluation": "p", "metric": "hits"}, **keys), "finetune")
    runs, best = made["finetune"], made["finetune_best"]
    assert list(best["lr"]) == [0.002, 0.1] == list(runs[runs["winner_seed"]]["lr"].unique())
    assert (best["lead"] > 0).all()
    (gap,) = made["finetune_comparison"].to_dict("records")
    means = runs[runs["winner_seed"]].groupby("line")["score"].mean()
    assert [gap["value_a"], gap["value_b"]] == pytest.approx([means["slow"], means["fast"]])
    assert 0 < gap["gap_low"] < gap["gap"] == pytest.approx(means["fast"] - means["slow"])
    assert '**fast is better than slow** in hits on "p"' in made["text"]


def test_pretraining_goes_by_an_error_rate_and_a_list_by_its_mean():
    both = [{"evaluation": "p", "metric": "acc"}, "said"]
    study = chosen(
        horizon, {"evaluation": "p", "metric": "acc"}, grid={"lr": [0.001, 0.1]}, horizons=[1]
    )
    made = report(study, "horizon")
    runs, best = made["horizon_runs"], pd.read_csv("results/tables/horizon_best.csv").iloc[0]
    assert (best["lr"], best["loss_mean"]) == (0.1, pytest.approx(1 - runs["score"].max()))
    assert 'The best error rate (1 - accuracy) on "p"' in made["text"]
    study["horizon"]["choose_by"] = both
    means = tables(study, "horizon")["horizon_runs"]["score"]
    assert list(means) == pytest.approx(list(runs["score"] / 2))
    study["horizon"]["choose_by"] = {"evaluation": "p", "metric": "misses"}
    report(study, "horizon")
    assert pd.read_csv("results/tables/horizon_best.csv").iloc[0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("keys", "choose_by", "cause"),
    [
        ({"extract": "(a"}, None, "no regular expression"),
        ({"extract": "(a)(b)"}, None, "several groups"),
        ({"answer_field": "gold"}, None, 'line 1: no field "gold"'),
        ({"choices_field": "c"}, None, 'has no meaning with "generate"'),
        ({}, {"evaluation": "e", "metric": "acc"}, 'no metric "acc". It has: exact_match'),
        ({}, ["e", "text"], "their mean would say nothing"),
        ({}, {"evaluation": "own", "metric": "hits"}, "not known whether more"),
    ],
)
def test_a_bad_question_or_choice_is_refused_while_planning(keys, choose_by, cause):
    Path("lab.py").write_text(NORM)
    others = {"text": {"files": str(CHAT)}, "own": {"function": "lab:probe"}}
    with pytest.raises(InputError, match=cause):
        plan(finetune(choose_by=choose_by) | {"evaluations": {"e": questions(**keys), **others}})


def test_nested_choices_are_read_and_other_forms_are_sent_to_the_harness():
    choices = [{"text": "milk", "label": "A"}, {"text": "honey", "label": "B"}]
    row = {"question": {"stem": "Bees make", "choices": choices}, "answerKey": "B"}
    fields = {"context_field": "question.stem", "choices_field": "question.choices"}
    (item,) = checked_items(
        "choices", [("", row)], RowChoice(answer_field="answerKey", **fields), ""
    )
    assert item == {"context": "Bees make", "choices": ["milk", "honey"], "answer": 1}
    Path("c.csv").write_text("question,choice0,choice1,answer\nBees make,milk,honey,1\n")
    for file in (
        "c.csv",
        jsonl("two.jsonl", [{"goal": "a", "sol1": "b", "sol2": "c", "label": 0}]),
    ):
        done = trunkline("evaluate", "gpt2", file, "--metric", "multiple_choice")
        assert done.returncode == 2 and "lm-evaluation-harness" in done.stderr
