"""Tokenizing conversations, with a mask that marks the assistant's tokens."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from trunkline.data.conversations import Turn, conversations
from trunkline.data.documents import check_unchanged
from trunkline.data.order import content_key
from trunkline.data.stream import token_type
from trunkline.data.tokenizer import Encoder, ensure_tokenizer
from trunkline.errors import InputError
from trunkline.plan.jobs import DataJob
from trunkline.progress import Progress
from trunkline.spec.recipes import HubSource

# A conversation's tokens, and for each whether it is the assistant's.
Rendered = tuple[list[int], list[bool]]


def write_chat(job: DataJob, folder: Path) -> dict[str, int]:
    """Write `tokens.bin`, `mask.bin` and `ends.bin`, where each conversation ends."""
    check_unchanged(job.files)
    rows = sorted(conversations(job.files), key=lambda row: content_key(_as_text(row[1])))
    if not rows:
        raise InputError(f"{job.place}: the corpus is empty: its files hold no conversation")

    def sample(size: int) -> Iterator[str]:
        for _, turns in rows:
            yield (text := _as_text(turns))
            if (size := size - len(text.encode())) <= 0:
                return

    encoder = ensure_tokenizer(job, sample)
    render = _renderer(encoder, isinstance(job.recipe.tokenizer, HubSource))
    progress = Progress("conversations", len(rows))
    ends = [0]
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "mask.bin").open("wb") as masks:
        for done, (place, turns) in enumerate(rows, 1):
            ids, mask = render(turns, place)
            tokens.write(np.array(ids, token_type(encoder.vocab_size)).tobytes())
            masks.write(bytes(mask))
            ends.append(ends[-1] + len(ids))
            progress.report(done)
    if not ends[-1]:
        raise InputError(f"{job.place}: the corpus is empty: its conversations have no turns")
    (folder / "ends.bin").write_bytes(np.array(ends, "<i8").tobytes())
    return {"vocab_size": encoder.vocab_size, "rows": len(rows), "train_tokens": ends[-1]}


def _as_text(turns: list[Turn]) -> str:
    return "".join(f"{turn.role}:\n{turn.content}\n" for turn in turns)


def _renderer(encoder: Encoder, from_hub: bool) -> Callable[[list[Turn], str], Rendered]:
    if from_hub and (template := _ChatTemplate(encoder.folder)).tokenizer.chat_template:
        return template.render
    return lambda turns, place: render_plainly(turns, encoder)


def render_plainly(turns: list[Turn], encoder: Encoder) -> Rendered:
    """For a tokenizer with no template: the role on a line, the content, then EOS."""
    ids: list[int] = []
    mask: list[bool] = []
    for turn in turns:
        role, content = encoder.encode([f"{turn.role}:\n", turn.content])
        ids += [*role, *content, encoder.eos]
        mask += [False] * len(role) + [turn.role == "assistant"] * (len(content) + 1)
    return ids, mask


class _ChatTemplate:
    """Finds the assistant's tokens in the rendered turns, as few templates mark them."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def _text(self, turns: list[Turn], place: str, prompt: bool = False) -> str:
        messages = [turn._asdict() for turn in turns]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompt
                )
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise InputError(f"{place}: the chat template refuses this row: {error}") from None

    def render(self, turns: list[Turn], place: str) -> Rendered:
        text = self._text(turns, place)
        spoken = np.zeros(len(text) + 1, bool)
        for index, turn in enumerate(turns):
            if turn.role == "assistant":
                before = self._text(turns[:index], place, prompt=True)
                through = self._text(turns[: index + 1], place)
                if not (text.startswith(through) and through.startswith(before)):
                    raise InputError(
                        f"{place}: the chat template rewrites earlier turns, so the assistant's "
                        "tokens cannot be told apart. Split the row into single exchanges."
                    )
                spoken[len(before) : len(through)] = True
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        mask = [bool(spoken[start:end].any()) for start, end in encoded["offset_mapping"]]
        return encoded["input_ids"], mask
