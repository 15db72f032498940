"""Reading a corpus's files as documents."""

import json
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trunkline.errors import InputError
from trunkline.plan.jobs import SourceFile
from trunkline.spec.load import short_path
from trunkline.store.entries import file_digest
from trunkline.textfile import open_text

# A text file is cut into passages, so that even a single book can be shuffled and split.
PASSAGE_CHARACTERS = 8192


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            bad = next((n for n, line in enumerate(file, 1) if not _is_unicode(line)), 1)
        raise InputError(
            f"{short_path(path)}: line {bad}: not UTF-8 text. Save the file as UTF-8."
        ) from None


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def json_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSONL file, with its place for a message."""
    name = short_path(path)
    with _decoding(path), open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            place = f"{name}: line {number}"
            try:
                row = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too deep or too long")
                raise InputError(
                    f"{place}: not JSON ({cause}). Each line must be one whole object."
                ) from None
            if not isinstance(row, dict):
                raise InputError(f"{place}: each line must be one JSON object")
            yield place, row


def text_of(row: dict[str, Any], key: str, place: str) -> str:
    if key not in row:
        raise InputError(f'{place}: no field "{key}". It has: {", ".join(row) or "none"}.')
    if not isinstance(text := row[key], str):
        raise InputError(f'{place}: "{key}" must be text, not {json.dumps(text)[:40]}')
    if not _is_unicode(text):
        raise InputError(f'{place}: "{key}" holds half of a surrogate pair, which is no character')
    return text


def python_source(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def _passages(path: Path) -> Iterator[str]:
    with _decoding(path), open_text(path) as file:
        # A passage runs on to the end of its line, unless that line is as long again.
        while passage := file.read(PASSAGE_CHARACTERS) + file.readline(PASSAGE_CHARACTERS):
            if "\0" in passage:
                raise InputError(f"{short_path(path)}: holds zero bytes, so it is not UTF-8 text")
            yield passage.strip("\n")


def documents(files: Sequence[SourceFile], text_field: str | None) -> Iterator[str]:
    for file in files:
        texts: Iterator[str]
        if file.format == "jsonl":
            texts = (text_of(row, text_field or "", place) for place, row in json_rows(file.path))
        elif file.format == "python":
            texts = iter([python_source(file.path)])
        else:
            texts = _passages(file.path)
        yield from (text for text in texts if text.strip())


def check_unchanged(files: Sequence[SourceFile]) -> None:
    """New text must never be stored under the identity of the old."""
    for file in files:
        if not file.path.is_file() or file_digest(file.path) != file.sha256:
            raise InputError(
                f"{short_path(file.path)}: changed since the study was planned. Start it again."
            )
