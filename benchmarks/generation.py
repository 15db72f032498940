"""`metric: generate` beside a plain loop over `model.generate`: their answers, and their times.

    python benchmarks/generation.py PROBLEMS.jsonl

The file has the fields `question` and `answer`, as GSM8K does. The two take turns, in one process.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from trunkline.data.items import asked
from trunkline.evaluate import generation
from trunkline.evaluate.transformers_model import context_of
from trunkline.spec.recipes import Generating, RowChoice


def plain_answer(model: Any, tokenizer: Any, question: str, new: int) -> str:
    turns = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=new, do_sample=False)
    return str(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in (("count", 20), ("new", 256), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with given.problems.open(encoding="utf-8") as file:
        rows = list(map(json.loads, itertools.islice(file, given.count)))
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(given.model, dtype="float32") for _ in "ab"
    )
    items = [asked(row, RowChoice(), str(given.problems)) for row in rows]
    how = Generating(max_new_tokens=given.new, extract=None)
    for _ in range(given.rounds):
        began = time.monotonic()
        samples = generation.score(ours, tokenizer, context_of(ours), items, how).samples
        between = time.monotonic()
        plain = [plain_answer(theirs, tokenizer, row["question"], given.new) for row in rows]
        batched, looped = between - began, time.monotonic() - between
        same = sum(sample.generated == text for sample, text in zip(samples, plain, strict=True))
        print(f"{same} of {len(rows)} alike; {batched:.1f} s against {looped:.1f} s", flush=True)


if __name__ == "__main__":
    main()
