"""What a fine-tuned model needs beside its weights to be prompted as it was trained.

That is the chat template that it learnt, where its tokenizer had none, and the tokens at which its
turn ends. Transformers is imported only inside, since pretraining's export does without it.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from trunkline.data import plain_chat
from trunkline.data.chat_template import ChatTemplate
from trunkline.spec.files import GENERATION_CONFIG, TOKENIZER
from trunkline.store.entries import write_json
from trunkline.store.store import Record, Store


def copy_tokenizer(source: Path, folder: Path) -> None:
    for path in (path for pattern in TOKENIZER for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)


def has_learnt_turns(store: Store, record: Record) -> bool:
    """Say whether a run, or one that it comes from, has trained on conversations of ours."""
    if record.recipe["kind"] == "finetune" and not record.result.get("only_text"):
        return True
    parent = (record.recipe.get("model") or {}).get("run", "")
    return bool(parent and store.has(parent)) and has_learnt_turns(store, store.read(parent))


def with_a_template(tokenizer: Any) -> Any:
    tokenizer.chat_template = tokenizer.chat_template or plain_chat.template(
        tokenizer.backend_tokenizer
    )
    return tokenizer


def write_chat_files(folder: Path, learnt_turns: bool, ends: list[int] | int | None) -> None:
    """Complete an export that has its tokenizer. `ends` are the stop tokens of its config."""
    template = ChatTemplate.load(folder)
    tokenizer, path = template.tokenizer, folder / GENERATION_CONFIG
    if learnt_turns and not tokenizer.chat_template:
        text = with_a_template(tokenizer).chat_template
        (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
    config = json.loads(path.read_bytes()) if path.is_file() else {"eos_token_id": ends}
    given = config.get("eos_token_id")
    given = given if isinstance(given, list) else [given]
    own = [tokenizer.eos_token_id, *(template.stop_tokens() if tokenizer.chat_template else ())]
    stops = [token for token in dict.fromkeys([*given, *own]) if token is not None]
    if stops != given or not path.is_file():
        write_json(path, config | {"eos_token_id": stops if len(stops) > 1 else stops[0]})
