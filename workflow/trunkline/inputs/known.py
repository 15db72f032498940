"""What identifies a study's inputs, as the store remembers it.

An identity holds the digest of a corpus and the versions of libraries. A launch notes those in the
store, so that a finished study can still be planned, and so redrawn, where its inputs are absent.
Nothing is ever trained on the strength of a note.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from trunkline.base.errors import AbsentError, TrunklineError
from trunkline.spec.base import ALIASES, digest
from trunkline.spec.files import KnownFile
from trunkline.spec.load import short_path
from trunkline.store.store import IDENTITY, Store

# In a bundle's store, this stands for the project that it was made from.
BUNDLE = "bundle"
# Among a project's notes: where the store lay when they were made.
PLACE = "store"
T = TypeVar("T")
Location = TypeVar("Location")


def key_of(*parts: object) -> str:
    return json.dumps(parts)


class Known:
    """The facts that identify a study's inputs, with the store's notes to fall back on.

    Every method takes a fact as plain JSON, under a key that says which input it describes.
    """

    def __init__(self, store: Store, study: str) -> None:
        """`study` is the name of the study's root."""
        self._store, self._notes = store, store.notes()
        ALIASES.update(store.aliases())
        # Whose notes these are. A new study of a project starts with the project's.
        self._owners = [study[:16], digest(str(Path.cwd()))[:16]]
        # The facts that this plan rests on.
        self.used: dict[str, Any] = {}
        # By key, why a note had to stand in for what this machine has.
        self.lacking: dict[str, str] = {}
        # By a digest that recipes hold: the files that it is of, each with a digest of its own.
        self.listings: dict[str, dict[str, str]] = {}

    def _noted(self, key: str) -> Any:
        """Find the stored note for a key: the study's own, its project's or the bundle's.

        Other notes count only in a project that has brought its store along, and if they agree.
        """
        for owner in (*self._owners, BUNDLE):
            if key in self._notes.get(owner, ()):
                return self._notes[owner][key]
        if not self._store.root.is_relative_to(Path.cwd()):
            return None
        brought = (notes for notes in self._notes.values() if notes.get(PLACE) != self._place)
        others = [notes[key] for notes in brought if key in notes]
        return others[0] if others and others.count(others[0]) == len(others) else None

    @property
    def _place(self) -> str:
        return digest(str(self._store.root.resolve()))[:16]

    def was_a_folder(self, key: str) -> bool:
        """Say whether a name that could be one on the Hub stood for a folder in the bundle."""
        return key in self._notes.get(BUNDLE, ())

    def of_files(
        self,
        key: str,
        find: Callable[[], tuple[T, Location]],
        present: Callable[[], Iterable[str]] = list,
    ) -> tuple[T, Location | None]:
        """Identify some files with `find`, or by the stored note if they are absent.

        Returns the fact and where the files lie, which is None for a note. `present` gives the
        digests of any files that are there all the same, and the note must cover those.
        """
        location: Location | None = None
        try:
            fact, location = find()
        except AbsentError as error:
            fact = self._noted(key)
            if fact is None or not self._covers(fact, present()):
                raise
            self.lacking.setdefault(key, str(error))
        self.used[key] = fact
        return fact, location

    def _covers(self, fact: Any, digests: Iterable[str]) -> bool:
        listings = map(self._store.listing, IDENTITY.findall(json.dumps(fact)))
        return set(digests) <= {each for files in listings for each in (files or {}).values()}

    def of_machine(
        self, key: str, find: Callable[[], tuple[T, Location]], what: str
    ) -> tuple[T, Location | None]:
        """Identify something that differs between machines, such as libraries' versions.

        This works as `of_files` does, except that a bundle's note overrides what is found here.
        """
        fact, location = self.of_files(key, find)
        carried = self._notes.get(BUNDLE, {}).get(key, fact)
        if carried == fact:
            return fact, location
        self.used[key] = carried
        self.lacking.setdefault(key, f"this machine differs from the bundle's in {what}")
        return carried, None

    def value(self, key: str, value: T, what: str) -> T:
        """Note a fact about this machine, and return it, or the bundle's if that differs."""
        return self.of_machine(key, lambda: (value, None), what)[0]

    def lasting(self, key: str, find: Callable[[], T]) -> T:
        """Recall a fact that cannot change, since its key names its input by content.

        `find` is called if no note has it. An empty answer is not noted, since the input may only
        be out of reach.
        """
        anyones = (notes[key] for notes in self._notes.values() if key in notes)
        fact = self.used.get(key) or self._noted(key) or next(anyones, None) or find()
        if fact:
            self.used[key] = fact
        return fact

    def list_files(self, sha256: str, files: Iterable[KnownFile]) -> None:
        """Note which files a digest is of, so that a later plan can say which of them changed."""
        self.listings[sha256] = {short_path(file.path): file.sha256 for file in files}

    def unlike_the_bundles(self) -> list[str]:
        """List the inputs that have another content here than the bundle notes."""
        carried = self._notes.get(BUNDLE, {})
        keys = (key for key, fact in self.used.items() if carried.get(key, fact) != fact)
        return [json.dumps(json.loads(key)[1], ensure_ascii=False).strip("[]") for key in keys]

    def save(self) -> None:
        """Note the facts in the store, if there is one that we may write to."""
        if not self._store.header():
            return
        for owner in self._owners:
            noted, facts = self._notes.setdefault(owner, {}), self.used | {PLACE: self._place}
            new = {key: fact for key, fact in facts.items() if noted.get(key) != fact}
            if new:
                with suppress(TrunklineError, OSError):
                    self._store.add_notes(owner, new)
                    noted |= new
        with suppress(TrunklineError):
            for sha256, files in self.listings.items():
                self._store.add_listing(sha256, files)
