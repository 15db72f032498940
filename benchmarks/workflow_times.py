"""Wall-clock time of the shipped studies, each from an empty folder, on all of the cores."""

import subprocess
import sys
import tempfile
import time

from trunkline.base import assets

# Snakemake's arguments, and the most seconds that two cores should need.
CASES = {
    "published figures": (["published"], 30),
    "first study": (["--configfile", str(assets.ROOT / "config" / "first.yaml")], 120),
    "tiny study": (["--configfile", str(assets.ROOT / "config" / "tiny.yaml")], 180),
    "default study": ([], 720),
}


def seconds(arguments: list[str]) -> float:
    command = [sys.executable, "-m", "snakemake", "--snakefile", str(assets.ROOT / "Snakefile")]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(command + arguments, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - began


if __name__ == "__main__":
    for name, (arguments, limit) in CASES.items():
        taken = seconds(arguments)
        print(f"{name:20} {taken:4.0f} s  limit {limit} s  {'met' if taken <= limit else 'MISSED'}")
