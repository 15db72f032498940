"""Each field of a row that bears on what is learned: it is honoured, or refused by name."""

import json
from pathlib import Path

import pandas as pd
import pytest
import trl
from transformers import AutoTokenizer

from tests.support.checkpoints import TEMPLATE, checkpoint, tokenizer
from tests.support.studies import (
    as_json,
    finetune,
    from_folder,
    oom,
    plan,
    prepared,
    report,
    trunkline,
    variants,
    write,
)
from trunkline.base.errors import InputError
from trunkline.data.chat_template import ChatTemplate
from trunkline.data.conversations import read_row
from trunkline.data.problem_rows import is_right, read_problem
from trunkline.data.rows import ChatRows, first_rows
from trunkline.data.tokenizer import Encoder
from trunkline.spec.recipes import RowChoice
from trunkline.store.prepared import shard_path

EOS = "<|endoftext|>"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def said(*words, **last):
    roles = ("user", "assistant")
    turns = [{"role": roles[at % 2], "content": text} for at, text in enumerate(words)]
    return [*turns[:-1], turns[-1] | last]


TOOL = {"name": "sum", "description": "Adds", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "function": {"name": "sum", "arguments": {"a": 2}}}
CALLING = {
    "messages": [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "Four."},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}
CALLED = '<tool_call>\n{"name": "sum", "arguments": {"a": 2}}\n</tool_call>'
SHAREGPT = [("human", "Add."), ("function_call", json.dumps(CALL["function"]))]
SHAREGPT += [("observation", "4"), ("gpt", "Four.")]
PARTS = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "B"}]


def study_of(rows, model=None, **data):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own = {"tokenizer": None} if model is None else from_folder(model)
    return finetune(data={"files": "rows.jsonl", **data}, max_length=512, **own)


def seen(rows, model=None, **data):
    """For each row, all its words and those that are targets."""
    planned = prepared(study_of(rows, model, **data))
    recipe = planned.runs[0].job.recipe.data
    found = ChatRows(shard_path(planned.store.data_path(recipe.identity), 0), 512, False, 0)
    encoder = Encoder(planned.store.tokenizer_path(recipe.tokenizer.identity))
    shown = [row["stretches"] for row in first_rows(found, encoder, 99)]
    return [
        ("".join(s["text"] for s in row), [s["text"].removesuffix(EOS) for s in row if s["target"]])
        for row in shown
    ]


@pytest.mark.parametrize(
    ("row", "turns", "targets"),
    [
        ({"messages": said("a", "B", weight=0) + said("c", "D", weight=1)}, 4, ["D"]),
        ({"messages": said("a", "B", train=False) + said("c", "D")}, 4, ["D"]),
        ({"messages": said("a", "B"), "system": "s"}, 3, ["B"]),
        (
            {"instruction": "c", "output": "D", "system": "s", "history": [["a", "B"]]},
            5,
            ["B", "D"],
        ),
        ({"prompt": "c", "completion": "D", "history": said("a", "B")}, 4, ["B", "D"]),
        ({"messages": said("a", "B", reasoning_content="Hm.")}, 2, ["<think>\nHm.\n</think>\n\nB"]),
        ({"messages": said("a", PARTS)}, 2, ["<think>\nHm.\n</think>\n\nB"]),
        ({"prompt": "a", "chosen": "B", "rejected": "X"}, 2, ["B"]),
        ({"prompt": "a", "chosen": said("a", "B"), "rejected": said("a", "X")}, 2, ["B"]),
        ({"messages": said("a", "B", "c"), "chosen": {"from": "gpt", "value": "D"}}, 4, ["B", "D"]),
        (CALLING, 5, [CALLED, "Four."]),
        (
            {
                "conversations": [{"from": role, "value": text} for role, text in SHAREGPT],
                "tools": json.dumps([TOOL]),
            },
            5,
            [CALLED, "Four."],
        ),
    ],
)
def test_a_field_is_honoured_and_gives_its_file_a_new_identity(row, turns, targets):
    ((text, found),) = seen([row])
    assert (text.count(EOS), found) == (turns, targets)
    assert plan(study_of([row])).runs[0].job.recipe.data.choice.reading == 2


