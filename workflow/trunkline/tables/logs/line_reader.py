"""The names and numbers in one line of a printed log.

A line comes as its shape, in which each number is a `#`. A long log has few shapes, so each is read
once, and says for all its lines which number is what.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.tables.logs.idioms import COMPILED

# Digits that are part of a name, as in `bf16`, are no number. A sign stays in the shape.
NUMBER = re.compile(
    r"(\d(?<![\w.]\d)\d*+(?:,\d{3}(?!\d))*+(?:\.\d*+)?(?:[eE][-+]?\d++)?)", re.ASCII
)
VALUE = re.compile(r"(?:(?<![\w#])[-+])?(?:#|(?<![\w.])(?i:nan|inf)(?![\w]| iter))")
# What may be written onto a number. Anything else shows that the line is damaged.
ENDING = re.compile(r"(?:([KMBT])|[mµun]?s|[smhx%]|min|sec|[KMGT]i?B|[a-z]+/[a-z]+)?(?![\w\0#])")
MULTIPLES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
SEPARATOR = re.compile(r"[|,;\[\]\t]| - |(?<![\w#]) {2,}|(?<=[\w)]) {2,}(?=\w)|[:=](?=.*\w)")
UNIT = re.compile(r"^(?:\S*\s+)?(?:(?:[mµ]?s|[KMGT]i?B|\([^)]*\))\s+)*")
NAME = re.compile(r"[^\W\d_][\w ./()%@-]{0,79}")
COUNTER = re.compile(r"(?:(.*)[ ])?((?:global_|train/)?step|iter(?:ation)?|num_updates)", re.I)
BEFORE_A_STEP = {"global", "train", "training", "completed", "optimizer"}
HELD_OUT = re.compile(r"\b(val|valid|validat(?:e|ion)|eval(?:uation)?|test)\b[\]:| ]*$", re.I)
RANK = re.compile(r"\[(?:rank|default) ?(\d+|#)\]|\brank[=:] ?(#)|^ *(#): ", re.I)
# The time, the host and the line of code that a logger writes before a message.
LOGGERS_PREFIX = re.compile(
    r"(?:(?!(?i:loss|step|iter)).){0,200}?\bINFO\b(?: +\[[\w.]+:#[^\]]*\])?"
)
BAR = re.compile(r"(\w[^|#]*: *)?#%\|[^|]*\| *#/# \[[^\]{]*\]?")
# Python prints a dict with single quotes. JSON counts only behind a logger's time of day.
DICT = re.compile(r"\{'[^{}]*\}|(?<=#:#)[^{\"]*\{\"[^{}]*\}")
ITEM = re.compile(r"""['"]([^'"]+)['"]: *['"]?([-+]?(?:#|(?i:nan|inf)))(/#)?['"]?(?=[,}])""")
# One of a block of metrics under a line that has the step, as OLMo prints them.
OF_A_BLOCK = re.compile(r"(?:\[\w+\]:|#:)? +([^=:]*(?:/[^=:]*|\)))= ?(\S+) *")
LIKE_A_LOSS = re.compile(
    r"""(?i)(?:\b|(?:train|val|eval|lm)_|entropy)loss['"]?(?: ?[:=] *| +)['"]?-?(?:#|nan\b|inf\b)"""
)


class Value(NamedTuple):
    """The line's number at `index` times `factor`, or with no index, `factor` itself."""

    index: int | None  # type: ignore[assignment]
    factor: float = 1.0


@dataclass
class Entry:
    """What a line logs for one step."""

    # "line", "block", a "dict" as the Trainer prints, or a "bar" with its `step` and `planned`.
    form: str
    # By name. A name with a `#` in it comes with the indexes of those numbers.
    metrics: dict[tuple[str, tuple[int, ...]], Value] = field(default_factory=dict)
    # Any of `step`, `iter`, `planned` and `rank`.
    counts: dict[str, Value] = field(default_factory=dict)


def _index(shape: str, at: int) -> int:
    return shape.count("#", 0, at)


def _value(shape: str, start: int, text: str, multiple: float = 1.0) -> Value:
    if not text.endswith("#"):
        return Value(None, float(text))
    return Value(_index(shape, start), -multiple if text.startswith("-") else multiple)


def _blanked(shape: str, found: re.Match[str]) -> str:
    """A shape without one part, whose numbers stay and have no names."""
    return f"{shape[: found.start()]}|{'#|' * found[0].count('#')}{shape[found.end() :]}"


