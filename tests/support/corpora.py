"""Writing corpora, and reading back what was prepared from them."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from tests.support.studies import horizon, prepared
from trunkline.data.stream import Stream
from trunkline.store.prepared import require_prepared


def rows(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def write_rows(name, texts, **options):
    Path(name).write_text(rows(texts), **{"encoding": "utf-8"} | options)
    return name


def streams(planned):
    data, meta = require_prepared(planned.store, planned.runs[0].job.recipe.data.identity)
    found = (Stream.prepared(data, meta, name) for name in ("train", "validation"))
    return [stream.read(0, len(stream)) for stream in found]


def decoded(planned):
    """The documents of the training and validation streams."""
    folder = planned.store.tokenizer_path(planned.runs[0].job.recipe.data.tokenizer.identity)
    tokenizer, found = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for tokens in streams(planned):
        ends = np.flatnonzero(tokens == tokenizer.token_to_id("<|endoftext|>")) + 1
        assert ends[-1] == len(tokens)
        found.append([tokenizer.decode(part.tolist()) for part in np.split(tokens, ends[:-1])])
    return found


def splits(*files, **data):
    source = {"files": list(map(str, files)), "allow_repeats": True, **data}
    return decoded(prepared(horizon(data=source)))
