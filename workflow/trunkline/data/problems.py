"""Word problems for GRPO: prompts as tokens, each with the answer that earns a reward.

`write_problems` renders each question as a chat prompt that asks for a boxed answer, and stores
them all in one shard. `WordProblems` reads that shard, gives each step its prompts, and rewards the
responses.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.base.progress import say
from trunkline.data.chat import prompt_renderer
from trunkline.data.order import content_key, permutation
from trunkline.data.problem_rows import is_right, problems_of
from trunkline.data.tokenizer import Encoder, ensure_tokenizer
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import READING, DataRecipe, Pretrained
from trunkline.store.entries import read_json
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store

FILE = "problems.json"
REQUEST = "\nReason step by step, and put the final answer in \\boxed{}."


def write_problems(job: DataJob, folder: Path) -> dict[str, int]:
    choice = job.recipe.choice
    read = list(problems_of(job))
    # MATH has a few empty boxes, which an empty response would match.
    rows = [row for row in read if row.question.strip() and row.answer]
    if not rows:
        raise InputError(f"{job.place}: it has no problem with a question and an answer")
    if len(rows) < len(read):
        say(f"left out {len(read) - len(rows):,} of {len(read):,} problems: a field is empty")
    rows = sorted(rows, key=lambda row: (content_key(row.question), row.answer))[: choice.max_rows]
    encoder = ensure_tokenizer(job, lambda _: (row.question for row in rows))
    render = prompt_renderer(encoder, isinstance(job.recipe.tokenizer, Pretrained))
    problems = [(render(row.question + REQUEST, row.place), row.answer) for row in rows]
    (folder / FILE).write_text(json.dumps(problems))
    tokens = sum(len(prompt) for prompt, _ in problems)
    counts = {"vocab_size": encoder.vocab_size, "rows": len(rows), "train_tokens": tokens}
    return counts | {"reading": READING}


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
        """Pick a step's prompts, each with its answer. Each epoch has an order of its own."""
        places = [divmod(at, len(self.problems)) for at in range(step * count, (step + 1) * count)]
        epochs = {epoch for epoch, _ in places}
        orders = {epoch: permutation(len(self.problems), seed, epoch) for epoch in epochs}
        return [self.problems[orders[epoch][within]] for epoch, within in places]

    def reward(self, answer: Any, response: Sequence[int]) -> float:
        return float(is_right(self.encoder.tokenizer.decode(list(response)), answer))
