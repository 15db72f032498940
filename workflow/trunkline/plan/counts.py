"""Counting a model that has no closed form: a user's, one with a user's part, or Transformers'.

Planning loads no torch, so a child process builds the model and sends some tokens through it
(`train/counting.py`). Its answer is remembered, also in the store's notes for a bundle.
"""

import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError, TrunklineError
from trunkline.base.folders import WORK
from trunkline.base.processes import module_command
from trunkline.inputs.known import key_of
from trunkline.plan.context import Context
from trunkline.spec.base import Spec, digest
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import Counts, Function
from trunkline.store.entries import parsed, write_json

MOST_SECONDS = 300


class Question(Spec):
    """A model to count."""

    context: int
    vocab_size: int
    # A user's whole model, or their parts of this Llama.
    functions: dict[str, Function] = {}
    llama: PretrainModel | None = None
    # Of Transformers' model: the config that it starts from, which for random weights has only its
    # `model_type`, our names' values for it, and the fields that the study gives.
    config: dict[str, Any] = {}
    sizes: dict[str, int] = {}
    changes: dict[str, Any] = {}


class Answer(Spec):
    counts: Counts
    # Of Transformers' model: the fields for its recipe.
    config: dict[str, Any] = {}


def _asked(question: Question, code: Path | None, place: str) -> Answer:
    path = WORK / "counts" / f"{digest(question.plain())}.json"
    with suppress(OSError, ValueError):
        return parsed(Answer, path.read_bytes())
    command, given = (
        module_command("trunkline.train.counting", code or ""),
        question.model_dump_json(),
    )
    try:
        done = subprocess.run(
            command, input=given, capture_output=True, text=True, timeout=MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{place}: it took over {MOST_SECONDS} seconds to count") from None
    if done.returncode:
        cause = (done.stderr.strip() or f"exit code {done.returncode}").splitlines()[-1]
        raise InputError(f"{place}: {cause}")
    answer = parsed(Answer, done.stdout.splitlines()[-1].encode())
    with suppress(TrunklineError):
        write_json(path, answer.plain())
    return answer


def counted(context: Context, question: Question, code: Path | None, place: str) -> Answer:
    """Count a model. `code` is the snapshot of the user's functions."""
    key = key_of("counts", digest(question.plain()))

    def recalled() -> Answer | InputError:
        try:
            found = context.known.lasting(key, lambda: _asked(question, code, place).plain())
        except InputError as error:
            return error
        return Answer.model_validate(found)

    answer = context.once(key, recalled)
    if isinstance(answer, InputError):
        raise answer
    return answer
