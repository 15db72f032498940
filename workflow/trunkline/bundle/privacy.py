"""Keeping this machine's paths, its names and the user's secrets out of a bundle."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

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
        """A record without hosts, jobs and notes, and without folders or secrets in messages."""

        def unnamed(made: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in made.items() if key != "observed"}
            return kept | {"host": "", "job_id": None}

        made = unnamed(record["provenance"])
        if "earlier" in made:
            made["earlier"] = list(map(unnamed, made["earlier"]))
        return record | {"provenance": made, "result": self._without_folders(record["result"])}

    def leaks(self, files: Mapping[str, bytes], study_file: str) -> Iterator[str]:
        """What these files would still give away. A secret is named, and never shown."""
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
