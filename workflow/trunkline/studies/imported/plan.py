"""The outside runs that a study lists. They are read into its results, and never into the store."""

import glob
import os
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.files import expand
from trunkline.plan.context import Context
from trunkline.spec.base import digest
from trunkline.spec.load import short_path

# What lies beside logs, and is none.
NO_LOGS = {
    *(".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz", ".distcp", ".pkl", ".zip"),
    *(".py", ".sh", ".md", ".yaml", ".yml", ".jinja", ".png", ".pdf", ".html", ".lock"),
    *(".db-wal", ".db-shm"),
}
MOST_FILES = 100_000


def log_files(folder: Path) -> list[Path]:
    found: list[Path] = []
    for own, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(own, name) for name in sorted(names) if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() not in NO_LOGS and path.is_file()]
        if len(found) > MOST_FILES:
            raise InputError(f"{folder}: it holds over {MOST_FILES:,} files, which is the limit")
    return found


def plan_imports(context: Context) -> list[dict[str, Any]]:
    """With the digests of their files, so that the results follow a log that grows."""
    found = []
    for name, entry in (context.study.imported or {}).items():
        paths: list[Path] = []
        for text in entry.files:
            pattern = Path(text).expanduser()
            matches = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207
            folders = [path for path in matches if path.is_dir()]
            paths += folders or expand([text], context.place(f"imported.{name}.files"))
        files = [file for path in paths for file in (log_files(path) if path.is_dir() else [path])]
        files += [log for file in files if (log := Path(f"{file}-wal")).is_file()]
        found.append(
            {
                "name": name,
                "paths": [short_path(path.absolute()) for path in paths],
                "content": digest([context.digests.of(file.absolute()) for file in files]),
                "tokens_per_step": entry.tokens_per_step,
            }
        )
    return found
