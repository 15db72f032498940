"""A printed log in a format that the user describes, by a regular expression with named groups."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trunkline.base.errors import InputError
from trunkline.base.numerals import parse_number
from trunkline.importing.logs.runs import Logged, LoggedRun, NotALogError, assemble, whole_steps

EXAMPLE = r"it (?P<step>\d+) nll (?P<loss>\S+)"


def compiled(patterns: list[str], place: str) -> list[re.Pattern[str]]:
    found = []
    for pattern in patterns:
        try:
            found.append(re.compile(pattern, re.MULTILINE))
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"{place}: this is no regular expression: {error}") from None
        if not found[-1].groupindex.keys() - {"step"}:
            raise InputError(f"{place}: name a group for each metric, as in '{EXAMPLE}'")
    return found


def _numbers(found: re.Match[str], origin: str) -> dict[str, float]:
    numbers: dict[str, float] = {}
    for name, text in found.groupdict().items():
        if text is None:
            continue
        number = parse_number(text)
        if number is None:
            line = found.string.count("\n", 0, found.start()) + 1
            raise InputError(f'{origin}: line {line}: the group "{name}" is {text!r}, not a number')
        numbers[name] = number
    return numbers


def patterned_run(
    text: str, patterns: Sequence[re.Pattern[str]], name: str, origin: str
) -> LoggedRun:
    """Read the run that the patterns find. A match with no step belongs to the step before."""
    matches = sorted((m for p in patterns for m in p.finditer(text)), key=re.Match.start)
    if not matches:
        raise NotALogError(f"{origin}: no line matches the pattern")
    numbered = any("step" in pattern.groupindex for pattern in patterns)
    points: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    step = 0.0
    for found in matches:
        numbers = _numbers(found, origin)
        step = numbers.pop("step", step) if numbered else step + (found.re is patterns[0])
        for key, value in numbers.items():
            points[key].append((found.start(), step, value))
    columns = {key: np.array(rows).T for key, rows in points.items()}
    logged = {
        key: Logged(places.astype(np.int64), whole_steps(steps, origin), values)
        for key, (places, steps, values) in columns.items()
    }
    return assemble(name, logged, numbered=numbered)
