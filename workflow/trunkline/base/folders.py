"""The folders that a study writes to, from its working directory."""

import os
from pathlib import Path

# A study's results, unless it names another folder. All studies' jobs log here.
RESULTS = Path("results")
# In a folder of results, what the workflow keeps for itself. All of it can be made again.
OWN = ".work"
# The work folder that all studies of a project share.
WORK = RESULTS / OWN
# The kernels that torch has compiled. They are not in the store, since a lab's must hold no code.
COMPILED = WORK / "compiled"
# What trainers have written under relative paths, in a folder for each attempt.
OUTPUTS = RESULTS / "trainer-outputs"
# What a folder of results can hold.
RESERVED = {OWN, "store", "logs", "tables", "figures", "finetune", "published", "partial", "edited"}


def study_folder(path: Path) -> Path | None:
    """Find the results folder of the study that a file belongs to, if there is one."""
    return next((folder for folder in path.parents if (folder / OWN).is_dir()), None)


def typed_path(text: str | os.PathLike[str]) -> Path:
    """Read a path as a shell does: `~` is a home folder, and so is `~NAME` for a user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
