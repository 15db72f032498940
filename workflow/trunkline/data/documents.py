"""Reading a corpus's files as documents, with errors that name the file and the line.

A row of JSONL or parquet is one document, and a text file is cut into passages. The built-in
corpora come from Python's standard library: its whole files, its functions or its docstrings.
`check_unchanged` lets a job make sure that the files are still those that were planned.
"""

import ast
import functools
import gzip
import io
import json
import math
import re
import tokenize
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trunkline.base.conditions import Condition
from trunkline.base.errors import InputError, optional
from trunkline.base.numerals import parse_number
from trunkline.base.textfile import open_bytes, open_text
from trunkline.spec.files import KnownFile, SourceFile
from trunkline.spec.load import short_path
from trunkline.store.entries import file_digest, stamp

# The built-in corpora `python-code` and `python-prose`.

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Shorter pieces are mostly stock phrases, which recur all over the library.
FEWEST_CHARACTERS = 80


def _definitions(node: ast.AST) -> Iterator[ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef]:
    """Yield a module's functions and classes, and the classes' methods."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (*FUNCTIONS, ast.ClassDef)):
            yield child
        if isinstance(child, ast.ClassDef):
            yield from _definitions(child)


def code_documents(source: str) -> Iterator[str]:
    """Yield each function and method of some length, without its docstring and comments."""
    for node in _definitions(ast.parse(source)):
        if not isinstance(node, FUNCTIONS):
            continue
        if ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        text = ast.unparse(node)
        if len(text) >= FEWEST_CHARACTERS:
            yield text


def prose_documents(source: str) -> Iterator[str]:
    """Yield each docstring of some length."""
    module = ast.parse(source)
    for node in (module, *_definitions(module)):
        text = ast.get_docstring(node) or ""
        if len(text) >= FEWEST_CHARACTERS:
            yield text.encode(errors="replace").decode()


# A text file is cut into passages, so that even a single book can be shuffled and split.
PASSAGE_CHARACTERS = 8192
# A tokenizer takes over 100 bytes of memory for each character of one document.
LONGEST_DOCUMENT = 2**24
PARQUET_ROWS = 256
NEXT_VALUE = re.compile(r"[^\s,]")


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    """Name the line that is no text, or the archive that is damaged."""
    try:
        yield
    except UnicodeError:
        with io.TextIOWrapper(open_bytes(path), "utf-8", "surrogateescape") as file:
            bad = next((n for n, line in enumerate(file, 1) if not _is_unicode(line)), 1)
        raise InputError(
            f"{short_path(path)}: line {bad}: not UTF-8 text. Save the file as UTF-8."
        ) from None
    except Exception as error:
        packing = isinstance(error, EOFError | gzip.BadGzipFile | zlib.error)
        if packing or type(error).__name__ == "ZstdError":
            raise InputError(f"{short_path(path)}: damaged or cut short: {error}") from None
        raise


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def json_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSONL file, with its place for a message."""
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


