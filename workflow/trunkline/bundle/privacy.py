"""Keeping this machine's paths, its names and the user's secrets out of a bundle.

`Relocation` gives the study's paths neutral names, which changes no identity. `Privacy` takes
hosts, folders and secrets out of the records, and then searches all the packed files for any that
are left. What identities do hold is handled in `withheld.py`.
"""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from trunkline.base.folders import typed_path
from trunkline.base.secrets import IN_AN_ADDRESS, SECRET_FORM, SECRET_NAME
from trunkline.spec.base import WITHHELD

# As in `API_KEY = "..."` or `export WANDB_KEY=...`.
ASSIGNED = re.compile(
    r"""(?m)\b(\w+)["']?\]? *[=:] *["']([\w+/=.@!#-]{8,})["']|^export (\w+)=(\w[^\s$]{7,})"""
)
SHORTEST_SECRET = 8
SYSTEM_FOLDERS = "usr|bin|dev|proc|sys|etc"
WHOLE_PATH = re.compile(rf"""(?:^|(?<=[\s="':,\[]))/(?!(?:{SYSTEM_FOLDERS})/)[\w.-]+/[\w./-]*""")


class Privacy:
    def __init__(self, folders: Iterable[Path], withheld: Iterable[str]) -> None:
        """`folders` are those of this machine that the study uses, and `withheld` its secrets."""
        self._withheld = sorted(text for text in withheld if len(text) >= SHORTEST_SECRET)
        inner = (folder for folder in (*folders, Path.home()) if len(folder.parts) > 1)
        named = {str(f) for f in inner if not re.fullmatch(SYSTEM_FOLDERS, f.parts[1])}
        self._folders = sorted(named, key=len, reverse=True)
        self._secrets = {
            name: value
            for name, value in os.environ.items()
            if SECRET_NAME.fullmatch(name) and len(value) >= SHORTEST_SECRET
        }

    def _without_folders(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._without_folders(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._without_folders, value))
        for folder in self._folders if isinstance(value, str) else ():
            value = value.replace(f"{folder}/", ".../")
        for secret in self._withheld if isinstance(value, str) else ():
            value = value.replace(secret, "...")
        return value

    def of_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """Strip a record of hosts, jobs and notes, and its messages of folders and secrets."""

        def unnamed(made: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in made.items() if key != "observed"}
            return kept | {"host": "", "job_id": None}

        made = unnamed(record["provenance"])
        if "earlier" in made:
            made["earlier"] = list(map(unnamed, made["earlier"]))
        return record | {"provenance": made, "result": self._without_folders(record["result"])}

    def leaks(self, files: Mapping[str, bytes], study_file: str) -> Iterator[str]:
        """List what these files would still give away. A secret is named, and never shown."""
        for path in WHOLE_PATH.findall(files[study_file].decode()):
            yield f"{study_file}: it has the path {path}"
        for name, content in files.items():
            text = "" if name.endswith(".safetensors") else content.decode(errors="replace")
            if SECRET_FORM.search(text) or IN_AN_ADDRESS.search(text):
                yield f"{name}: it has what looks like an access token, a password or a private key"
            for found in ASSIGNED.finditer(text):
                key, value = filter(None, found.groups())
                is_plain = value.startswith(WITHHELD) or SECRET_NAME.fullmatch(value)
                if SECRET_NAME.fullmatch(key) and not is_plain:
                    yield f"{name}: it sets {key}, which looks like a secret"
            if any(secret in text for secret in self._withheld):
                yield f"{name}: it has a secret that the study has too"
            for variable, value in self._secrets.items():
                if os.fsencode(value) in content:
                    yield f"{name}: it has the value of ${variable}"
            for folder in self._folders:
                if os.fsencode(f"{folder}/") in content:
                    yield f"{name}: it has the path {folder}"


# Giving neutral names to the paths of this machine that a study names.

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
        """Find a file's place in the bundle, if it is in the project or where the study points."""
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
        """Replace the paths in a study's content."""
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
        """Make the same replacements in a value as were made in the study."""
        if isinstance(value, list):
            return list(map(self.renamed, value))
        return self._renamed.get(value, value) if isinstance(value, str) else value
