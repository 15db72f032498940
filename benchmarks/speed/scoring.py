"""One contender that scores distilgpt2: `scoring.py METRIC ours`, or `METRIC harness BATCH_SIZE`.

The items are made from Python's docstrings. QUESTIONS can name a JSONL file to take in their place.
"""

import itertools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from measuring import Turns

from trunkline.data.documents import prose_documents, python_source
from trunkline.inputs.files import stdlib_files

MODEL = "distilbert/distilgpt2"
ITEMS, CHOICES, CONTEXT_WORDS, CHOICE_WORDS = 32, 4, 25, 5


def items(metric: str) -> list[Any]:
    if metric == "multiple_choice" and "QUESTIONS" in os.environ:
        lines = Path(os.environ["QUESTIONS"]).read_text(encoding="utf-8").splitlines()
        return list(map(json.loads, lines[:ITEMS]))
    texts = (text for path in stdlib_files() for text in prose_documents(python_source(path)))
    long_enough = (text for text in texts if len(text.split()) > CONTEXT_WORDS + CHOICE_WORDS)
    documents = list(itertools.islice(long_enough, ITEMS))
    if metric == "text":
        return documents
    words = [document.split() for document in documents]
    endings = [" ".join(each[CONTEXT_WORDS:][:CHOICE_WORDS]) for each in words] * 2
    return [
        {
            "context": " ".join(each[:CONTEXT_WORDS]),
            "choices": endings[n : n + CHOICES],
            "answer": 0,
        }
        for n, each in enumerate(words)
    ]


def ours(metric: str, scored: list[Any]) -> Callable[[], list[float]]:
    from trunkline.evaluate.codings import transformers_coding
    from trunkline.evaluate.metrics import METRICS
    from trunkline.evaluate.transformers_model import as_scorable, load_model, load_tokenizer
    from trunkline.train.device import keep_freed_memory

    keep_freed_memory()
    coding = transformers_coding(load_tokenizer(MODEL, ""), "")
    model = as_scorable(
        load_model(MODEL, torch.device("cpu"), "fp32", ""), coding, None, "fp32", ""
    )

    def score() -> list[float]:
        found = METRICS[metric](model, scored, "").log_likelihoods
        return found if metric == "text" else [value for values in found for value in values]

    return score


def harness(metric: str, scored: list[Any], batch_size: int) -> Callable[[], list[float]]:
    """Its model's own methods, without its tasks, its prompts and its bootstrap."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(MODEL, device="cpu", dtype="float32", batch_size=batch_size)
    if metric == "text":
        documents = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in scored]
        return lambda: model.loglikelihood_rolling(documents, disable_tqdm=True)
    pairs = [(item["context"], f" {choice}") for item in scored for choice in item["choices"]]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    return lambda: [value for value, _ in model.loglikelihood(requests, disable_tqdm=True)]


def main(metric: str, name: str, batch_size: str = "") -> None:
    scored = items(metric)
    score = ours(metric, scored) if name == "ours" else harness(metric, scored, int(batch_size))
    # Beside the contenders' folders, for the group to compare.
    Path("..", f"{metric}-{name}{batch_size}.json").write_text(json.dumps(score()))
    turns = Turns()
    while True:
        turns.wait()
        score()


if __name__ == "__main__":
    main(*sys.argv[1:])
