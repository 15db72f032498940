"""The store: the folder that keeps every finished run under its identity.

`Store` knows the paths, the locks and the header `store.json`. A new run's weights and record are
staged first and then moved into place, so that a killed job leaves no half result. Snakemake
deletes declared outputs when a job fails or reruns, so nothing in here is ever one. `docs/store.md`
describes the layout.
"""

import itertools
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, cast

from filelock import Timeout
from typing_extensions import TypedDict

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import InputError, OutOfTimeError
from trunkline.base.locks import flock
from trunkline.base.progress import say
from trunkline.store.entries import (
    LEFTOVER,
    DamagedEntryError,
    new_entry,
    parsed,
    read_json,
    remove_empty_folders,
    remove_entry,
    write_json,
)
from trunkline.store.provenance import Provenance, first_finished, provenance

FORMAT = 1
IDENTITY = re.compile(r"[0-9a-f]{64}")
# In a sweep's run's entry, and in that of its weights.
HISTORY_FILE, WEIGHTS_FILE = "history.safetensors", "weights.safetensors"
# What a user's function has logged of a run, beside its history and in its states.
METRICS_FILE = "metrics.json"
FOLDERS = (
    *("runs", "weights", "staged", "evaluations", "tokenizers", "states", "data"),
    *("roots", "attempts", "rates", "ledgers", "checks", "listings", "locks"),
)
# The names that we give in those folders. The store's own folder may be a user's scratch folder.
OWN_NAME = re.compile(r"(\w+-)?[0-9a-f]{64}(\.json)?|[0-9a-f]{32}|earlier\.json|finished\.jsonl")


@dataclass(frozen=True)
class Record:
    """A finished run. The recipe stays plain JSON, so that every later version can read it."""

    identity: str
    recipe: dict[str, Any]
    result: dict[str, Any]
    provenance: Provenance


# A run's record, with the names that a study gave it.
Named = tuple[Record, dict[str, Any]]


class Header(TypedDict):
    """The content of `store.json`, beside its notes."""

    format: int
    id: str
    # It rises each time that a run is dropped.
    generation: int


# By project, and then by an input's name: what identifies that input. See `inputs.known`.
Notes = dict[str, dict[str, Any]]


class Marker(Header):
    """All of `store.json`."""

    inputs: NotRequired[Notes]
    # In a bundle. See `spec.base.ALIASES`.
    aliases: NotRequired[dict[str, str]]


