"""The default study's sweep, from an empty folder to its figure, beside the first release."""

import shutil
import subprocess
import sys
from pathlib import Path

from measuring import run_once
from ratios import Ratio, Result, measure

from trunkline.base import assets

RELEASE = "fa44650"
FIGURE = "results/figures/horizon.pdf"


def _seconds(source: Path) -> float:
    folder = Path("sweep")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    python = ["env", f"PYTHONPATH={source / 'workflow'}", sys.executable]
    return run_once([*python, "-m", "snakemake", FIGURE, "-s", source / "Snakefile"], folder)[0]


def default_sweep() -> list[Result]:
    released = Path(RELEASE).absolute()
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", assets.ROOT, released], check=True)
    subprocess.run(["git", "checkout", "--quiet", RELEASE], cwd=released, check=True)
    sources = [("ours s", assets.ROOT), (f"{RELEASE} s", released)]

    def one_round() -> dict[str, float]:
        sources.reverse()
        return {name: _seconds(source) for name, source in sources}

    name = f"the default sweep's speed, over {RELEASE}"
    ratio = Ratio(name, f"{RELEASE} s", "ours s", at_least=1.3)
    # A round takes minutes, and six are the fewest that give an interval.
    return measure(one_round, [ratio], fewest_rounds=6)
