"""Starts one node's ranks: `python -m trunkline.spawn FOLDER`.

A job that is already under way starts this module through srun by name, so the name has to stay.
"""

import json
import os
import sys
from pathlib import Path

from trunkline.base.processes import child_process
from trunkline.base.spawn import FILE, Spawn


def main(folder: Path) -> None:
    with child_process(folder):
        spawn = Spawn(**json.loads((folder / FILE).read_text()))
        spawn.run_on_node(folder, int(os.environ["SLURM_PROCID"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
