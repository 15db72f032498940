"""Fine-tuning data in the forms that people have it in."""

import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import END, checkpoint
from tests.support.studies import CHAT, finetune, from_folder, identities, job_file, opened, plan
from trunkline.base.errors import InputError
from trunkline.store.prepared import prepared_meta
from trunkline.worker.runner import run_job

ASKED, ANSWER = "Add these.\n\n1 and 2", "It is 3."
TURNS = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}]
FORMS = {
    "messages": {"messages": TURNS},
    "completion": {"prompt": ASKED, "completion": ANSWER},
    "completion in turns": {"prompt": TURNS[:1], "completion": TURNS[1:]},
    "parts": {
        "messages": [t | {"content": [{"type": "text", "text": t["content"]}]} for t in TURNS]
    },
    "ShareGPT": {
        "conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]
    },
    "Alpaca": {
        "instruction": "Add these.",
        "input": "1 and 2",
        "output": ANSWER,
        "text": "ignored",
    },
    "Self-Instruct": {
        "instruction": "Add these.",
        "instances": [{"input": "1 and 2", "output": ANSWER}],
    },
    "nulls": {"messages": None, "prompt": ASKED, "completion": ANSWER},
}
# As Qwen3's does, it gives only the last turn a place to think, and drops earlier thoughts.
THINKING = (
    "{% for m in messages %}{{ m.role + '\n' }}"
    "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}"
    "{{ m.content.split('</think>')[-1] + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"))


def lines(*rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"files": [name]}


def taught(folder, data, **changes):
    """Each row's whole text and its targets, and the counts."""
    rows = opened(finetune(**from_folder(folder, data=data, **changes))).rows
    decode, taken = AutoTokenizer.from_pretrained(folder).decode, rows.take(0, len(rows))
    sides = zip(taken.inputs, taken.targets, rows.lengths(0, len(rows)), strict=True)
    return sorted((decode(x[:length]), decode(y[y >= 0])) for x, y, length in sides), rows.counts


EXPECTED = [(f"user\n{ASKED}{END}assistant\n{ANSWER}{END}", ANSWER + END)]


@pytest.mark.parametrize("row", FORMS.values(), ids=FORMS)
def test_each_form_of_a_row_teaches_the_answer_and_its_end(model, row):
    assert taught(model, lines(row))[0] == EXPECTED


def test_each_kind_of_file_gives_the_same_rows(model):
    row = FORMS["messages"]
    Path("list.json").write_text("\ufeff" + json.dumps([row], indent=2), newline="\r\n")
    Path("set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "set/train.parquet")
    named = lines({"q": ASKED, "a": ANSWER}) | {"prompt_field": "q", "completion_field": "a"}
    for data in ({"files": "list.json"}, {"files": "set/train.parquet"}, {"hub": "set"}, named):
        assert taught(model, data)[0] == EXPECTED


def test_fetched_rows_are_tokenized_without_their_source(model):
    Path("set").mkdir()
    lines(FORMS["messages"], FORMS["messages"], name="set/train.jsonl")
    planned = plan(finetune(**from_folder(model, data={"hub": "set", "max_rows": 1})))
    (job,) = planned.to_prepare.values()
    run_job(job_file(job.as_fetch()))
    run_job(job_file(job.model_copy(update={"folder": Path("gone")})))
    assert prepared_meta(planned.store, job.identity)["shards"][0]["rows"] == 1
    assert not list(planned.store.root.glob("data/*/text-*"))


def test_plain_text_is_taught_whole_over_as_many_rows_as_it_takes(model):
    text = " ".join(f"word{number}" for number in range(40))
    Path("book.txt").write_text(text)
    tokens = [*AutoTokenizer.from_pretrained(model).encode(text), 0]
    for data in ({"files": "book.txt"}, lines({"text": text})):
        rows = opened(finetune(**from_folder(model, data=data, max_length=16))).rows
        targets = rows.take(0, len(rows)).targets
        assert sorted(targets[targets >= 0]) == sorted(tokens[1:])
        assert rows.counts == {"conversations": 1, "cut": 0, "without_targets": 0}


def test_the_end_token_is_taught_though_it_is_also_the_padding(model):
    data = lines(FORMS["messages"], {"prompt": "Hi", "completion": "Ho"})
    taken = opened(finetune(**from_folder(model, data=data))).rows.take(0, 2)
    assert (taken.inputs == 0).sum() > 4
    assert (taken.targets == 0).sum(1).tolist() == [1, 1]


def test_a_template_that_rewrites_earlier_turns_still_shows_the_assistants():
    folder = checkpoint("thinking", template=THINKING)
    words = ["Go.", "<think>Hm.</think>Go.", "On.", "Done."]
    roles = ["user", "assistant"] * 2
    row = {"messages": [{"role": r, "content": w} for r, w in zip(roles, words, strict=True)]}
    with pytest.raises(InputError, match=r"line 1: the chat template drops text from turn 2"):
        taught(folder, lines(row))
    ((_, targets),), _ = taught(folder, lines(row) | {"last_turn_only": True})
    assert targets == f"<think></think>Done.{END}\n"
    row["messages"][1]["content"] = "Go."
    ((_, targets),), _ = taught(folder, lines(row))
    assert targets == f"Go.{END}\n<think></think>Done.{END}\n"


def test_rows_that_are_cut_or_have_no_target_are_counted(model):
    long = "word " * 60
    rows = [{"prompt": long, "completion": "x"}, {"prompt": "x", "completion": long}]
    data = lines(*rows, {"messages": TURNS[:1]}, {"messages": []}, FORMS["messages"])
    found, counts = taught(model, data, max_length=64)
    assert counts == {"conversations": 5, "cut": 2, "without_targets": 3}
    assert len(found) == 2


def test_a_choice_of_rows_depends_on_their_content_alone(model):
    rows = CHAT.read_text(encoding="utf-8").splitlines()
    Path("reversed.jsonl").write_text("\n".join(rows[::-1]), encoding="utf-8")
    first, second = (
        taught(model, {"files": name, "max_rows": 5})[0] for name in (str(CHAT), "reversed.jsonl")
    )
    assert first == second
    assert len(first) == 5
    more = [json.loads(row) for row in rows]
    more = [row | {"a": "some text", "b": row["messages"]} for row in more]
    Path("more.jsonl").write_text("\n".join(map(json.dumps, more)))
    choices = [{}, {"max_rows": 5}, {"text_field": "a"}, {"messages_field": "b"}]
    studies = (finetune(data={"files": "more.jsonl", **choice}) for choice in choices)
    assert len({identities(study)[0] for study in studies}) == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n {"text": "a"},\n\n {"txt":\n "b"}\n]', "a.json: line 4: expected"),
        ("a.json", '[\n {"text": "a"},\n 3\n]', "a.json: line 3: each item of the list must be"),
        ("a.json", '[\n {"text": "a"}\n {"text": "b"}]', "a.json: line 3: not JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": 3}', 'a.jsonl: line 3: "text" must be text, not 3'),
        ("a.jsonl", '{"instruction": "a"}', 'a.jsonl: line 1: no field "output"'),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', 'a.jsonl: line 1: no field "content"'),
        ("a.csv", "prompt,completion\na,b", ".csv files are not read"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(model, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        taught(model, {"files": name})


def test_a_malformed_row_of_a_dataset_is_named_by_its_number(model):
    Path("set").mkdir()
    lines({"prompt": "a", "completion": "b"}, {"prompt": "a"}, name="set/train.jsonl")
    with pytest.raises(
        InputError, match='set: row 2 of train: "completion" must be text, not null'
    ):
        taught(model, {"hub": "set"})
