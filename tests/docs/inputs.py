"""What the pages take for granted: the reader's own files, and the values of placeholders.

To give a page a file, add it to FILES. Every page and every study gets all of them.
"""

import gzip
import itertools
import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pandas as pd

from tests.docs.pages import blocks
from tests.support.checkpoints import checkpoint
from tests.support.post_training import ROWS
from tests.support.studies import CHAT, CORPUS, ROOT, TEXTS

PUBLISHED = ROOT / "resources/published"
# The least that the walk-through asks for.
CORPUS_BYTES = 1_500_000
GRPO = """\
import sys
steps = int(sys.argv[sys.argv.index("--steps") + 1])
print("generating\\nupdating\\n" * steps)
"""
TASK = """\
task: my_task
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: question
doc_to_target: answer
"""


def own_text(path):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(source.read_bytes() for source in sources)
    path.write_text(text[:CORPUS_BYTES].decode(errors="ignore"), encoding="utf-8")


def isoflop_runs(path):
    """Runs that follow Chinchilla's law, at five sizes for each of four budgets."""
    rows = []
    for train_set, floor in (("web", 1.7), ("books", 1.9)):
        for compute, ratio in itertools.product((1e18, 4e18, 2e19, 1e20), (0.25, 0.5, 1, 2, 4)):
            params = round(ratio * (compute / 120) ** 0.5)
            tokens = round(compute / 6 / params)
            loss = floor + 406 / params**0.34 + 411 / tokens**0.28
            rows.append((train_set, compute, params, tokens, loss))
    columns = ["train_set", "compute", "params", "tokens", "c4_val_loss"]
    pd.DataFrame(rows, columns=columns).to_csv(path, index=False)


def mix_runs(path):
    share = pd.Series([0.1, 0.3, 0.5, 0.7, 0.9])
    runs = pd.DataFrame({"w_web": share, "w_code": 1 - share})
    runs.assign(loss_web=3 * share**-0.05, loss_code=2 * (1 - share) ** -0.1).to_csv(
        path, index=False
    )


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def choices_as_the_page_shows_them():
    return next(block.text for block in blocks("docs/evaluations.md") if block.language == "json")


# A file's text, a file or folder to copy, or a function that writes to the path.
FILES = {
    "corpus.txt": own_text,
    "text/part-1.jsonl.gz": lambda path: path.write_bytes(gzip.compress(CORPUS.read_bytes())),
    "rows.jsonl": CHAT,
    "held_out.jsonl": jsonl({"text": text} for text in TEXTS[:4]),
    "arc_easy.jsonl": choices_as_the_page_shows_them(),
    "questions.jsonl": jsonl([{"question": "What do bees make?", "answer": "honey"}] * 2),
    "pairs.jsonl": jsonl(ROWS["dpo"]),
    "dpo_script.py": ROOT / "config/examples/dpo_script.py",
    "tasks/my_task.yaml": TASK,
    "my-model": checkpoint,
    "upgraded": lambda path: path.symlink_to(sys.prefix),
    "other": lambda path: path.symlink_to(sys.prefix),
    "grpo.py": GRPO,
    "distil.py": ROOT / "config/examples/hf_trainer.py",
    "runs.csv": isoflop_runs,
    "mixes.csv": mix_runs,
    "data/rows.jsonl": ROOT / "config/examples/pipeline/rows.jsonl",
    "data/dev.jsonl": ROOT / "config/examples/pipeline/dev.jsonl",
    "scored.jsonl": jsonl({"text": f"{n} {TEXTS[0]}", "score": n % 5} for n in range(2000)),
    "old/sweep.csv": PUBLISHED / "horizon_runs.csv",
    "odd.log": "".join(f"<{n}> nll~{5 - n / 9:.3f} held~{6 - n / 9:.3f}\n" for n in range(1, 21)),
    "logs/a.log": "".join(f"s:{step} trl:{5 - step / 50:.4f}\n" for step in range(1, 101)),
    # verl.yaml is only planned, which reads no row of these.
    "data/gsm8k/train.parquet": "",
    "data/math/train.parquet": "",
    "resources": ROOT / "resources",
}


def write_files(folder):
    for name, content in FILES.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content, encoding="utf-8")
        elif isinstance(content, Path):
            (shutil.copytree if content.is_dir() else shutil.copy)(content, path)
        else:
            content(path)


def placeholders(folder):
    """The words that a reader replaces in a command, each with its value in this folder."""
    values = {"LOG...": "logs/a.log", "STORE": "lab-store", "LAB": str(os.getgid())}
    runs = folder / "results/tables/horizon_runs.csv"
    if runs.exists():
        identities = pd.read_csv(runs)["identity"]
        values |= {"ID": identities.iloc[0][:12], "OTHER_ID": identities.iloc[-1][:12]}
    return values
