"""Writes the data of pipeline.yaml and accuracy.yaml. The task is to name the highest digit.

Each string of digits is in one file only.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

# The share of the demonstrations that name the lowest, which the later stages have to mend.
WRONG = 0.5


def write(name: str, rows: list[dict[str, Any]]) -> None:
    text = "".join(json.dumps(row) + "\n" for row in rows)
    Path(__file__).with_name(name).write_text(text, encoding="utf-8")


def main() -> None:
    chance = random.Random(0)
    strings = [f"{number:04d}" for number in range(10_000) if number % 1111]
    chance.shuffle(strings)
    unused = iter(strings)

    def take(count: int) -> list[str]:
        return list(itertools.islice(unused, count))

    facts = [f"{each}: {min(each)} to {max(each)}" for each in take(2000)]
    write("text.jsonl", [{"text": fact} for fact in facts])
    shown = {each: min(each) if chance.random() < WRONG else max(each) for each in take(600)}
    write("demonstrations.jsonl", [{"prompt": p, "completion": c} for p, c in shown.items()])
    write("pairs.jsonl", [{"prompt": p, "chosen": max(p), "rejected": min(p)} for p in take(160)])
    for name, count in (("prompts", 500), ("dev", 200), ("test", 300)):
        write(f"{name}.jsonl", [{"prompt": each, "answer": max(each)} for each in take(count)])
    write("rows.jsonl", [{"prompt": each, "completion": max(each)} for each in take(600)])


if __name__ == "__main__":
    main()
