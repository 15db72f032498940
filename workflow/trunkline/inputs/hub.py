"""Pinning Hub names to commits, once, in a lock file."""

import json
import re
from pathlib import Path

from trunkline.base.errors import InputError, warn
from trunkline.spec.recipes import HubSource
from trunkline.store.entries import write_json

COMMIT = re.compile(r"[0-9a-f]{40}")
# Stands for a commit that could not be looked up. No job ever runs with it.
UNPINNED = "unpinned"
TIMEOUT_SECONDS = 10
CONFIG = "config.json"


def _look_up(name: str, revision: str, place: str, dataset: bool) -> str | None:
    """The commit that a revision stands for, or None if the Hub cannot be reached."""
    from huggingface_hub import dataset_info, errors, get_hf_file_metadata, hf_hub_url

    try:
        if dataset:
            return dataset_info(
                name, revision=revision, timeout=TIMEOUT_SECONDS, expand=["sha"]
            ).sha
        url = hf_hub_url(name, "tokenizer_config.json", revision=revision)
        return get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).commit_hash
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
    ):
        kind = "dataset" if dataset else "tokenizer"
        raise InputError(
            f'{place}: the Hub has no {kind} at "{name}", revision "{revision}", '
            "that you may read. Check the name, or log in with `hf auth login`."
        ) from None
    except Exception:  # The client's network errors share no class across its versions.
        return None


def hub_config(source: HubSource) -> Path | None:
    """A model's config.json, in the client's cache. Nothing, if it cannot be had at one try."""
    from huggingface_hub import (
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    name, revision = source.hub, source.revision
    if revision == UNPINNED:
        return None
    try:
        cached = try_to_load_from_cache(name, CONFIG, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        # The download itself would retry for half a minute.
        get_hf_file_metadata(hf_hub_url(name, CONFIG, revision=revision), timeout=TIMEOUT_SECONDS)
        return Path(hf_hub_download(name, CONFIG, revision=revision))
    except Exception:  # The client's network errors share no class across its versions.
        return None


class Pins:
    """The lock file, which maps each NAME@REVISION to a commit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unreachable: set[str] = set()

    def _read(self) -> dict[str, str]:
        try:
            pins = dict(json.loads(self.path.read_text(encoding="utf-8-sig")))
            if all(COMMIT.fullmatch(commit) for commit in pins.values()):
                return pins
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            pass
        raise InputError(f"{self.path}: expected JSON that maps NAME@REVISION to a commit")

    def pin(self, name: str, revision: str | None, place: str, dataset: bool = False) -> HubSource:
        revision = revision or "main"
        if COMMIT.fullmatch(revision):
            return HubSource(hub=name, revision=revision)
        key = f"datasets/{name}@{revision}" if dataset else f"{name}@{revision}"
        pins = self._read()
        if key not in pins and key not in self.unreachable:
            commit = _look_up(name, revision, place, dataset)
            if commit:
                pins[key] = commit
                write_json(self.path, pins)
            else:
                self.unreachable.add(key)
                warn(f"{place}: cannot reach {key} on the Hub, so its runs count as not cached")
        return HubSource(hub=name, revision=pins.get(key, UNPINNED))
