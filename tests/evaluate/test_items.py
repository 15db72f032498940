"""An evaluation's items as people write them, and bad ones, which are refused before training."""

import gzip
import json
from datetime import date
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest

from tests.support.corpora import QUESTIONS, decoded, mixed, write_questions, write_rows
from tests.support.studies import horizon, plan, prepared
from trunkline.base.errors import InputError
from trunkline.data.stored_items import read_items


def items(study=None, **evaluation):
    planned = prepared((study or horizon()) | {"evaluations": {"e": evaluation}})
    return read_items(planned.store, planned.runs[0].scoring.jobs[0].evaluations[0].recipe.data)


def test_questions_are_the_same_in_every_form():
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in QUESTIONS)
    Path("windows.jsonl").write_text(lines, encoding="utf-8-sig", newline="\r\n")
    Path("packed.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("list.json").write_text(json.dumps(QUESTIONS, indent=2))
    pd.DataFrame(QUESTIONS).to_parquet("rows.parquet")
    for name, answer in (
        ("letters", lambda row: "ABC"[row["answer"]]),
        ("digits", lambda row: str(row["answer"])),
        ("floats", lambda row: float(row["answer"])),
        ("texts", lambda row: row["choices"][row["answer"]]),
    ):
        write_questions(f"{name}.ndjson", [row | {"answer": answer(row)} for row in QUESTIONS])
    for path in [*Path().glob("*.*json*"), Path("rows.parquet")]:
        if path.stem in ("windows", "packed.jsonl", "list", "rows") or path.suffix == ".ndjson":
            assert items(files=str(path), metric="multiple_choice") == QUESTIONS, path


def test_a_dataset_with_labelled_choices_is_read_by_its_own_fields():
    Path("arc").mkdir()
    choices = {"text": ["a rock", "a bird"], "label": ["1", "2"]}
    write_questions("arc/test.jsonl", [{"question": "Which?", "choices": choices, "key": "1"}] * 3)
    fields = {"context_field": "question", "answer_field": "key"}
    found = items(hub="arc", metric="multiple_choice", limit=2, **fields)
    assert found == [{"context": "Which?", "choices": ["a rock", "a bird"], "answer": 0}] * 2


def test_a_function_gets_dates_and_decimals_as_text():
    pd.DataFrame({"when": [date(2020, 1, 2)], "sum": [Decimal("1.50")]}).to_parquet("rows.parquet")
    Path("lab.py").write_text("def probe(model, tokenizer, rows): pass")
    assert items(files="rows.parquet", function="lab:probe") == [
        {"when": "2020-01-02", "sum": "1.50"}
    ]


def test_a_corpus_gives_exactly_the_documents_that_are_held_out_of_it():
    training, validation = decoded(prepared(horizon()))
    assert items(corpus="data") == items(mixed(), corpus="web") == validation
    assert not set(training) & set(validation)


def test_the_names_and_order_of_files_decide_nothing():
    write_rows("a.jsonl", ["first"])
    write_rows("b.jsonl", ["second"])
    assert items(files=["a.jsonl", "b.jsonl"], limit=1) == items(
        horizon() | {"store": "other"}, files=["b.jsonl", "a.jsonl"], limit=1
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": 2}, '"answer" is 2, which is out of range: its 2 choices are numbered 0 to 1'),
        ({"answer": -1}, "out of range"),
        ({"answer": True}, "out of range"),
        ({"answer": "C"}, "out of range"),
        ({"answer": "1", "choices": ["1", "0"]}, "the text or label of one choice and the place"),
        (
            {"choices": {"text": ["a", "b"], "label": ["1", "2"]}},
            "label of one choice and the place",
        ),
        ({"choices": ["only"]}, '"choices" must be a list of two or more'),
        ({"choices": ["a", " "]}, 'one of its "choices" is empty'),
        ({"choices": ["a", 2]}, '"choices" must be text, not 2'),
        ({"context": None}, '"context" must be text'),
    ],
)
def test_a_bad_question_is_refused_with_its_line_while_planning(change, message):
    quiz = {"files": write_questions("q.jsonl", [QUESTIONS[0], QUESTIONS[1] | change])}
    with pytest.raises(InputError, match=rf"^q\.jsonl: line 2: .*{message}"):
        plan(horizon() | {"evaluations": {"quiz": quiz | {"metric": "multiple_choice"}}})


@pytest.mark.parametrize(
    ("evaluation", "message"),
    [
        ({"files": "blank.jsonl"}, r"evaluations\.e: the evaluation is empty"),
        ({"files": "questions.jsonl"}, "For questions with choices, the metric is multiple_choice"),
        ({"files": "absent.txt"}, r'evaluations\.e\.files: "absent\.txt" does not exist'),
        ({"corpus": "web"}, r'evaluations\.e\.corpus: no corpus is named "web".* has: data'),
        ({}, r"evaluations\.e: give exactly one of"),
        ({"files": "x", "split": "test"}, '"split" has no meaning with "files"'),
        ({"files": "x", "answer_field": "a"}, '"answer_field" has no meaning with "text"'),
        ({"function": "lab:probe"}, r"evaluations\.e\.function: .* there is no lab\.py"),
    ],
)
def test_a_bad_evaluation_is_refused_by_name_while_planning(evaluation, message):
    write_rows("blank.jsonl", ["", " \n"])
    write_questions()
    with pytest.raises(InputError, match=message):
        plan(horizon() | {"evaluations": {"e": evaluation}})


def test_evaluations_need_runs_and_choose_by_needs_an_evaluation():
    evaluations = {"evaluations": {"prose": {"corpus": "data"}}}
    with pytest.raises(InputError, match='"evaluations" needs the runs of a "horizon" or'):
        plan(evaluations)
    with pytest.raises(InputError, match=r'choose_by: no evaluation is named "x".* has: prose'):
        plan(horizon(choose_by="x") | evaluations)


def test_a_choice_that_no_context_holds_is_refused_before_training():
    long = QUESTIONS[0] | {"choices": ["short", "¿" * 30]}
    with pytest.raises(
        InputError, match=r"evaluations\.e: item 2: a choice has 61 tokens.* only 16"
    ):
        items(files=write_questions(questions=[QUESTIONS[0], long]), metric="multiple_choice")
    assert not Path("results/store/runs").exists()
