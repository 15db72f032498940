"""A search for a mix and a forecast, on real text: `predictions.py OUTSIDE FOLDER [mix|ladder]`.

OUTSIDE has the State of the Union addresses (`text/sotu.jsonl`), Shakespeare's plays
(`text/tinyshakespeare.txt`) and GSM8K (`gsm8k/`). Each study runs in a new project under FOLDER,
and its answer is printed.
"""

import subprocess
import sys
from pathlib import Path

from real_corpora import as_documents

MIX = """
evaluations:
  addresses: {corpus: addresses, limit: 4}
  plays: {corpus: plays}
  gsm8k: {files: gsm8k_test.jsonl, limit: 100}
horizon:
  corpora:
    addresses: {files: sotu.jsonl, validation_fraction: 0.05}
    plays: {files: plays.txt, validation_fraction: 0.05}
    gsm8k: {files: gsm8k_train.jsonl}
  mixes:
    best: {search: {runs: 24, max_passes: 4}}
  model: {layers: 1, width: 32, heads: 2, ffn_width: 96, context: 64}
  horizons: {tokens: [250k, 1M]}
  grid: {lr: 0.01}
  evaluation_tokens: 20k
  choose_by: [addresses, plays, gsm8k]
"""
LADDER = """
horizon:
  data: {files: sotu.jsonl}
  model: {layers: 1, heads: 2, context: 64}
  models:
    s: {width: 16, ffn_width: 48}
    m: {width: 24, ffn_width: 72}
    l: {width: 32, ffn_width: 96}
    xl: {width: 48, ffn_width: 144, forecast: true}
  horizons: [20, 40, 80]
  grid: {lr: [0.003, 0.01, 0.03]}
  extend: [lr]
  evaluation_tokens: 50k
"""


def main(outside: Path, folder: Path, names: list[str]) -> None:
    for name in names:
        project = folder / name
        subprocess.run([sys.executable, "-m", "trunkline", "init", project], check=True)
        (project / "sotu.jsonl").symlink_to(outside / "text/sotu.jsonl")
        (project / "plays.txt").symlink_to(outside / "text/tinyshakespeare.txt")
        for split in ("train", "test"):
            (source,) = (outside / "gsm8k").glob(f"*{split}*.jsonl")
            as_documents(source, project / f"gsm8k_{split}.jsonl")
        (project / "config/config.yaml").write_text({"mix": MIX, "ladder": LADDER}[name])
        subprocess.run([sys.executable, "-m", "snakemake"], cwd=project, check=True)
        print((project / "results/summary.md").read_text().partition("## How sure")[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]), sys.argv[3:] or ["mix", "ladder"])
