"""What is installed in an interpreter, found without importing any of it.

This file also runs alone, in users' interpreters: its arguments name libraries, and it prints JSON.
So it imports only the standard library, and suits Python 3.8.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterable
from importlib import metadata, util
from pathlib import Path
from typing import Any

NOT_INSTALLED = "not installed"
# Its own commit is in each record, and its numerics have versions of their own.
OURS = "trunkline"
# As for every sweep, the versions of these are recorded and stay out of a function's identity.
UNCOUNTED = {"torch", "numpy", OURS}
# A larger file of an editable library, such as a compiled kernel, counts by its size.
MOST_BYTES = 2**24


def _origin(library: metadata.Distribution) -> dict[str, Any]:
    """Read where pip took a library from, unless that was an index.

    Conda's packages name only their build folder, so they count as having no origin.
    """
    if (library.read_text("INSTALLER") or "").strip() == "conda":
        return {}
    return dict(json.loads(library.read_text("direct_url.json") or "{}"))


def is_from_source(library: metadata.Distribution) -> bool:
    """Say whether a library came from git or a folder, so its version does not fix its code."""
    return bool({"vcs_info", "dir_info"} & set(_origin(library)))


def editable_folders(library: metadata.Distribution) -> list[Path]:
    """List the package folders of a library that is installed as editable."""
    if not _origin(library).get("dir_info", {}).get("editable"):
        return []
    names = library.read_text("top_level.txt") or library.metadata["Name"].replace("-", "_")
    specs = filter(None, map(util.find_spec, filter(str.isidentifier, names.split())))
    return [Path(folder) for spec in specs for folder in spec.submodule_search_locations or ()]


def add_files(digest: Any, folder: Path, paths: Iterable[Path]) -> None:
    """Add some of a folder's files to a digest, with their names."""
    for path in sorted(filter(Path.is_file, paths)):
        size = path.stat().st_size
        content = path.read_bytes() if size <= MOST_BYTES else b"%d" % size
        digest.update(os.fsencode(path.relative_to(folder)) + content)


def _source_digest(library: metadata.Distribution) -> str:
    """Hash a library that came from a folder: its files, or else pip's list of them."""
    digest = hashlib.sha256()
    folders = editable_folders(library)
    for folder in folders:
        add_files(digest, folder, (p for p in folder.rglob("*") if "__pycache__" not in p.parts))
    listed = "" if folders else library.read_text("RECORD") or ""
    for line in sorted(listed.splitlines()):
        # The others hold this machine's paths.
        if not (line.startswith("..") or ".dist-info/" in line or ".pyc," in line):
            digest.update(line.encode())
    return digest.hexdigest()


def version_of(name: str) -> str:
    """Find a library's version. One from git or a folder also gets its commit or digest."""
    try:
        library = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return NOT_INSTALLED
    if name == OURS or not is_from_source(library):
        return library.version
    commit = _origin(library).get("vcs_info", {}).get("commit_id")
    source = f"git.{commit[:12]}" if commit else f"source.{_source_digest(library)[:12]}"
    return f"{library.version}+{source}"


def _editable_roots() -> list[str]:
    """List the roots of all editable packages. Many are found by a hook, not on the path."""
    origins = (p for entry in sys.path for p in Path(entry).glob("*.dist-info/direct_url.json"))
    libraries = (metadata.Distribution.at(origin.parent) for origin in origins)
    return [str(folder.parent) for library in libraries for folder in editable_folders(library)]


def describe(names: list[str]) -> dict[str, Any]:
    """Report Python's and these libraries' versions, editable folders, and the module path."""
    versions = {name: version_of(name) for name in names}
    present = [metadata.distribution(name) for name in names if versions[name] != NOT_INSTALLED]
    return {
        "versions": {"python": platform.python_version(), **versions},
        "editable": [str(folder) for library in present for folder in editable_folders(library)],
        "path": [str(Path(entry).absolute()) for entry in [*sys.path, *_editable_roots()]],
    }


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1:])))
