"""What one of TRL's trainers is given: a tokenizer, datasets of conversations, and rewards.

Every row goes in TRL's conversational form, so that it gets the chat template that plain
fine-tuning and the evaluations use. A row of whose answers nothing fits `max_length` is left out.
"""

import asyncio
import inspect
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from trunkline.base.errors import InputError
from trunkline.data.chat_template import ChatTemplate, with_fixed_date
from trunkline.data.examples import PAIR, Example, read_examples
from trunkline.data.problem_rows import matches
from trunkline.data.rows import HELD_OUT
from trunkline.data.turns import as_message
from trunkline.spec.recipes import FinetuneRecipe, Function
from trunkline.spec.training_jobs import FinetuneJob
from trunkline.store.entries import read_json
from trunkline.train import user_code
from trunkline.train.models.chat_files import with_a_template

# The columns that we add for rewards: the right answer, and the row's own fields as JSON.
ANSWER, FIELDS = "trunkline_answer", "trunkline_fields"


def open_template(folder: Path, samples: bool) -> ChatTemplate:
    """Load a tokenizer as TRL is to use it. If it `samples`, its EOS has to end an answer."""
    template = ChatTemplate.load(folder, padding_side="left" if samples else "right")
    tokenizer = with_a_template(template.tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    stops = template.stop_tokens()
    if samples and stops and tokenizer.eos_token_id not in stops:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = with_fixed_date(tokenizer.chat_template)
    return template


def _as_row(example: Example, template: ChatTemplate) -> dict[str, Any]:
    shown = [template.shown(row)[0] for row in example.conversations]
    # Tools that the template has no place for can add a turn at the start.
    asked = example.asked + len(shown[0].turns) - len(example.first.turns)
    prompt = {"prompt": list(map(as_message, shown[0].turns[:asked]))}
    answers = [list(map(as_message, row.turns[asked:])) for row in shown]
    if example.fields is not None:
        own = json.dumps([example.fields, example.is_plain])
        return prompt | {ANSWER: example.answer, FIELDS: own}
    if example.label is not None:
        return prompt | {"completion": answers[0], "label": example.label}
    tools = json.dumps(shown[0].tools) if shown[0].tools else None
    return prompt | dict(zip(PAIR, answers, strict=True)) | {"tools": tools}


class Split(NamedTuple):
    examples: list[Example]
    dataset: Any
    counts: dict[str, int]


def _split(
    examples: list[Example], stem: str, recipe: FinetuneRecipe, template: ChatTemplate
) -> Split:
    assert recipe.trl
    ends, mask = (
        np.fromfile(f"{stem}ends.bin", "<i8").tolist(),
        np.memmap(f"{stem}mask.bin", bool, "r"),
    )
    spans, kept, cut = itertools.pairwise(ends), [], 0
    for example in examples:
        own = list(itertools.islice(spans, len(example.conversations)))
        cut += any(end - first > recipe.max_length for first, end in own)
        last_turns = (mask[first:end][: recipe.max_length] for first, end in own)
        if all(targets.any() for targets in last_turns):
            kept.append(example)
    if recipe.trl.shuffles:
        random.Random(recipe.seed).shuffle(kept)
    rows = [_as_row(example, template) for example in kept]
    if not any(row.get("tools") for row in rows):
        rows = [{key: value for key, value in row.items() if key != "tools"} for row in rows]
    counts = {"conversations": len(examples), "without_targets": len(examples) - len(kept)}
    counts["cut"] = 0 if recipe.trl.objective == "grpo" else cut
    return Split(kept, Dataset.from_list(rows, on_mixed_types="use_json"), counts)


def splits(job: FinetuneJob, shard: Path, template: ChatTemplate) -> tuple[Split, Split | None]:
    """Make the dataset to train on, and the one to validate on if there is any."""
    (trained, held_out), meta = read_examples(shard), read_json(shard, "meta.json")
    first = _split(trained, f"{shard}/", job.recipe, template)
    second = _split(held_out, f"{shard}/{HELD_OUT}", job.recipe, template) if held_out else None
    if not first.examples or (second and not second.examples):
        raise InputError(
            f"{job.place}: no answer begins within max_length {job.recipe.max_length}. Raise it."
        )
    first.counts["left_out"] = meta["left_out"]
    if second:
        second.counts["also_trained"] = meta["also_trained"]
    return first, second


def exact_match(completions: list[Any], **columns: Any) -> list[float]:
    pairs = zip(completions, columns[ANSWER], strict=True)
    return [float(matches(turns[-1]["content"], answer)) for turns, answer in pairs]


def _as_trl_calls_it(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Give a user's reward the row's own fields, and text where the row's prompt was only text."""

    def reward(prompts: list[Any], completions: list[Any], **columns: Any) -> Any:
        del columns[ANSWER]
        rows, are_plain = zip(*map(json.loads, columns.pop(FIELDS)), strict=True)
        names = dict.fromkeys(key for row in rows for key in row if key not in columns)
        columns |= {key: [row.get(key) for row in rows] for key in names}
        for key, given in (("prompts", prompts), ("completions", completions)):
            pairs = zip(given, are_plain, strict=True)
            columns[key] = [
                turns[-1]["content"] if is_plain else turns for turns, is_plain in pairs
            ]
        found = function(**columns)
        found = asyncio.run(found) if inspect.iscoroutine(found) else found
        if not hasattr(found, "__len__") or len(found) != len(completions):
            raise InputError(f'"{name}" must return a list with a reward for each completion')
        return found

    reward.__name__ = name.partition(":")[2]
    return reward


def rewards(job: FinetuneJob, examples: list[Example]) -> list[Callable[..., Any]]:
    assert job.recipe.trl
    named = job.recipe.trl.rewards
    for example in examples if "exact_match" in named else ():
        if example.answer is None:
            raise InputError(
                f'{example.first.place}: the reward "exact_match" needs the right answer. Name '
                'its field with "completion_field".'
            )
    return [
        _as_trl_calls_it(user_code.imported(job, each), each.name)
        if isinstance(each, Function)
        else exact_match
        for each in named
    ]
