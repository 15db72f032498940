"""The outside runs that a study lists. They are read into its results, and never into the store."""

import glob
from pathlib import Path
from typing import Any

from trunkline.inputs.files import expand
from trunkline.inputs.log_files import log_files
from trunkline.plan.context import Context
from trunkline.spec.base import digest
from trunkline.spec.load import short_path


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