@pytest.mark.parametrize(
    "row",
    [
        {"messages": said("a", "B", weight=1), "label": True, "system": "", "history": []},
        {"messages": said("a", "B", tool_calls=None), "tools": "[]", "label": "physics"},
        {"messages": said("a", "B"), "chosen": said("a", "B"), "rejected": said("a", "X")},
        {"messages": said("a", [{"type": "text", "text": "B"}]), "id": 7},
        {"text": "B", "label": 0},
        # The first release refused this one.
        {"chosen": said("a", "B"), "rejected": said("a", "X")},
    ],
)
def test_a_file_whose_tokens_stay_keeps_its_identity(row):
    assert seen([row])[0][1][-1] in ("B", "")
    assert "choice" not in plan(study_of([row])).runs[0].job.recipe.data.plain()


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"messages": said("a", "B", weight=0.5)}, "weight"),
        ({"messages": said("a", weight=1)}, "weight"),
        ({"messages": said("a", "B"), "label": 0}, "label"),
        ({"messages": said("a", "B"), "sample_weight": 2}, "sample_weight"),
        ({"messages": said("a", "B"), "chosen": "C"}, "chosen"),
        ({"messages": said("a", "B"), "history": "earlier"}, "history"),
        ({"messages": said("a", "B"), "images": ["x.png"]}, "images"),
        ({"messages": said("a", "B"), "tools": "{oops"}, "tools"),
        (
            {"messages": [{"role": "system", "content": "s"}, *said("a", "B")], "system": "t"},
            "system",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_and_can_be_ignored(row, field):
    rows = [{"messages": said("x", "Y")}, row]
    with pytest.raises(InputError, match=f'rows.jsonl: line 2: .*"{field}"'):
        plan(study_of(rows))
    assert seen(rows, ignore_fields=field)[0][1] == ["Y"]


def test_a_picture_among_the_parts_is_refused():
    with pytest.raises(InputError, match='a part of the type "image_url"'):
        plan(study_of([{"messages": said([{"type": "image_url", "image_url": {}}], "B")}]))


def test_bad_answers_are_left_out_and_counted():
    marks = [("Tin", True), ("Cork", False), ("Wool", "False"), ("Zinc", None)]
    rows = [{"prompt": "A metal?", "completion": text, "label": label} for text, label in marks]
    assert [targets for _, targets in seen(rows)] == [["Tin"], ["Zinc"]]
    made = report(study_of(rows), "finetune")
    assert made["finetune"][["rows", "rows_left_out"]].values.tolist() == [[2, 2]]
    assert "2 rows marked as bad" in made["text"]


def test_a_table_with_nulls_reads_as_its_rows_do():
    rows = [CALLING, {"messages": said("a", "B", weight=0) + said("c", "D"), "tools": None}]
    tool = CALLING["tools"][0]["function"] | {"parameters": {"type": "object"}}
    rows[0] = CALLING | {"tools": [{"type": "function", "function": tool}]}
    pd.DataFrame(rows).to_parquet("rows.parquet")
    expected = [targets for _, targets in seen(rows)]
    assert [targets for _, targets in seen(rows, files="rows.parquet")] == expected


def test_only_the_last_turn_can_be_the_target():
    assert seen([{"messages": said("a", "B", "c", "D")}], last_turn_only=True)[0][1] == ["D"]


def test_a_template_without_a_place_for_calls_gets_them_in_words():
    ((text, targets),) = seen([CALLING], checkpoint("model"))
    assert targets == [f"{CALLED}<|end|>", "Four.<|end|>"]
    assert text.startswith('system\n<tools>\n{"type": "function"')


def test_a_template_that_drops_the_system_prompt_refuses_it():
    dropping = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match='line 1: the chat template has no place for "system"'):
        seen([{"messages": said("a", "B"), "system": "s"}], checkpoint("m", template=dropping))


def rendered(template, row, specials=("<|im_start|>", "<|im_end|>")):
    own = tokenizer(template)
    own.add_special_tokens({"additional_special_tokens": list(specials)})
    own.save_pretrained("tokenizer")
    (conversation,) = read_row(row, RowChoice(), "here")
    return AutoTokenizer.from_pretrained("tokenizer"), *ChatTemplate.load("tokenizer").render(
        conversation
    )


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3"])
@pytest.mark.parametrize(
    "row", [CALLING, {"messages": said("a", "B", "c", "D", reasoning_content="E")}]
)
def test_masks_are_those_of_a_templates_own_tags(name, row):
    if name != "qwen3":
        row = row if "tools" in row else {"messages": said("a", "B", "c", "D")}
    if name == "llama3" and "tools" in row:
        pytest.skip("Llama 3 has no form for tools")
    own, ids, mask = rendered((TEMPLATES / f"{name}_training.jinja").read_text(), row)
    theirs = own.apply_chat_template(
        row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=True
    )
    assert (ids, mask) == (theirs["input_ids"], theirs["assistant_masks"])
    assert 0 < sum(mask) < len(mask)


