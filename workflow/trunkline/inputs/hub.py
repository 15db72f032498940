"""Pinning Hub names to commits, once, in a lock file.

A branch on the Hub can move, so an identity holds the commit. `Pins` looks each name up the first
time and reads the lock file from then on. If the Hub cannot be reached, planning goes on with
`UNPINNED`, and the runs that need the name count as not cached.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trunkline.base.errors import InfrastructureError, InputError, TrunklineError, first_line, warn
from trunkline.spec.recipes import HubSource
from trunkline.store.entries import write_json

COMMIT = re.compile(r"[0-9a-f]{40}")
# Stands for a commit that could not be looked up. No job ever runs with it.
UNPINNED = "unpinned"
TIMEOUT_SECONDS = 10
CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"


def _refused(action: str, place: str) -> InputError:
    return InputError(
        f"{place}: cannot {action}: the Hub refuses. If it is gated, accept its terms on its page. "
        "Then log in with `hf auth login`, or set HF_TOKEN."
    )


def hub_failure(error: BaseException, action: str, place: str) -> TrunklineError:
    """Turn an error of the Hub client's into ours, even if another library has wrapped it."""
    cause: BaseException | None = error
    while cause:
        if getattr(getattr(cause, "response", None), "status_code", 0) in (401, 403):
            return _refused(action, place)
        cause = cause.__cause__
    return InfrastructureError(f"{place}: cannot {action}: {first_line(error)}")


def _look_up(name: str, revision: str, place: str, dataset: bool, probe: str) -> str | None:
    """Ask the Hub for a revision's commit. Return None if the Hub cannot be reached."""
    from huggingface_hub import dataset_info, errors, get_hf_file_metadata, hf_hub_url

    try:
        if dataset:
            return dataset_info(
                name, revision=revision, timeout=TIMEOUT_SECONDS, expand=["sha"]
            ).sha
        url = hf_hub_url(name, probe, revision=revision)
        return get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS).commit_hash
    except errors.GatedRepoError:
        raise _refused(f"read {name}", place) from None
    except (
        errors.HFValidationError,
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
    ):
        model = "model" if probe == CONFIG else "tokenizer"
        kind = "dataset" if dataset else model
        raise InputError(
            f'{place}: the Hub has no {kind} at "{name}", revision "{revision}", '
            "that you may read. Check the name, or log in with `hf auth login`."
        ) from None
    except Exception:  # The client's network errors share no class across its versions.
        return None


def hub_file(source: HubSource, file: str) -> Path | None:
    """Get a model's small file into the Hub client's cache, or None if one try fails."""
    from huggingface_hub import (
        errors,
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    name, revision = source.hub, source.revision
    if revision == UNPINNED:
        return None
    try:
        cached = try_to_load_from_cache(name, file, revision=revision)
        if cached is not None:
            # The cache also knows which files a commit lacks.
            return Path(cached) if isinstance(cached, str) else None
        # The download itself would retry for half a minute. It notes a missing file, though.
        with suppress(errors.RemoteEntryNotFoundError):
            get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=TIMEOUT_SECONDS)
        return Path(hf_hub_download(name, file, revision=revision))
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

    def pin(
        self,
        name: str,
        revision: str | None,
        place: str,
        dataset: bool = False,
        probe: str = TOKENIZER_CONFIG,
    ) -> HubSource:
        """Resolve a name to its commit. For a model, `probe` is a file that it must have."""
        revision = revision or "main"
        if COMMIT.fullmatch(revision):
            return HubSource(hub=name, revision=revision)
        key = f"datasets/{name}@{revision}" if dataset else f"{name}@{revision}"
        pins = self._read()
        if key not in pins and key not in self.unreachable:
            commit = _look_up(name, revision, place, dataset, probe)
            if commit:
                # Another study may have pinned something during the look-up.
                pins = {key: commit} | self._read()
                write_json(self.path, pins)
            else:
                self.unreachable.add(key)
                warn(f"{place}: cannot reach {key} on the Hub, so its runs count as not cached")
        return HubSource(hub=name, revision=pins.get(key, UNPINNED))

    def pin_models(self, names: Iterable[str], place: str) -> list[HubSource]:
        """Pin the models that a command names, each as NAME or NAME@REVISION."""
        sources = {}
        for text in sorted(names):
            name, _, revision = text.partition("@")
            if name in sources:
                raise InputError(f'{place}: "{name}" is listed twice. A command sees one revision.')
            if not Path(name).is_dir():
                sources[name] = self.pin(name, revision or None, place, probe=CONFIG)
        return list(sources.values())
