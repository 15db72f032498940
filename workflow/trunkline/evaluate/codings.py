"""The tokenizers of stored runs and of Transformers models, in the form that the metrics take."""

import functools
from collections.abc import Sequence
from typing import Any

from trunkline.base.errors import InputError
from trunkline.data.chat import Renderer, renderer
from trunkline.data.chat_template import ChatTemplate
from trunkline.data.plain_chat import PlainForm
from trunkline.data.tokenizer import Encoder, fetch_tokenizer
from trunkline.evaluate.scores import Coding
from trunkline.spec.recipes import HubSource, Pretrained, TrainedTokenizer
from trunkline.store.store import Store


def stored_encoder(store: Store, spec: TrainedTokenizer | Pretrained, place: str) -> Encoder:
    if isinstance(spec, HubSource):
        return fetch_tokenizer(store, spec, place)
    return Encoder(store.tokenizer_path(spec.identity))


def stored_coding(store: Store, spec: TrainedTokenizer | Pretrained, place: str) -> Coding:
    """Wrap a stored tokenizer as a sweep uses it, with an EOS before each document."""
    encoder = stored_encoder(store, spec, place)

    def decode(tokens: Sequence[int]) -> str:
        return str(encoder.tokenizer.decode(tokens, skip_special_tokens=True))

    made = functools.cache(lambda: renderer(encoder, isinstance(spec, Pretrained)))
    return Coding(encoder.encode, decode, encoder.eos, lambda row: made()(row))


def transformers_coding(tokenizer: Any, place: str) -> Coding:
    """Wrap a tokenizer as lm-evaluation-harness uses it: starting with its BOS, or else EOS."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise InputError(f"{place}: its tokenizer has no token to start or to end a text")

    def encode(texts: Sequence[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return list(tokenizer(list(texts), return_attention_mask=False, **options)["input_ids"])

    def decode(tokens: Sequence[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(tokenizer.decode(tokens, **options))

    @functools.cache
    def made() -> Renderer:
        if tokenizer.chat_template:
            return ChatTemplate(tokenizer).render
        plain = PlainForm(tokenizer.backend_tokenizer, tokenizer.eos_token_id)
        return lambda row: plain.render(row.plain_turns)

    always_starts = tokenizer.encode("a")[:1] == [start]
    return Coding(encode, decode, start, lambda row: made()(row), always_starts)
