"""Rows for TRL's objectives and for questions, and studies that use them."""

import json
from pathlib import Path

from tests.support.checkpoints import checkpoint
from tests.support.studies import finetune, from_folder


def turn(role, content):
    return [{"role": role, "content": content}]


def jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


PROMPTS = [
    {"prompt": turn("user", f"Say {n}." + "!" * (n % 3)), "answer": str(n)} for n in range(12)
]
ROWS = {
    "dpo": [
        {
            "prompt": row["prompt"],
            "chosen": turn("assistant", row["answer"]),
            "rejected": turn("assistant", "I will not."),
        }
        for row in PROMPTS
    ],
    "kto": [
        {
            "prompt": row["prompt"],
            "completion": turn("assistant", "ab"[n % 2] * n),
            "label": n % 2 == 0,
        }
        for n, row in enumerate(PROMPTS, 1)
    ],
    "grpo": PROMPTS,
}
REWARD = """\
def letters(completions, answer, **kwargs):
    assert len(answer) == len(completions)
    return [float(sum(map(str.isalpha, each[0]["content"]))) for each in completions]
"""
OPTIONS = {"dpo": {"beta": 0.3}, "kto": {"beta": 0.3}}
OPTIONS["grpo"] = {
    "num_generations": 2,
    "max_completion_length": 5,
    "beta": 0.1,
    "temperature": 2.0,
}


def objective(name, **changes):
    """A fine-tune of a small pretrained model by one of TRL's trainers."""
    if not Path("base").exists():
        checkpoint("base")
    own = {"objective": name, "data": {"files": jsonl(f"{name}.jsonl", ROWS[name])}}
    own |= {"options": OPTIONS[name], "optimizer": {"lr": 0.003}, "gradient_checkpointing": False}
    if name == "grpo":
        Path("lab.py").write_text(REWARD)
        own["reward"] = "lab:letters"
    return finetune(**from_folder("base") | own | changes)


def questions(**changes):
    keys = {"files": jsonl("questions.jsonl", PROMPTS), "metric": "generate", "max_new_tokens": 4}
    return keys | changes
