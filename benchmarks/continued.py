"""What distilgpt2 gains and forgets on GSM8K: `continued.py SOTU GSM8K_TRAIN GSM8K_TEST FOLDER`.

The arguments are those of real_corpora.py. The State of the Union addresses stand in for the text
that the model was pretrained on: one line replays the earlier ones, and the last 32 are held out.
"""

import json
import subprocess
import sys
from pathlib import Path

from real_corpora import print_gaps

HELD_OUT, OPENING = 32, 600
STUDY = """
evaluations:
  gsm8k: {files: gsm8k_test.jsonl, limit: 32}
  sotu: {files: sotu_test.jsonl}
horizon:
  model: {hub: distilbert/distilgpt2, context: 128}
  corpora:
    gsm8k: {files: gsm8k_train.jsonl}
    sotu: {files: sotu_train.jsonl}
  mixes:
    plain: {weights: {gsm8k: 1}}
    replay: {weights: {gsm8k: 3, sotu: 1}}
  baseline: plain
  batch_size: 4
  horizons: {tokens: [10240, 20480]}
  schedule: {warmup_steps: 4}
  grid: {lr: 1e-4}
  seeds: [1, 2, 3]
  evaluation_tokens: 512
  choose_by: gsm8k
"""


def write(target: Path, texts: list[str]) -> None:
    target.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def main(sotu: Path, train: Path, test: Path, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "trunkline", "init", folder], check=True)
    addresses = [json.loads(row)["text"] for row in sotu.read_text(encoding="utf-8").splitlines()]
    write(folder / "sotu_train.jsonl", addresses[:-HELD_OUT])
    write(folder / "sotu_test.jsonl", [text[:OPENING] for text in addresses[-HELD_OUT:]])
    print_gaps(STUDY, train, test, folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
