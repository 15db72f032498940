"""A data ablation on real text: `real_corpora.py SOTU GSM8K_TRAIN GSM8K_TEST FOLDER`.

SOTU is the State of the Union addresses as JSONL, and the others are GSM8K's files. It runs the
study in the new project FOLDER, and prints the gaps at the longest horizon.
"""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd

STUDY = """
evaluations:
  sotu: {corpus: sotu}
  gsm8k: {files: gsm8k_test.jsonl, limit: 300}
horizon:
  corpora:
    sotu: {files: sotu.jsonl, validation_fraction: 0.05}
    gsm8k: {files: gsm8k_train.jsonl}
  mixes:
    sotu: {weights: {sotu: 1}}
    gsm8k: {weights: {gsm8k: 1}}
    sotu then gsm8k: {weights: {sotu: 1}, decay_weights: {sotu: 1, gsm8k: 1}}
    gsm8k then sotu: {weights: {gsm8k: 1}, decay_weights: {sotu: 1, gsm8k: 1}}
  model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 64}
  horizons: {tokens: [250k, 500k, 1M]}
  grid: {lr: 0.01}
  seeds: [1, 2, 3]
  evaluation_tokens: 20k
  choose_by: gsm8k
"""


def as_documents(problems: Path, target: Path) -> None:
    rows = map(json.loads, problems.read_text(encoding="utf-8").splitlines())
    texts = (f"{row['question']}\n{row['answer']}" for row in rows)
    target.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def print_gaps(study: str, train: Path, test: Path, folder: Path) -> None:
    """Run a study in a project that has its addresses, with GSM8K, and print its last gaps."""
    as_documents(train, folder / "gsm8k_train.jsonl")
    as_documents(test, folder / "gsm8k_test.jsonl")
    (folder / "config/config.yaml").write_text(study)
    subprocess.run([sys.executable, "-m", "snakemake"], cwd=folder, check=True)
    gaps = pd.read_csv(folder / "results/tables/evaluations_gaps.csv")
    last = gaps[(gaps["metric"] == "bits_per_byte") & (gaps["horizon"] == gaps["horizon"].max())]
    print(last[["evaluation", "a", "b", "items", "gap", "gap_low", "gap_high"]].to_string())


def main(sotu: Path, train: Path, test: Path, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "trunkline", "init", folder], check=True)
    (folder / "sotu.jsonl").symlink_to(sotu.absolute())
    print_gaps(STUDY, train, test, folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
