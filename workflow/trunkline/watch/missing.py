"""Finding the user's file for a module that a snapshot lacks. Python opens none for it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.folders import RESULTS
from trunkline.watch.judge import Judge

NO_MODULE = re.compile(r"No module named '?([\w.]+)|cannot import name '(\w+)' from '([\w.]+)'")
MOST_FOLDERS = 5000


def _folders(judge: Judge) -> Iterator[Path]:
    """List the user's folders under the snapshot's roots, the nearest first."""
    queue = list(judge.snapshot.roots)
    for folder in queue:
        yield folder
        _, names, _ = next(os.walk(folder), ("", [], []))
        inner = (folder / name for name in sorted(names) if name != RESULTS.name)
        if len(queue) < MOST_FOLDERS:
            queue += [path for path in inner if not judge.places.holds_libraries(path)]


def missing_module(judge: Judge, message: str) -> InputError | None:
    """Make the error that names the file of a failed import, if the user has such a file."""
    found = NO_MODULE.search(message)
    if not found:
        return None
    name = (found[1] or f"{found[3]}.{found[2]}").replace(".", "/")
    planned = {file.path for file in judge.snapshot.files}
    for folder in _folders(judge):
        for pattern in (f"{name}.py", f"{name}/__init__.py", f"{name}/*.py"):
            for path in sorted(folder.glob(pattern)):
                if path.resolve() not in planned:
                    return judge.unplanned(path.resolve())
    return None
