"""Giving neutral names to the paths of this machine that a study names."""

import glob
import itertools
import os
from pathlib import Path
from typing import Any

from trunkline.base.folders import typed_path

ELSEWHERE = Path("elsewhere")
# The keys whose values are paths. No identity holds those.
PATH_KEYS = {
    *("files", "validation_files", "tokens", "validation_tokens"),
    *("folder", "hub", "python", "sources", "ignored"),
}
# What stands under these keys goes into identities as it is written.
AS_WRITTEN = {"command", "env", "options", "settings"}


def _whole(text: str) -> Path:
    return Path(os.path.abspath(typed_path(text)))  # noqa: PTH100


class Relocation:
    """A path in the project becomes relative, and any other moves under `elsewhere/`."""

    def __init__(self) -> None:
        self.folders = {Path.cwd(): Path()}
        # Each text of the study that has been replaced, with what replaced it.
        self._renamed: dict[str, str] = {}

    def of_file(self, path: Path) -> Path | None:
        """A file's place in the bundle, if it lies in the project or where the study points."""
        path = _whole(str(path))
        inside = [folder for folder in self.folders if path.is_relative_to(folder)]
        if not inside:
            return None
        nearest = max(inside, key=lambda folder: len(folder.parts))
        return self.folders[nearest] / path.relative_to(nearest)

    def _path(self, text: str) -> str:
        if not text.startswith(("/", "~")) and ".." not in Path(text).parts:
            return text
        path = _whole(text)
        folder = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts[:-1]))
        if not any(map(folder.is_relative_to, self.folders)):
            self.folders[folder] = ELSEWHERE / str(len(self.folders))
        return self._renamed.setdefault(text, str(self.of_file(path)))

    def of_study(self, content: Any, is_a_path: bool = False, depth: int = 0) -> Any:
        """A study's content with its paths replaced."""
        if isinstance(content, list):
            return [self.of_study(item, is_a_path, depth) for item in content]
        if not isinstance(content, dict):
            return self._path(content) if is_a_path and isinstance(content, str) else content
        moved = {}
        for key, value in content.items():
            # An imported run can have its files straight after its name.
            has_paths = key in PATH_KEYS or (depth == 0 and key == "imported")
            has_paths |= is_a_path and depth == 1
            moved[key] = value if key in AS_WRITTEN else self.of_study(value, has_paths, depth + 1)
        return moved

    def renamed(self, value: Any) -> Any:
        """A value with the same replacements as the study has had."""
        if isinstance(value, list):
            return list(map(self.renamed, value))
        return self._renamed.get(value, value) if isinstance(value, str) else value