@pytest.mark.parametrize("row", [CALLING, {"messages": said("a", "B", "c", "D")}])
def test_without_tags_the_same_masks_are_found(row):
    plain, tagged = ((TEMPLATES / f"qwen2_5{end}.jinja").read_text() for end in ("", "_training"))
    (own, ids, found), (_, same_ids, marked) = rendered(plain, row), rendered(tagged, row)
    # These tags begin at the line break that the generation prompt ends with.
    apart = [token for token, a, b in zip(ids, found, marked, strict=True) if a != b]
    assert (ids, own.decode(apart)) == (same_ids, "\n\n")


def test_a_turn_of_weight_zero_loses_all_that_its_tags_mark():
    row = {"messages": said("a", "Bee", weight=0) + said("c", "Dee")}
    own, ids, mask = rendered((TEMPLATES / "qwen2_5_training.jinja").read_text(), row)
    assert own.decode([i for i, on in zip(ids, mask, strict=True) if on]) == "\nDee<|im_end|>\n"


def test_phi3s_next_turn_is_no_target_and_only_rows_with_one_get_a_new_identity():
    template = (TEMPLATES / "phi3.jinja").read_text().replace("<|end|>", "<|stop|>")
    specials = ("<|user|>", "<|assistant|>", "<|stop|>")
    own, ids, mask = rendered(template, {"messages": said("a", "B", "c", "D")}, specials)
    assert "<|user|>" not in own.decode([i for i, on in zip(ids, mask, strict=True) if on])
    folder = checkpoint("model")
    own.save_pretrained(folder)
    studies = (study_of([{"messages": said(*"aBcD"[:turns])}], folder) for turns in (2, 4))
    assert [plan(study).runs[0].job.recipe.data.choice.reading for study in studies] == [1, 2]


def test_rows_shows_the_targets_and_the_counts():
    rows = [{"messages": said("a\x1b", "Nine", weight=0) + said("c", "Six")}]
    rows += [{"messages": said("b" * 600, "X")}, {"messages": said("d", "Y"), "label": False}]
    write(study_of(rows))
    text = trunkline("rows", "--configfile", "study.yaml").stdout
    assert f"Nine{EOS}user:\nc{EOS}assistant:\n⟦Six{EOS}⟧" in text
    assert "\x1b" not in text
    (found,) = as_json("rows", "--configfile", "study.yaml")["rows"]
    assert [found[key] for key in ("conversations", "cut", "without_targets", "left_out")] == [
        2,
        1,
        1,
        1,
    ]
    assert not plan(study_of(rows)).runs[0].cached


def test_a_step_that_runs_out_of_memory_names_its_row():
    rows = [{"prompt": f"{n}", "completion": "b" * (1900 if n == 5 else 20)} for n in range(8)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    base = {"data": {"files": "rows.jsonl"}, "tokenizer": None, "attention": "eager", "steps": 2}
    base |= {"max_length": 2048, "cap_mib": 60}
    text = report(variants(base, arms={"a": {}, "b": {"max_length": 256}}), "variants")["text"]
    assert "has 1,920 tokens (rows.jsonl: line 6), which is 48 times the usual 40" in text
    assert "baseline (arm b): 1 of 8 rows were cut" in text


@pytest.mark.parametrize(
    ("answer", "response", "is_corrected"),
    [
        ("The answer is 18.", "So \\boxed{18}", True),
        ("She has $1,200 left.", "1200", True),
        ("18 dollars", "\\boxed{18}", True),
        ("Answer: \\frac{1}{2}", "\\boxed{0.5}", True),
        (0.00001, "\\boxed{0.00001}", True),
        ("1e-5", "\\boxed{0.00001}", True),
        (18.0, "18", False),
        ("18", "18", False),
        ("2 \\pi", "\\boxed{2\\pi}", False),
        ("x + 1", "\\boxed{x+1}", False),
        ("New York", "\\boxed{New York}", False),
    ],
)
def test_a_right_response_earns_its_reward(answer, response, is_corrected):
    problem = read_problem({"question": "q", "answer": answer}, RowChoice(), "here")
    assert (is_right(response, problem.answer), problem.is_corrected) == (True, is_corrected)
    assert not is_right("\\boxed{17}", problem.answer)


@pytest.mark.parametrize("answer", ["About 3 million", "Between 3 and 4"])
def test_an_answer_that_could_be_read_two_ways_is_refused(answer):
    with pytest.raises(InputError, match='here: "answer" marks no final answer'):
        read_problem({"question": "q", "answer": answer}, RowChoice(), "here")


def test_a_problem_without_an_answer_is_left_out():
    Path("p.jsonl").write_text('{"question": "a", "answer": NaN}\n{"question": "b", "answer": 1}')
    planned = prepared(oom({"model": {"architecture": "llama"}, "task": {"files": "p.jsonl"}}))
    (stored,) = planned.store.root.glob("data/*/*/problems.json")
    assert [answer for _, answer in json.loads(stored.read_text())] == ["1"]