def _dict_entry(shape: str, found: re.Match[str]) -> Entry:
    entry = Entry("dict")
    for item in ITEM.finditer(shape, *found.span()):
        name, value = item[1], _value(shape, item.start(2), item[2])
        if re.fullmatch(r"(global_)?step(/max_steps)?", name) and value.index is not None:
            entry.counts["step"] = value
            entry.counts |= {"planned": Value(value.index + 1)} if item[3] else {}
        elif not item[3]:
            first = _index(shape, item.start(1))
            entry.metrics[name, tuple(range(first, first + name.count("#")))] = value
    return entry


def _name_in(words: str, follows_a_number: bool) -> str:
    """The name at the end of the words between two numbers, if they end in one."""
    *earlier, name = SEPARATOR.split(words.rstrip(" :=\t"))
    if follows_a_number and not earlier:
        name = UNIT.sub("", name)
    name = name.strip(" -*>")
    name = name.rpartition("(")[2] if name.count("(") > name.count(")") else name
    return name if NAME.fullmatch(name) and name.count(" ") < 6 else ""


def _counter(name: str) -> str | None:
    """`step` or `iter` if a name is that of the run's step, and not a part of a sentence."""
    found = COUNTER.fullmatch(name)
    if not found:
        return None
    word = (found[1] or "").rpartition(" ")[2]
    is_prose = word.isalpha() and not word.isupper() and word.lower() not in BEFORE_A_STEP
    if is_prose and not HELD_OUT.search(word):
        return None
    return "iter" if found[2].lower().startswith("iter") else "step"


def _held_out_part(before: str) -> str:
    """What a line's names start with, if the words before its step say that it is held out."""
    found = HELD_OUT.search(before)
    return "" if not found else "test " if found[1].lower() == "test" else "val "


def _pairs(shape: str) -> Iterator[Entry]:
    entry, end, part = Entry("line"), 0, ""
    for found in VALUE.finditer(shape):
        words, follows, end = shape[end : found.start()], end > 0, found.end()
        name, ending = _name_in(words, follows), ENDING.match(shape, found.end())
        if not (name and ending):
            continue
        value = _value(shape, found.start(), found[0], MULTIPLES.get(ending[1], 1.0))
        counter, total = _counter(name), re.match(r" ?/ *#", shape[end:])
        if counter and value.index is not None:
            if counter in entry.counts:
                yield entry
                entry, part = Entry("line"), ""
            entry.counts[counter] = value
            entry.counts |= {"planned": Value(value.index + 1)} if total else {}
            part = part or _held_out_part(re.sub(r"(?i)\S*(step|iter)\w*[ :=]*$", "", words))
        elif not (total or re.match(r"[-:]#", shape[end:])):
            if not (entry.metrics or entry.counts):
                part = _held_out_part(words[: words.rfind(name)])
            is_named = HELD_OUT.search(re.split(r"[ _/]", name)[0])
            entry.metrics.setdefault((name if is_named else part + name, ()), value)
    yield entry


def _rank(shape: str) -> dict[str, Value]:
    found = RANK.search(shape)
    if not (found and found.lastindex):
        return {}
    text = found[found.lastindex]
    return {"rank": _value(shape, found.start(found.lastindex), text)}


def _all_entries(shape: str) -> Iterator[Entry]:
    for pattern, replacement in COMPILED:
        shape = pattern.sub(replacement, shape)
    block = OF_A_BLOCK.fullmatch(shape)
    if block and VALUE.fullmatch(block[2]):
        first = _index(shape, block.start(1))
        key = block[1].strip(), tuple(range(first, first + block[1].count("#")))
        yield Entry("block", {key: _value(shape, block.start(2), block[2])})
        return
    parts: list[tuple[int, Entry]] = []
    while found := BAR.search(shape):
        first = _index(shape, found.start())
        # One with a description is that of some other loop.
        if not found[1]:
            parts.append(
                (first, Entry("bar", {}, {"step": Value(first + 1), "planned": Value(first + 2)}))
            )
        shape = _blanked(shape, found)
    while found := DICT.search(shape):
        parts.append((_index(shape, found.start()), _dict_entry(shape, found)))
        shape = _blanked(shape, found)
    yield from (entry for _, entry in sorted(parts, key=lambda part: part[0]))
    prefix = LOGGERS_PREFIX.match(shape)
    if prefix:
        shape = _blanked(shape, prefix)
    yield from (entry for entry in _pairs(shape) if entry.metrics or entry.counts)


def entries_of(shape: str) -> list[Entry]:
    entries = list(_all_entries(shape))
    for entry in entries:
        entry.counts |= _rank(shape)
    return entries
