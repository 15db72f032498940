"""Writing corpora, and reading back what was prepared from them."""

import itertools
import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from tests.support.studies import CORPUS, horizon, prepared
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


def sums(count, first=0):
    """Documents that look nothing like the fixture's corpus, and of which no two are alike."""
    lines = (f"{n} + {n * 7 % 90} = {n + n * 7 % 90};" for n in itertools.count(first * 12))
    return [" ".join(itertools.islice(lines, 12)) for _ in range(count)]


def mixed(mixes=None, **changes):
    """A sweep on the corpora `web` and `math`, with a tokenizer that has learnt from the first."""
    corpora = {
        "web": {"files": str(CORPUS)},
        "math": {"files": write_rows("math.jsonl", sums(150))},
    }
    keys = {"data": None, "corpora": corpora, "tokenizer": {"corpus": "web"}, "mixes": mixes}
    return horizon(**keys | changes)


QUESTIONS = [
    {"context": "The clerk stacked", "choices": ["5 ropes", "= 7;", "été"], "answer": 0},
    {"context": "1 + 1 = ", "choices": ["crates", "2;"], "answer": 1},
    {"context": "", "choices": ["The baker", "rekab ehT"], "answer": 0},
]


def write_questions(name="questions.jsonl", questions=QUESTIONS):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in questions))
    return name


def evaluations():
    """The key for a study: sums that no corpus has, and a few questions."""
    held_out = write_rows("held_out.jsonl", sums(5, first=500))
    quiz = {"files": write_questions(), "metric": "multiple_choice"}
    return {"evaluations": {"sums": {"files": held_out}, "quiz": quiz}}
