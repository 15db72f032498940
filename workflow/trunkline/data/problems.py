"""Word problems for GRPO: prompts as tokens, each with the answer that earns a reward."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.base.progress import say
from trunkline.data.answers import LONGEST, canonical, is_right, marked_answer
from trunkline.data.chat import prompt_renderer
from trunkline.data.dataset_rows import dataset_rows
from trunkline.data.documents import json_list_or_rows, parquet_rows, text_of
from trunkline.data.order import content_key, permutation
from trunkline.data.tokenizer import Encoder, ensure_tokenizer
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import DataRecipe, Pretrained, RowChoice, Rows
from trunkline.store.entries import read_json
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store

FILE = "problems.json"
QUESTIONS, ANSWERS = ("question", "problem", "prompt"), ("answer", "solution")
REQUEST = "\nReason step by step, and put the final answer in \\boxed{}."
# A field with more words than this is a worked solution, which has to mark its answer.
BARE_WORDS = 8


class WordProblem(NamedTuple):
    question: str
    answer: str
    place: str


def _rows(job: DataJob) -> Iterator[tuple[str, dict[str, Any]]]:
    corpus = job.recipe.corpus
    if isinstance(corpus, Rows):
        yield from dataset_rows(job, corpus)
        return
    for file in job.files:
        if file.format == "text":
            raise InputError(f'{job.place}.files: "{file.path.name}": use JSONL, JSON or parquet')
        yield from (parquet_rows if file.format == "parquet" else json_list_or_rows)(file.path)


def _field(row: dict[str, Any], named: str | None, usual: Sequence[str]) -> str:
    """The field that the study names, or else the first of the usual ones that the row has."""
    return named or next((name for name in usual if row.get(name) is not None), usual[0])


def read_problem(row: dict[str, Any], choice: RowChoice, place: str) -> tuple[str, str]:
    """A row's question, and its final answer in the canonical spelling."""
    question = text_of(row, _field(row, choice.prompt_field, QUESTIONS), place)
    solved = _field(row, choice.completion_field, ANSWERS)
    is_number = type(row.get(solved)) in (int, float)
    text = str(row[solved]) if is_number else text_of(row, solved, place)
    answer = marked_answer(text)
    if answer is None and (len(text.split()) > BARE_WORDS or len(text) > LONGEST):
        raise InputError(f'{place}: "{solved}" marks no final answer with #### or \\boxed{{}}')
    return question, canonical(text if answer is None else answer)


def write_problems(job: DataJob, folder: Path) -> dict[str, int]:
    choice = job.recipe.choice
    read = [WordProblem(*read_problem(row, choice, place), place) for place, row in _rows(job)]
    # MATH has a few empty boxes, which an empty response would match.
    rows = [row for row in read if row.question.strip() and row.answer]
    if not rows:
        raise InputError(f"{job.place}: it has no problem with a question and an answer")
    if len(rows) < len(read):
        say(f"left out {len(read) - len(rows):,} of {len(read):,} problems: a field is empty")
    rows = sorted(rows, key=lambda row: (content_key(row.question), row.answer))[: choice.max_rows]
    encoder = ensure_tokenizer(job, lambda _: (row.question for row in rows))
    render = prompt_renderer(encoder, isinstance(job.recipe.tokenizer, Pretrained))
    problems = [(render(question + REQUEST, place), answer) for question, answer, place in rows]
    (folder / FILE).write_text(json.dumps(problems))
    tokens = sum(len(prompt) for prompt, _ in problems)
    return {"vocab_size": encoder.vocab_size, "rows": len(rows), "train_tokens": tokens}


class WordProblems:
    """The GRPO task of prepared problems, without those whose prompts are too long."""

    def __init__(self, store: Store, data: DataRecipe, prompt_length: int, place: str) -> None:
        assert data.tokenizer
        folder, _ = require_prepared(store, data.identity)
        every = read_json(shard_path(folder, 0), FILE)
        self.problems = [problem for problem in every if len(problem[0]) <= prompt_length]
        if not self.problems:
            shortest = min(len(prompt) for prompt, _ in every)
            raise InputError(
                f"{place}: no prompt is within prompt_length {prompt_length}. The shortest has "
                f"{shortest} tokens."
            )
        self.too_long = len(every) - len(self.problems)
        self.encoder = Encoder(store.tokenizer_path(data.tokenizer.identity))
        self.prompt_length, self.vocab_size = prompt_length, self.encoder.vocab_size
        self.eos: int | None = self.encoder.eos

    def posed(self, count: int, seed: int, step: int) -> list[tuple[list[int], Any]]:
        """A step's prompts, each with its answer. Each epoch has an order of its own."""
        places = [divmod(at, len(self.problems)) for at in range(step * count, (step + 1) * count)]
        epochs = {epoch for epoch, _ in places}
        orders = {epoch: permutation(len(self.problems), seed, epoch) for epoch in epochs}
        return [self.problems[orders[epoch][within]] for epoch, within in places]

    def reward(self, answer: Any, response: Sequence[int]) -> float:
        return float(is_right(self.encoder.tokenizer.decode(list(response)), answer))
