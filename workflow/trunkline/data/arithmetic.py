"""The built-in GRPO task: generated sums with a checked answer, one token for each character."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trunkline.data.order import random_bits
from trunkline.spec.parts import Arithmetic

ALPHABET = "0123456789+= "


class Problem(NamedTuple):
    prompt: list[int]
    answer: list[int]


def encode(text: str) -> list[int]:
    return [ALPHABET.index(character) for character in text]


def problems(task: Arithmetic, count: int, seed: int, step: int) -> list[Problem]:
    """Generate a step's sums. Leading zeros give all prompts one length, and all answers."""
    width = len(str(task.largest))
    operands = (random_bits(2 * count, seed, step) % (task.largest + 1)).reshape(count, 2).tolist()
    return [
        Problem(encode(f"{a:0{width}}+{b:0{width}}="), encode(f"{a + b:0{task.answer_length}}"))
        for a, b in operands
    ]


def reward(problem: Problem, response: Sequence[int]) -> float:
    """Give 1 if the response opens with the answer, whatever follows, and else 0."""
    return float(list(response[: len(problem.answer)]) == problem.answer)


class Sums:
    """The task of sums, with the methods of `WordProblems`. No token ends a response."""

    eos: int | None = None
    vocab_size = len(ALPHABET)
    too_long = 0

    def __init__(self, task: Arithmetic) -> None:
        self.task = task
        self.prompt_length = 2 * len(str(task.largest)) + 2

    def posed(self, count: int, seed: int, step: int) -> list[tuple[list[int], Any]]:
        return [(problem.prompt, problem) for problem in problems(self.task, count, seed, step)]

    def reward(self, answer: Any, response: Sequence[int]) -> float:
        return reward(answer, response)
