"""Finding the files in a folder that could be logs."""

import os
from pathlib import Path

from trunkline.base.errors import InputError

# What lies beside logs, and is none.
NO_LOGS = {
    *(".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npy", ".npz", ".distcp", ".pkl", ".zip"),
    *(".py", ".sh", ".md", ".yaml", ".yml", ".jinja", ".png", ".pdf", ".html", ".lock"),
    *(".db-wal", ".db-shm"),
}
MOST_FILES = 100_000


def log_files(folder: Path) -> list[Path]:
    """List the files under a folder that could be logs, in order, without hidden ones."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() not in NO_LOGS and path.is_file()]
        if len(found) > MOST_FILES:
            raise InputError(f"{folder}: it holds over {MOST_FILES:,} files, which is the limit")
    return found