def _is_a_repeat(old: Record, new: Record) -> bool:
    """Say whether training again gave the same weights, judging by the losses.

    For a user's trainer the answer is no, since its loss need not tell.
    """
    same = all(old.result.get(key) == new.result.get(key) for key in ("status", "loss", "losses"))
    return same and "trainer" not in new.recipe


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._marker = root / "store.json"

    def _marked(self) -> dict[str, Any] | None:
        """Read and check `store.json`, if there is one."""
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{self.root}: the store must be a folder, and this is a file")
        try:
            content = self._marker.read_bytes()
            header: dict[str, Any] = json.loads(content)
            newer = header["format"] > FORMAT
            if not newer:
                parsed(Marker, content)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(
                f"{self._marker} is damaged. Delete it: it is written anew, and no run is lost."
            ) from None
        if newer:
            raise InputError(
                f"{self.root}: this store has format {header['format']}, and this Trunkline "
                f"reads up to {FORMAT}. Upgrade Trunkline."
            )
        return header

    def header(self) -> Header | None:
        """Read the store's header, or return None if nothing has been stored yet."""
        marked = self._marked()
        if marked is None:
            return None
        return cast(Header, {key: marked[key] for key in Header.__annotations__})

    def aliases(self) -> dict[str, str]:
        return (self._marked() or {}).get("aliases", {})

    def notes(self) -> Notes:
        """Read what the store remembers of its studies' inputs."""
        return (self._marked() or {}).get("inputs", {})

    def add_notes(self, project: str, notes: dict[str, Any]) -> None:
        with self.lock("store"):
            marked = self._marked()
            assert marked is not None
            marked.setdefault("inputs", {}).setdefault(project, {}).update(notes)
            write_json(self._marker, marked)

    def listing(self, sha256: str) -> dict[str, str] | None:
        """Look up the files behind a digest in a recipe, each with its own digest."""
        with suppress(OSError, ValueError, TypeError):
            return parsed(dict[str, str], (self.root / "listings" / f"{sha256}.json").read_bytes())
        return None

    def add_listing(self, sha256: str, files: dict[str, str]) -> None:
        if self.listing(sha256) != files:
            write_json(self.root / "listings" / f"{sha256}.json", files)

    def create(self) -> None:
        if self.header() is None:
            with self.lock("store"):
                if self.header() is None:
                    # Without this folder, it is a store that was used before there were roots.
                    if not self.identities():
                        (self.root / "roots").mkdir(exist_ok=True)
                    self._write_header(uuid.uuid4().hex, 0)

    def _write_header(self, name: str, generation: int) -> None:
        header = Header(format=FORMAT, id=name, generation=generation)
        write_json(self._marker, {**(self._marked() or {}), **header})

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Wait for a lock and hold it. The system frees it when its holder dies."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            for round_number in itertools.count():
                with suppress(Timeout):
                    held.enter_context(flock(self.root / "locks" / name, seconds=1))
                    break
                if not round_number:
                    say(f"waiting for another job that works on {name[:12]}")
                if time_is_up():
                    raise OutOfTimeError(f"the job's time is nearly up, and {name[:12]} is taken")
            yield

    @contextmanager
    def shared_lock(self, name: str) -> Iterator[None]:
        """Hold a lock, unless another process does. Either way it counts as held."""
        with ExitStack() as held:
            with suppress(Timeout):
                held.enter_context(flock(self.root / "locks" / name, seconds=0.5))
            yield

    def retire_lock(self, name: str) -> None:
        """Remove the file of a lock that we hold, once its job is done.

        Two jobs can then hold it at once, but each will find that there is nothing left to do.
        """
        with suppress(OSError):
            (self.root / "locks" / name).unlink()

    def is_locked(self, name: str) -> bool:
        path = self.root / "locks" / name
        if not path.is_file():
            return False
        try:
            with flock(path, seconds=0):
                return False
        except (Timeout, OSError):  # A lock that we may not try could well be held.
            return True

    def parts(self) -> list[Path]:
        return [self._marker, *(self.root / name for name in FOLDERS)]

    def owns(self, path: Path) -> bool:
        """Say whether a path lies under a name that Trunkline gives, and so is not a user's."""
        if not path.is_relative_to(self.root):
            return False
        folder, name, *_ = (*path.relative_to(self.root).parts, "", "")
        is_ours = folder == "locks" or OWN_NAME.fullmatch(name) or LEFTOVER.fullmatch(name)
        return path == self._marker or (folder in FOLDERS and bool(is_ours))

    def names(self, folder: str) -> list[str]:
        """List the identities in one of the store's folders."""
        names = (path.name for path in (self.root / folder).glob("*"))
        return sorted(name for name in names if IDENTITY.fullmatch(name))

    def run_path(self, identity: str) -> Path:
        return self.root / "runs" / identity

    def weights_path(self, identity: str) -> Path:
        return self.root / "weights" / identity

    def evaluations_path(self, run: str) -> Path:
        return self.root / "evaluations" / run

    def data_path(self, identity: str) -> Path:
        return self.root / "data" / identity

    def tokenizer_path(self, identity: str) -> Path:
        return self.root / "tokenizers" / identity

    def states_path(self, owner: str) -> Path:
        return self.root / "states" / owner

    def has(self, identity: str) -> bool:
        return self.run_path(identity).is_dir()

    def identities(self) -> list[str]:
        return self.names("runs")

    def staged_weights(self, identity: str) -> Path:
        """Give the path where a run's new weights wait, to move into place with its record."""
        return self.root / "staged" / identity / "weights"

    @contextmanager
    def new_run(
        self,
        identity: str,
        recipe: dict[str, Any],
        result: dict[str, Any],
        device_name: str,
        earlier: Sequence[Provenance] = (),
    ) -> Iterator[Path]:
        """Yield the run's folder, for any files that go beside its record. Hold the run's lock."""
        made = provenance(device_name)
        if earlier:
            made["earlier"] = list(earlier)
        record = Record(identity, recipe, result, made)
        if self.has(identity) and _is_a_repeat(old := self.read(identity), record):
            made["first_finished"] = first_finished(old.provenance)
        with new_entry(self.staged_weights(identity).with_name("run")) as folder:
            write_json(folder / "record.json", vars(record))
            yield folder
        self.settle(identity)

    def settle(self, identity: str) -> None:
        """Put a staged run in its place if it is whole, and clear what is staged in any case.

        An earlier result goes only now. If the job is killed in here, the next one finishes this.
        """
        weights = self.staged_weights(identity)
        run = weights.with_name("run")
        if run.is_dir():
            if "first_finished" in read_json(run, "record.json")["provenance"]:
                # The weights are the same, so their scores stand.
                self.remove_parts([self.run_path(identity)])
            else:
                self._remove_result(identity)
            moves = {weights: self.weights_path(identity), run: self.run_path(identity)}
            for staged, place in moves.items():
                if staged.is_dir():
                    remove_entry(place)
                    place.parent.mkdir(exist_ok=True)
                    staged.rename(place)
        elif not self.has(identity):
            # Without their record they must not pass for those of the next training.
            remove_entry(self.weights_path(identity))
        remove_entry(weights.parent)

    def read(self, identity: str) -> Record:
        try:
            record = Record(**read_json(self.run_path(identity), "record.json"))
            if record.identity != identity:
                raise DamagedEntryError(f"{self.run_path(identity)} holds another run's record")
        except DamagedEntryError as error:
            raise DamagedEntryError(
                f"{error}. Restore it, or drop it with `trunkline forget {identity[:12]}`."
            ) from None
        return record

    def remove_parts(self, paths: Sequence[Path]) -> None:
        """Remove entries that tables may have been made from."""
        if not paths:
            return
        with self.lock("store"):
            # First, so that no such table can pass as current after a crash.
            header = self.header()
            assert header is not None
            self._write_header(header["id"], header["generation"] + 1)
        for path in paths:
            remove_entry(path)
            if IDENTITY.fullmatch(path.parent.name):
                remove_empty_folders(path.parent)

    def _remove_result(self, identity: str) -> None:
        paths = (self.evaluations_path(identity), self.run_path(identity))
        self.remove_parts(list(filter(Path.is_dir, paths)))

    def drop(self, identity: str) -> None:
        """Remove a run with its weights, its evaluations and its own states."""
        self.create()
        with self.lock(identity):
            remove_entry(self.staged_weights(identity).parent)
            remove_entry(self.states_path(identity))
            self._remove_result(identity)
            remove_entry(self.weights_path(identity))
