"""The folders that a study writes to, from its working directory."""

from pathlib import Path

RESULTS = Path("results")
# What the workflow keeps for itself. All of it can be made again.
WORK = RESULTS / ".work"
