"""Reading JSON as people have it: one value, a value on each line, or either amid a page's text.

`find_json` finds the values, and `listed` takes the records out of them. `as_cells` makes those a
table of text, in which the keys of nested objects are joined by dots.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from trunkline.base.errors import InputError, warn
from trunkline.tables.delimited import HEAD_LINES, chunks, lines_of

# Numbers stay as they were written, as they do in every other kind of table.
DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, strict=False)
OPENING = re.compile(r'^[ \t]*(?=\[\s*+(?:[{\]]|\[\s*+[\d-])|\{\s*+")', re.MULTILINE)
OBJECT_ON_NEXT_LINE = re.compile(r"[ \t]*\n\s*\{")
ADJOINING = re.compile(r"\s*(?=[\[{])")
CHUNK_LINES = 20_000
DEEPEST = 20
# A record with many keys of its own would make a table of little but empty cells.
MOST_CELLS = 200_000_000


def _refusal(origin: str, line: int, error: Exception) -> InputError:
    cause = getattr(error, "msg", "it is nested too deep")
    return InputError(f"{origin}: line {line}: not JSON ({cause})")


def _all_at_once(chunk: list[tuple[int, str]]) -> list[Any] | None:
    """Decode many lines in one call, which is faster. Return None unless each has one value."""
    lines = [line for _, line in chunk if not line.isspace()]
    try:
        values: list[Any] = DECODER.decode(f"[{','.join(lines)}]")
    except (ValueError, RecursionError):
        return None
    return values if len(values) == len(lines) else None


def _one_by_one(chunk: list[tuple[int, str]], origin: str, growing: bool) -> Iterator[Any]:
    for number, line in chunk:
        if line.isspace() or line.startswith("```"):
            continue
        try:
            yield DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            if line.endswith("\n") or not growing:
                raise _refusal(origin, number, error) from None
            warn(f"{origin}: line {number}: left out this last line, which is unfinished")


def _by_line(text: str, first: int, origin: str, growing: bool) -> Iterator[Any]:
    """Yield the value on each line, after the first so many lines."""
    numbered = itertools.islice(enumerate(lines_of(text), 1), first, None)
    for chunk in chunks(numbered, CHUNK_LINES):
        values = _all_at_once(chunk)
        yield from _one_by_one(chunk, origin, growing) if values is None else values


def _blurred(value: Any, depth: int = 0) -> Any:
    """Strip a value's numbers of their digits up to the point, which Markdown may swallow."""
    if isinstance(value, dict | list) and depth < DEEPEST:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(key, _blurred(item, depth + 1)) for key, item in items]
    return re.sub(r"^\d+\.0*", "", value) if isinstance(value, str) else value


def _one_copy(values: list[tuple[int, Any]], text: str, origin: str) -> list[Any]:
    """Return the values, or only the more complete one where two are copies.

    A page can show a file twice: as Markdown, where `2.3` may open a list, and as it is.
    """
    if len(values) != 2 or _blurred(values[0][1]) != _blurred(values[1][1]):
        return [value for _, value in values]
    start, whole = max(values, key=lambda pair: len(json.dumps(pair[1])))
    damage = "" if values[0][1] == values[1][1] else ", since the other has lost leading digits"
    line = text.count("\n", 0, start) + 1
    warn(f"{origin}: the JSON stands twice. Took the copy at line {line}{damage}.")
    return [whole]


def find_json(text: str, origin: str, growing: bool = False) -> Iterable[Any] | None:
    """Decode the JSON values in a text, or return None if none starts in its first lines."""
    top = sum(map(len, itertools.islice(lines_of(text), HEAD_LINES)))
    opening = OPENING.search(text, 0, top + 100)
    if not opening:
        return None
    values: list[tuple[int, Any]] = []
    first = text.count("\n", 0, opening.end())
    while opening:
        start = opening.end()
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _refusal(origin, getattr(error, "lineno", first + 1), error) from None
        on_one_line = isinstance(value, dict) and text.find("\n", start, end) < 0
        if not values and on_one_line and OBJECT_ON_NEXT_LINE.match(text, end):
            return _by_line(text, first, origin, growing)
        values.append((start, value))
        opening = ADJOINING.match(text, end) or OPENING.search(text, end)
    return _one_copy(values, text, origin)


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def listed(values: Iterable[Any], origin: str) -> Iterator[Any]:
    """Yield the records in these values, also where a lone object wraps their list."""
    values = iter(values)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(first[0], dict):
        lists = [key for key, value in first[0].items() if _is_records(value)]
        if len(lists) > 1:
            raise InputError(f'{origin}: both "{lists[0]}" and "{lists[1]}" could be the table')
        first = [first[0][lists[0]]] if lists else first
    for value in itertools.chain(first, values):
        yield from value if isinstance(value, list) else [value]


def _flat(record: dict[str, Any], origin: str, depth: int = 0) -> dict[str, Any]:
    """Flatten a record, with each inner object's keys after a dot, and drop its lists."""
    if depth > DEEPEST:
        raise InputError(
            f"{origin}: its objects are nested over {DEEPEST} deep, which is the limit"
        )
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{k}": v for k, v in _flat(value, origin, depth + 1).items()}
        elif not isinstance(value, list):
            flat[key] = value if value is None else str(value)
    return flat


def as_cells(records: Iterable[Any], origin: str, most_columns: int) -> pd.DataFrame:
    """Turn records into a table of text, with a column for every key."""
    frames = []
    rows = 0
    keys: dict[str, None] = {}
    for chunk in chunks(records, CHUNK_LINES):
        if set(map(type, chunk)) != {dict}:
            raise InputError(f"{origin}: expected JSON with an object for each run")
        values = itertools.chain.from_iterable(map(dict.values, chunk))
        if not set(map(type, values)) <= {str, type(None)}:
            chunk = [_flat(record, origin) for record in chunk]
        chunk_keys = dict.fromkeys(itertools.chain.from_iterable(chunk))
        keys |= chunk_keys
        rows += len(chunk)
        if len(keys) > most_columns or len(keys) * rows > MOST_CELLS:
            raise InputError(
                f"{origin}: its records have {len(keys):,} different keys. The limit is "
                f"{most_columns:,}, and {MOST_CELLS:,} cells."
            )
        try:
            columns = {key: pd.array([r.get(key) for r in chunk], "str") for key in chunk_keys}
            frames.append(pd.DataFrame(columns, range(rows - len(chunk) + 1, rows + 1)))
            "".join(chunk_keys).encode()
        except UnicodeError:
            raise InputError(f"{origin}: it holds half of a surrogate pair") from None
    cells = pd.concat(frames or [pd.DataFrame()]).astype("str").fillna("")
    return cells.apply(lambda column: column.str.strip())
