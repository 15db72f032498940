"""Whatever the chat template, a row keeps all its text and teaches the model to stop."""

import random
import re
from pathlib import Path

import pytest
import transformers
from tokenizers import processors

from tests.data.test_row_fields import TEMPLATES, TOOL, said, seen, study_of
from tests.support.checkpoints import END, checkpoint, tokenizer
from tests.support.studies import plan, prepared, train
from trunkline.base.errors import InputError
from trunkline.data.chat_template import ChatTemplate
from trunkline.data.conversations import read_row
from trunkline.data.rows import ChatRows
from trunkline.spec.recipes import RowChoice
from trunkline.store.prepared import shard_path
from trunkline.train.export import export_run

SHIPPED = sorted(TEMPLATES.glob("*.jinja"))
MARKERS = re.compile(r"<[|｜][^<>\s'\"]+[|｜]>|<(?:start|end)_of_\w+>|</s>")  # noqa: RUF001
# These take only content that is a list of parts, for pictures.
FOR_PICTURES = ("idefics3", "llava_next")


def with_its_markers(text):
    own = tokenizer(text)
    own.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": MARKERS.findall(text)})
    return own


def conversation(chance):
    """A row whose every text is a word of its own, with the words that must be learnt."""
    words, learnt = [], []

    def word(is_learnt=False):
        words.append(f"word{len(words)}x")
        learnt.extend(words[-1:] * is_learnt)
        return chance.choice(["{}", " {}\n", '"{}"', "{} é"]).format(words[-1])

    row = {"messages": [{"role": "system", "content": word()}] * (chance.random() < 0.3)}
    words[:] = words[: len(row["messages"])]
    for _ in range(chance.randint(1, 3)):
        row["messages"].append({"role": "user", "content": word()})
        if chance.random() < 0.2:
            call = {"name": "sum", "arguments": {"a": word(True)}}
            row["tools"] = [{"type": "function", "function": TOOL}]
            row["messages"].append({"role": "assistant", "tool_calls": [{"function": call}]})
            row["messages"].append({"role": "tool", "name": "sum", "content": word()})
        thought = {"reasoning_content": word(True)} if chance.random() < 0.2 else {}
        row["messages"].append({"role": "assistant", **thought, "content": word(True)})
    return row, words, learnt


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_each_of_trls_templates_keeps_all_text_and_teaches_to_stop_or_refuses_by_name(path):
    template, chance = ChatTemplate(with_its_markers(path.read_text())), random.Random(path.stem)
    decode, rendered = template.tokenizer.decode, 0
    for _ in range(25):
        row, words, learnt = conversation(chance)
        try:
            ids, mask = template.render(*read_row(row, RowChoice(), "rows.jsonl: line 7"))
        except InputError as error:
            assert str(error).startswith("rows.jsonl: line 7: the chat template ")
            continue
        rendered += 1
        targets = decode([token for token, is_target in zip(ids, mask, strict=True) if is_target])
        assert all(word in decode(ids) for word in words)
        assert [word for word in words if word in targets] == learnt
        stops = list(map(decode, template.stop_tokens()))
        answers = [turn["content"] for turn in row["messages"] if "content" in turn]
        for answer in (word for word in learnt if any(word in text for text in answers)):
            after = re.split(r"word\d+x", targets.partition(answer)[2])[0]
            ends = stops if answer == learnt[-1] else [*stops, "<|end|>"]
            assert any(end in after for end in ends), (answer, targets, stops)
    assert rendered >= 5 or path.stem.startswith(FOR_PICTURES)


def shipped(name):
    return ChatTemplate(with_its_markers((TEMPLATES / f"{name}.jinja").read_text()))


def targets_of(template, row):
    ids, mask = template.render(*read_row(row, RowChoice(), "here"))
    return template.tokenizer.decode([token for token, on in zip(ids, mask, strict=True) if on])


def test_glms_answers_end_with_the_next_turns_token_as_trls_tags_have_it():
    row = {"messages": said("a", "Bee", "c", "Dee")}
    found = targets_of(shipped("glm4moe"), row)
    assert re.findall(r"(\w+)<\|user\|>", found) == ["Bee", "Dee"]


def test_gpt_osss_earlier_answers_end_as_trls_tags_have_it_and_get_a_new_identity():
    row = {"messages": said("a", "Bee", "c", "Dee")}
    for name in ("gptoss", "gptoss_training"):
        ends = re.findall(r"(?:Bee|Dee)(<[|\w]+>)", targets_of(shipped(name), row))
        assert ends == ["<|end|>", "<|return|>"]
    model = checkpoint("m")
    shipped("gptoss").tokenizer.save_pretrained(model)
    assert reading([row], model) == 3 > reading([{"messages": said("a", "Bee")}], model)


