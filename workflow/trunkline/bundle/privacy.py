"""Keeping this machine's paths, its names and the user's secrets out of a bundle."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

SECRET_NAME = re.compile(r"(?:\w*_)?(?:TOKEN|SECRET|PASSWORD|(?:API|ACCESS|SECRET)_KEY)", re.I)
# Access tokens of the Hub, GitHub, W&B, model providers and AWS.
SECRET_FORM = re.compile(
    rb"\b(?:hf_|gh[pos]_|wandb_v1_|sk-)[\w-]{30,}|\bAKIA[A-Z0-9]{16}\b|PRIVATE KEY-----"
)
SHORTEST_SECRET = 12
SYSTEM_FOLDERS = "usr|bin|dev|proc|sys|etc"
WHOLE_PATH = re.compile(rf"""(?:^|(?<=[\s="':,\[]))/(?!(?:{SYSTEM_FOLDERS})/)[\w.-]+/[\w./-]*""")


def _named_secrets(content: Any) -> Iterator[str]:
    """The keys with a secret's name under any `env` of a study."""
    if isinstance(content, dict):
        variables = content.get("env") or {}
        yield from (name for name in variables if SECRET_NAME.fullmatch(name) and variables[name])
        for value in content.values():
            yield from _named_secrets(value)


class Privacy:
    def __init__(self, folders: Iterable[Path]) -> None:
        """`folders` are those of this machine that the study uses."""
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
        return value

    def of_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """A record without its hosts and jobs, and without folders in its result's messages."""
        unnamed = {"host": "", "job_id": None}
        made = record["provenance"] | unnamed
        if "earlier" in made:
            made["earlier"] = [earlier | unnamed for earlier in made["earlier"]]
        return record | {"provenance": made, "result": self._without_folders(record["result"])}

    def leaks(self, files: Mapping[str, bytes], study: Any, study_file: str) -> Iterator[str]:
        """What these files would still give away. A secret is named, and never shown."""
        for name in _named_secrets(study):
            yield f'{study_file}: "env" sets {name}, which looks like a secret'
        for path in WHOLE_PATH.findall(files[study_file].decode()):
            yield f"{study_file}: it has the path {path}"
        for name, content in files.items():
            if SECRET_FORM.search(content):
                yield f"{name}: it has what looks like an access token or a private key"
            for variable, value in self._secrets.items():
                if os.fsencode(value) in content:
                    yield f"{name}: it has the value of ${variable}"
            for folder in self._folders:
                if os.fsencode(f"{folder}/") in content:
                    yield f"{name}: it has the path {folder}"