def json_list_or_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSONL file, or of a file that is one list, which is read whole."""
    with _decoding(path), open_text(path) as file:
        start = file.read(4096)
        whole_list = start + file.read() if start.lstrip().startswith("[") else None
    return json_rows(path) if whole_list is None else _listed_rows(whole_list, short_path(path))


def _listed_rows(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object of a JSON list, with the line on which it starts."""
    decoder = json.JSONDecoder(strict=False)
    try:
        rows = decoder.decode(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too deep or too long")
        line = getattr(error, "lineno", 1)
        raise InputError(f"{name}: line {line}: not JSON ({cause})") from None
    line, start = 1, 0
    end = text.index("[") + 1
    for row in rows:
        found = NEXT_VALUE.search(text, end)
        assert found
        line += text.count("\n", start, found.start())
        start = found.start()
        if not isinstance(row, dict):
            raise InputError(f"{name}: line {line}: each item of the list must be a JSON object")
        yield f"{name}: line {line}", row
        end = decoder.raw_decode(text, start)[1]


def missing_field(row: dict[str, Any], key: str, place: str) -> InputError:
    return InputError(f'{place}: no field "{key}". It has: {", ".join(row) or "none"}.')


def text_of(row: dict[str, Any], key: str, place: str) -> str:
    """Get a row's field, and refuse it unless it is valid text of a usable length."""
    if key not in row:
        raise missing_field(row, key, place)
    text = row[key]
    if not isinstance(text, str):
        raise InputError(
            f'{place}: "{key}" must be text, not {json.dumps(text, default=repr)[:40]}'
        )
    if len(text) > LONGEST_DOCUMENT:
        raise InputError(
            f'{place}: "{key}" has {len(text):,} characters, and the limit for one document is '
            f"{LONGEST_DOCUMENT:,}. Split it, or save it as a text file, which is read in passages."
        )
    if not _is_unicode(text):
        raise InputError(f'{place}: "{key}" holds half of a surrogate pair, which is no character')
    return text


def _field(row: dict[str, Any], name: str, place: str) -> Any:
    """Get a row's field. A name with dots reaches into fields that have fields."""
    outer, dot, inner = name.partition(".")
    if name in row:
        return row[name]
    if not (dot and isinstance(row.get(outer, ""), dict | None)):
        raise missing_field(row, name, place)
    return row[outer] and _field(row[outer], inner, f'{place}: "{outer}"')


def meets(row: dict[str, Any], conditions: Sequence[Condition], place: str) -> bool:
    """Say whether a row meets all conditions. A null is neither more nor less than any number."""
    for condition in conditions:
        value = _field(row, condition.name, place)
        number = value if isinstance(value, int | float) else None
        if isinstance(value, str) and condition.orders:
            number = parse_number(value)
            number = None if number is None or math.isnan(number) else number
        if number is not None and condition.number is not None:
            is_met = condition.test(number, condition.number)
        elif isinstance(value, dict | list) or (condition.orders and value is not None):
            shown = json.dumps(value, default=repr)[:40]
            raise InputError(
                f'{place}: "{condition.name}" is {shown}, which "{condition}" cannot test'
            )
        elif isinstance(value, bool | None):
            is_met = not condition.orders and condition.test(
                json.dumps(value), condition.wanted.lower()
            )
        else:
            is_met = condition.test(str(value), condition.wanted)
        if not is_met:
            return False
    return True


def columns_of(fields: Sequence[str], columns: Sequence[str]) -> list[str]:
    """List the columns that hold these fields."""
    holding = (name.partition(".")[0] if name not in columns else name for name in fields if name)
    return list(dict.fromkeys(holding))


def python_source(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def passages(path: Path) -> Iterator[str]:
    with _decoding(path), open_text(path) as file:
        while True:
            # A passage runs on to the end of its line, unless that line is as long again.
            passage = file.read(PASSAGE_CHARACTERS) + file.readline(PASSAGE_CHARACTERS)
            if not passage:
                return
            if "\0" in passage:
                raise InputError(f"{short_path(path)}: holds zero bytes, so it is not UTF-8 text")
            yield passage.strip("\n")


def parquet_rows(path: Path, fields: Sequence[str] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its place for a message. With `fields`, read only those columns."""
    name = short_path(path)
    arrow, parquet = (optional(module, "data", name) for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = file.schema_arrow.names
            wanted = columns_of(fields, columns) or columns
            for field in (field for field in wanted if field not in columns):
                raise InputError(f'{name}: no column "{field}". It has: {", ".join(columns)}.')
            batches = file.iter_batches(PARQUET_ROWS, columns=wanted, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{name}: row {number}", row
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{name}: not a whole parquet file: {error}".splitlines()[0]) from None


def documents(
    files: Sequence[SourceFile], text_field: str | None, where: Sequence[str] = ()
) -> Iterator[str]:
    conditions = list(map(Condition.of, where))
    for file in files:
        texts: Iterator[str]
        if file.format in ("jsonl", "parquet"):
            fields = [text_field or "", *(condition.name for condition in conditions)]
            rows = (
                json_rows(file.path) if file.format == "jsonl" else parquet_rows(file.path, fields)
            )
            kept = ((place, row) for place, row in rows if meets(row, conditions, place))
            texts = (text_of(row, text_field or "", place) for place, row in kept)
        elif file.format == "python":
            texts = iter([python_source(file.path)])
        elif file.format == "python-code":
            texts = code_documents(python_source(file.path))
        elif file.format == "python-prose":
            texts = prose_documents(python_source(file.path))
        else:
            texts = passages(file.path)
        yield from (text for text in texts if text.strip())


@functools.lru_cache(4096)
def _digest_at(path: Path, *when: int) -> str:
    return file_digest(path)


def check_unchanged(files: Sequence[KnownFile]) -> None:
    """Refuse a file that changed since planning, or new text would get the identity of the old."""
    for file in files:
        now = stamp(file.path) if file.path.is_file() else None
        if not now or (now != file.stamp and _digest_at(file.path, *now) != file.sha256):
            raise InputError(
                f"{short_path(file.path)}: changed since the study was planned. Start it again."
            )
