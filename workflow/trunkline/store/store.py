"""The store. `docs/store.md` describes its layout.

Snakemake deletes declared outputs when a job fails or reruns, so nothing in here is ever one.
"""

import itertools
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

from filelock import Timeout

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import InputError, OutOfTimeError
from trunkline.base.locks import flock
from trunkline.base.progress import say
from trunkline.store.entries import (
    DamagedEntryError,
    new_entry,
    read_json,
    remove_entry,
    write_json,
)
from trunkline.store.provenance import Provenance, provenance

FORMAT = 1
IDENTITY = re.compile(r"[0-9a-f]{64}")
# In a sweep's run's entry, and in that of its weights.
HISTORY_FILE, WEIGHTS_FILE = "history.safetensors", "weights.safetensors"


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


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._marker = root / "store.json"

    def _marked(self) -> dict[str, Any] | None:
        """The content of `store.json`, if there is one."""
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{self.root}: the store must be a folder, and this is a file")
        try:
            header: dict[str, Any] = json.loads(self._marker.read_text())
            newer = header["format"] > FORMAT
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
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
        """The store's header, or None if nothing has been stored yet."""
        marked = self._marked()
        if marked is None:
            return None
        marked.pop("inputs", None)
        return cast(Header, marked)

    def notes(self) -> Notes:
        """What the store remembers of its studies' inputs."""
        return (self._marked() or {}).get("inputs", {})

    def add_notes(self, project: str, notes: dict[str, Any]) -> None:
        with self.lock("store"):
            marked = self._marked()
            assert marked is not None
            marked.setdefault("inputs", {}).setdefault(project, {}).update(notes)
            write_json(self._marker, marked)

    def listing(self, sha256: str) -> dict[str, str] | None:
        """The files that a digest in a recipe was of, each with its own digest."""
        with suppress(OSError, ValueError):
            return dict(json.loads((self.root / "listings" / f"{sha256}.json").read_text()))
        return None

    def add_listing(self, sha256: str, files: dict[str, str]) -> None:
        if self.listing(sha256) != files:
            write_json(self.root / "listings" / f"{sha256}.json", files)

    def create(self) -> None:
        if self.header() is None:
            with self.lock("store"):
                if self.header() is None:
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
        """All that is the store's own. Its folder can hold other things, even the project."""
        folders = (
            "runs",
            "weights",
            "tokenizers",
            "states",
            "data",
            "attempts",
            "rates",
            "ledgers",
            "evaluations",
            "checks",
            "listings",
        )
        return [self._marker, self.root / "locks", *(self.root / name for name in folders)]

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
        names = (path.name for path in (self.root / "runs").glob("*"))
        return sorted(name for name in names if IDENTITY.fullmatch(name))

    @contextmanager
    def new_run(
        self,
        identity: str,
        recipe: dict[str, Any],
        result: dict[str, Any],
        device_name: str,
        earlier: Sequence[Provenance] = (),
    ) -> Iterator[Path]:
        """Yield the run's folder, for any files that go beside its record."""
        made = provenance(device_name)
        if earlier:
            made["earlier"] = list(earlier)
        record = Record(identity, recipe, result, made)
        with new_entry(self.run_path(identity)) as folder:
            write_json(folder / "record.json", vars(record))
            yield folder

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

    def _remove_record(self, identity: str) -> None:
        with self.lock("store"):
            # First, so that no table built from this run can pass as current after a crash.
            header = self.header()
            assert header is not None
            self._write_header(header["id"], header["generation"] + 1)
            remove_entry(self.run_path(identity))

    def make_way(self, identity: str) -> None:
        """Remove all that came of an earlier training of a run. The caller holds the run's lock.

        Weights that an attempt left need not be the new ones, and neither need those that an old
        record and its evaluations speak of.
        """
        if self.has(identity):
            self._remove_record(identity)
        remove_entry(self.evaluations_path(identity))
        remove_entry(self.weights_path(identity))

    def drop(self, identity: str) -> None:
        """Remove a run with its weights, its evaluations and its own states."""
        self.create()
        with self.lock(identity):
            remove_entry(self.states_path(identity))
            self.make_way(identity)
