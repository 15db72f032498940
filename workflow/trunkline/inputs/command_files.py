"""The user's files that a command names: its scripts, its modules and its config files."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trunkline.inputs.code import Code
from trunkline.watch.places import Places

SCRIPTS = (".py", ".sh")
# A file that follows such a flag or sign is written, and must not change the next identity.
BEFORE_AN_OUTPUT = re.compile(r"(^|[-_.])(o|out|output|log|save|results?|report|tee)\b|>$")
SHELL_OPTION = re.compile(r"-[a-z]*c")
# As in $HERE/train.py, which mostly means the script's own folder.
COMPUTED_FOLDER = re.compile(r".*[$)][^/]*/")


def is_program(word: str) -> bool:
    """Whether a word is an interpreter or a compiled tool, named by its whole path."""
    return Path(word).is_absolute() and os.access(word, os.X_OK) and not word.endswith(SCRIPTS)


def _shell_words(text: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(text, comments=True)
    return text.split()


def _with_flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word with the one before it. `--flag=value` counts as two words too."""
    for before, word in itertools.pairwise(["", *words]):
        yield before, word
        flag, equals, value = word.partition("=")
        if equals:
            yield flag, value
        if SHELL_OPTION.fullmatch(before):
            yield from _with_flags(_shell_words(word))


def add_named_files(code: Code, words: Sequence[str], places: Places) -> None:
    """Add what a command's words name to its code, and what its shell scripts name in turn."""
    _add_words(code, words, places, Path.cwd())
    read: set[str] = set()
    while True:
        scripts = {name for name in code.files if name.endswith(".sh")} - read
        if not scripts:
            return
        read |= scripts
        for name in sorted(scripts):
            script = code.files[name]
            text = (script.content or b"").decode(errors="replace")
            _add_words(code, _shell_words(text), places, script.path.parent)


def _add_words(code: Code, words: Sequence[str], places: Places, beside: Path) -> None:
    for before, word in _with_flags(words):
        computed = COMPUTED_FOLDER.match(word)
        path = beside / word[computed.end() :] if computed else Path(word).absolute()
        if before == "PYTHONPATH":
            code.path += [Path(entry).absolute() for entry in word.split(os.pathsep) if entry]
        elif before == "-m" and re.fullmatch(r"\w+(\.\w+)*", word):
            code.add_module([*word.split("."), "__main__"])
        elif word.endswith(SCRIPTS) or not BEFORE_AN_OUTPUT.search(before.replace("_", "-")):
            for file in _files_at(path, is_first=not before and "/" not in word):
                if not is_program(word) and places.is_the_users(file):
                    code.add_file(file, Path.cwd(), file.parent)


def _files_at(path: Path, is_first: bool) -> list[Path]:
    """The file at a path, or the files of a model there. A bare first word is found on PATH."""
    if os.path.isfile(path):  # noqa: PTH113
        return [] if is_first else [path]
    if path != Path.cwd() and os.path.isfile(path / "config.json"):  # noqa: PTH113
        return sorted(file for file in path.iterdir() if file.is_file())
    return []