def test_tags_that_leave_out_the_end_of_a_turn_are_completed():
    text = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    found = targets_of(ChatTemplate(tokenizer(text)), {"messages": said("a", "Bee", "c", "Dee")})
    assert found == f"Bee{END}Dee{END}"


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("deepseekv3", said("a", "4", reasoning_content="Hm."), "drops text from turn 2"),
        ("phi3", [*said("a", "b"), {"role": "tool", "content": "a"}, *said("c", "d")], "turn 3"),
        ("qwen3", said("a", "b", reasoning_content="Hm.") + said("c", "d"), "the reasoning of"),
    ],
)
def test_text_that_a_template_drops_is_refused(name, row, cause):
    with pytest.raises(InputError, match=cause):
        targets_of(shipped(name), {"messages": row})


def test_a_template_that_ends_an_answer_with_nothing_is_refused_while_planning():
    text = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    with pytest.raises(InputError, match="never learn to stop"):
        plan(study_of([{"prompt": "a", "completion": "b"}], checkpoint("m", template=text)))


def with_a_bos(folder):
    """A base model whose tokenizer opens every text with a token, and has no template."""
    checkpoint(folder, template=None)
    own = tokenizer(None)
    own.add_special_tokens({"bos_token": "<s>"})
    bos = [("<s>", own.bos_token_id)]
    own.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, bos)
    own.save_pretrained(folder)
    return Path(folder).absolute()


def reading(rows, model=None, **data):
    return plan(study_of(rows, model, **data)).runs[0].job.recipe.data.choice.reading


def tokens_of(rows, model=None):
    planned = prepared(study_of(rows, model))
    data = planned.store.data_path(planned.runs[0].job.recipe.data.identity)
    return ChatRows(shard_path(data, 0), 512, False, 0).tokens.tolist()


def test_text_may_spell_out_special_tokens_and_gets_one_bos_and_one_eos():
    model = with_a_bos("m")
    own = transformers.AutoTokenizer.from_pretrained(model)
    plain, marked = [{"text": "Pears <b>ripen</b>."}], [{"text": f"<s>Pears <b>ripen</b>.{END}"}]
    expected = [*own.encode(plain[0]["text"]), own.eos_token_id]
    assert tokens_of(marked, model) == tokens_of(plain, model) == expected
    assert (reading(plain, model), reading(marked, model)) == (1, 3)


@pytest.mark.parametrize("has_a_base", [True, False])
def test_an_export_carries_the_template_that_gives_its_training_tokens(has_a_base):
    call = {"function": {"name": "sum", "arguments": {"a": 2}}}
    turns = said(" a", "B", reasoning_content="Hm.") + said("c", "D", tool_calls=[call])
    row = {"messages": turns, "tools": [{"type": "function", "function": TOOL}]}
    model = with_a_bos("m") if has_a_base else None
    study = study_of([row], model)
    (record,) = train(study)
    export_run(plan(study).store, record, Path("out"))
    own = transformers.AutoTokenizer.from_pretrained("out")
    ids = own.apply_chat_template(turns, tools=row["tools"])["input_ids"]
    assert ids == tokens_of([row], model)
    assert (ids[0] == own.bos_token_id, reading([row], model)) == (has_a_base, 3 if model else 2)
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == own.eos_token_id


def test_a_model_that_learnt_only_text_gets_no_template():
    study = study_of([{"text": "Pears ripen."}], with_a_bos("m"))
    export_run(plan(study).store, train(study)[0], Path("out"))
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template is None


def test_an_export_stops_at_the_token_that_ends_its_turn():
    text = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}"
    model, own = checkpoint("m"), with_its_markers(text)
    own.save_pretrained(model)
    study = study_of([{"prompt": "a", "completion": "b"}], model)
    export_run(plan(study).store, train(study)[0], Path("out"))
    stops = transformers.GenerationConfig.from_pretrained("out").eos_token_id
    assert own.convert_ids_to_tokens(stops) == [END, "<|turn|>"]


def test_an_input_beside_a_named_instruction_is_in_the_prompt():
    row, named = (
        {"instruction": "Shout.", "input": "pear", "output": "PEAR"},
        {"completion_field": "output"},
    )
    ((text, _),) = seen([row], prompt_field="instruction", **named)
    assert "Shout.\n\npear" in text
    assert reading([row], prompt_field="instruction", **named) == 3
    assert reading([row | {"input": ""}], prompt_field="instruction", **named) == 1


def test_an_earlier_answer_within_a_prompt_is_not_learnt():
    row = {
        "prompt": said("a", "Wrong.", "c"),
        "completion": [{"role": "assistant", "content": "D"}],
    }
    assert (seen([row])[0][1], reading([row])) == (["D"], 3)
    assert reading([row], last_turn_only=True) == 1
    assert seen([{"prompt": "a", "response": "B"}])[0][1] == ["B"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"messages": said("a", "B", train_detail=[{"train": False}])},
            '"train_detail" makes only',
        ),
        ({"prompt": None, "completion": "B"}, '"prompt" is null'),
        ({"prompt": "a", "reply": "B"}, '"completion_field"'),
        ({"prompt": "a", "context": "more", "completion": "B"}, '"context" may belong to the'),
    ],
)
def test_a_row_that_could_be_misread_is_refused(row, cause):
    with pytest.raises(InputError, match=f"rows.jsonl: line 1: .*{cause}"):
        plan(study_of([row]))
