"""The user's files that a command names: its scripts, its modules and its config files.

They belong in the command's identity. A word counts if it names a file of the user's, a model's
folder or a module after `-m`, unless it looks like an output. The shell scripts that are found are
searched in the same way.
"""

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
CONFIGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
LOGS = (".log", ".out", ".err")
# What follows such a word may be written, and must not change the next identity. If it is read
# after all, the job's watch says so.
BEFORE_AN_OUTPUT = re.compile(
    r"(?i)(?<![a-z])(out|log)|save|result|report|metric|stats|dump|trace|c(hec)?kp(oin)?t"
    r"|^-[oa]$|^tee$|>$"
)
SHELL_OPTION = re.compile(r"-[a-z]*c")
# As in $HERE/train.py, which mostly means the script's own folder.
COMPUTED_FOLDER = re.compile(r".*[$)][^/]*/")


def is_program(word: str) -> bool:
    """Say whether a word is an interpreter or a compiled tool, named by its whole path."""
    can_run = os.path.isfile(word) and os.access(word, os.X_OK)  # noqa: PTH113
    return can_run and Path(word).is_absolute() and not word.endswith((*SCRIPTS, *CONFIGS))


def _is_an_input(before: str, word: str) -> bool:
    if word.endswith(SCRIPTS):
        return True
    return not (word.endswith(LOGS) or BEFORE_AN_OUTPUT.search(before))


def _shell_words(text: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(text, comments=True)
    return text.split()


def _with_flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pair each word with the one before it. `--flag=value` counts as two words too."""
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
            # A script names many files that it only writes, tests for or removes.
            kept = [w if _could_be_code(w) else "-" for w in _shell_words(text)]
            _add_words(code, kept, places, script.path.parent)


def _could_be_code(word: str) -> bool:
    """Say whether a word of a script is code, a config, or the name of no file."""
    names = (word, word.partition("=")[2])
    return word.endswith((*SCRIPTS, *CONFIGS)) or not any(map(os.path.isfile, names))


def _add_words(code: Code, words: Sequence[str], places: Places, beside: Path) -> None:
    for before, word in _with_flags(words):
        computed = COMPUTED_FOLDER.match(word)
        path = beside / word[computed.end() :] if computed else Path(word).absolute()
        if before == "PYTHONPATH":
            code.path[:0] = [Path(entry).absolute() for entry in word.split(os.pathsep) if entry]
        elif before == "-m" and re.fullmatch(r"\w+(\.\w+)*", word):
            code.add_module([*word.split("."), "__main__"])
        elif _is_an_input(before, word):
            for file in _files_at(path, is_first=not before and "/" not in word):
                if not is_program(word) and places.is_the_users(file):
                    code.add_file(file, Path.cwd(), file.parent)


def _files_at(path: Path, is_first: bool) -> list[Path]:
    """List the file at a path, or the files of a model there.

    A bare first word gives none, since the shell looks for it on PATH.
    """
    if os.path.isfile(path):  # noqa: PTH113
        return [] if is_first else [path]
    if path != Path.cwd() and os.path.isfile(path / "config.json"):  # noqa: PTH113
        return sorted(file for file in path.iterdir() if file.is_file())
    return []
