"""Finding the names and numbers in one line of a printed log.

A line comes as its shape, in which each number is a `#`. A long log has few shapes, so each is read
once, and says for all its lines which number is what. `entries_of` first rewrites the odd forms of
known tools, and then looks for progress bars, printed dicts and pairs of a name and a number. It
also notes how the line is worded, by which `one_shape.py` tells whether two lines are of one curve.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.importing.foreign import plain_name
from trunkline.importing.logs.runs import is_held_out, is_loss, name_words

# Ways to write a line that the reader of names and numbers would not follow, each with a way that
# it does. A rewriting keeps the numbers in their order.
REWRITINGS = {
    "llm.c": [
        (r"\bs:#", "step #"),
        (r"(?<= )trl:", "loss:"),
        (r"(?<= )tel:", "val loss:"),
        (r"(?<=step # )eval:", "hellaswag:"),
    ],
    "nanoGPT": [
        (r"\bstep #: train loss (?=\S+, val loss \S+\s*$)", "step #: train_loss_estimate ")
    ],
    "build-nanogpt": [
        (r"^(\[\w+\]:? ?|#: )?# (train|val) (?=\S+$)", r"\1 step # \2 loss "),
        (r"^(\[\w+\]:? ?|#: )?# hella (?=\S+$)", r"\1 step # hellaswag "),
    ],
    "Megatron and GPT-NeoX": [
        (r"validation loss at (iteration +#) on test set", r"test \1"),
        (r"(validation|test) (?:loss|results) at (iteration +#)(?: on validation set)?", r"\1 \2"),
        (r"validation loss at the end of training for test data", "test:"),
        (r"(validation|test) (?:loss|results) at the end of training(?: for \w+ data)?", r"\1:"),
        (r" value:", ":"),
        (r"lm_loss_ppl", "lm loss PPL"),
    ],
    "OLMo-core": [(r"\[eval=[^,\]]*,step=", "[eval_step=")],
    "torchtune": [(r"#\|#\|Loss: ([^\s:]+):?", r"epoch # | step # | loss \1 |")],
    "LitGPT": [
        (r"loss train(?: \(curr\))?:", "loss:"),
        (r", (?:val|val_loss valid)(?: \(prev val iter\))?:", " | last val loss:"),
    ],
    "fairseq": [(r"\bgnorm\b", "grad_norm")],
    "a step between a loss and its name": [
        (
            r"(?i)\b((?:[a-z_]+ ){0,2}\w*loss) "
            r"(?:at|for|after|on|in|@) ?([a-z_]+) #(/#)? ?(?:[:=]|is)",
            r"| \2 #\3 | \1:",
        )
    ],
}
COMPILED = [(re.compile(old), new) for pairs in REWRITINGS.values() for old, new in pairs]
# LitGPT repeats its latest validation loss in every line.
REPEATED = "last val loss"

# Patterns for the plain name of each usual metric. Where several names fit, the fullest counts.
VALIDATION = "val|valid|validation|eval"
LOSS = r"(lm_|ce_|nll_)?loss|cross_?entropy_?loss"
USUAL = {
    "train_loss": rf"((reduced_)?train(ing)?_)?({LOSS})|loss_train",
    "val_loss": rf"({VALIDATION})_({LOSS})",
    "val_bpb": rf"({VALIDATION})_bpb",
    "lr": r"(optim_)?(lr|learning_rate)(_group_?0)?",
    "grad_norm": r"(optim_)?(total_)?(grad(ient)?_?)?norm",
    "tokens": r"(throughput_)?(total|consumed|num)_tokens|tokens(_seen)?",
}
# Where no metric has such a name, a loss whose other words are among these takes its place.
IDLE_WORDS = {"loss", "total", "batch", "step", "metrics", "language", "lm", "ce"}


def usual_name(name: str) -> str | None:
    return next((key for key, form in USUAL.items() if re.fullmatch(form, plain_name(name))), None)


def likely_name(name: str) -> str | None:
    """Find the usual name of a metric, or the one that it may stand in for."""
    if usual_name(name) or not is_loss(name):
        return usual_name(name)
    words = set(name_words(name)) - IDLE_WORDS
    if words <= {"train", "training"}:
        return "train_loss"
    return "val_loss" if words <= set(VALIDATION.split("|")) else None


def is_a_score(name: str) -> bool:
    return is_loss(name) or bool(re.search("(?i)bpb|reward", name))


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
# The start of a remark that says which data the numbers after it are of.
PART = re.compile(r"(?i)\W*(?:(train(?:ing)?)|(test)|val|valid|validation|eval|evaluation)(?: |$)")
# The words of a remark, but for those of a date, a logger or the data's split.
WORD = re.compile(
    r"\b(?!(?i:mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|info"
    r"|(?:rank|default)\d*|train(?:ing)?|val|valid|validation|eval|evaluation|global)\b)[^\W\d_][\w-]{2,}"
)
INDENTED = re.compile(r"""[ \t]+[^\W\d]|\s*["'/>]""")
RANK = re.compile(r"\[(?:rank|default) ?(\d+|#)\]|\brank[=:] ?(#)|^ *(#): ", re.I)
# The time, the host and the line of code that a logger writes before a message.
LOGGERS_PREFIX = re.compile(
    r"(?:(?!(?i:loss|step|iter)).){0,200}?\bINFO\b(?: +\[[\w.]+:#[^\]]*\])?"
)
BAR = re.compile(r"(\w[^|#]*: *)?#%\|[^|]*\| *#/# \[[^\]{]*\]?")
# Python prints a dict with single quotes. JSON counts only behind a logger's time of day.
DICT = re.compile(r"\{'[^{}]*\}|(?<=#:#)[^{\"]*\{\"[^{}]*\}")
ITEM = re.compile(r"""['"]([^'"]+)['"]: *['"]?([-+]?(?:#|(?i:nan|inf)))(/#)?['"]?(?=[,}])""")
# One of a block of metrics under a line that has the step.
OF_A_BLOCK = re.compile(r"(?:\[\w+\]:|#:)?[ \t]+([^=:]*(?:/\w[^=:]*|\)))[=:] ?(\S+) *")
STEP_KEY = re.compile(r"(global_)?step(/max_steps)?|((train|valid)_)?num_updates")
LIKE_A_LOSS = re.compile(
    r"""(?i)(?:\b|(?:train|val|eval|lm)_|entropy)loss['"]?(?: ?[:=] *| +)['"]?-?(?:#|nan\b|inf\b)"""
)


class Value(NamedTuple):
    """The line's number at `index` times `factor`, or with no index, `factor` itself."""

    index: int | None  # type: ignore[assignment]
    factor: float = 1.0


class Wording(NamedTuple):
    """What the lines of one curve have in common, up to their first loss."""

    # How the step and that loss are written, as in `step:/` and `val_loss:`.
    counter: str = ""
    loss: str = ""
    # The words that name no number.
    remarks: str = ""
    is_indented: bool = False
    # In a line with no step, the name of its first number.
    opening: str = ""

    def is_spelt_like(self, other: "Wording") -> bool:
        return self[:2] == other[:2]


@dataclass
class Entry:
    """What a line logs for one step."""

    # "line", "block", a "dict" as the Trainer prints, or a "bar" with its `step` and `planned`.
    form: str
    # By name. A name with a `#` in it comes with the indexes of those numbers.
    metrics: dict[tuple[str, tuple[int, ...]], Value] = field(default_factory=dict)
    # Any of `step`, `iter`, `planned` and `rank`.
    counts: dict[str, Value] = field(default_factory=dict)
    # Numbers that are no metrics and may be the step, as the 5 of `5/100`. Such a total has the
    # same name with a `/` after it.
    tallies: dict[str, Value] = field(default_factory=dict)
    wording: Wording = field(default_factory=Wording)

    def _open(self, name: str) -> None:
        if not (self.wording.counter or self.wording.opening):
            self.wording = self.wording._replace(opening=name)

    def add(self, name: str, indexes: tuple[int, ...], value: Value, sign: str = "") -> None:
        self.metrics.setdefault((name, indexes), value)
        self._open(name)
        if not self.wording.loss and is_a_score(name):
            self.wording = self.wording._replace(loss=name + sign)

    def count(self, counter: str, value: Value, has_a_total: bool, spelling: str) -> None:
        assert value.index is not None
        self.counts[counter] = value
        self.counts |= {"planned": Value(value.index + 1)} if has_a_total else {}
        self.wording = self.wording._replace(counter=spelling + "/" * has_a_total, opening="")

    def tally(self, name: str, value: Value, has_a_total: bool) -> None:
        if value.index is not None and name not in self.tallies:
            self.tallies[name] = value
            self._open(name)
            self.tallies |= {f"{name}/": Value(value.index + 1)} if has_a_total else {}

    def remark(self, words: str) -> None:
        if not self.wording.loss:
            remarks = " ".join([*self.wording.remarks.split(), *WORD.findall(words)])
            self.wording = self.wording._replace(remarks=remarks)


def _index(shape: str, at: int) -> int:
    return shape.count("#", 0, at)


def _value(shape: str, start: int, text: str, multiple: float = 1.0) -> Value:
    if not text.endswith("#"):
        return Value(None, float(text))
    return Value(_index(shape, start), -multiple if text.startswith("-") else multiple)


def _blanked(shape: str, found: re.Match[str]) -> str:
    """Blank out a match in a shape. Its numbers stay, without names, so that indexes hold."""
    return f"{shape[: found.start()]}|{'#|' * found[0].count('#')}{shape[found.end() :]}"


def _dict_entry(shape: str, found: re.Match[str]) -> Entry:
    entry = Entry("dict")
    for item in ITEM.finditer(shape, *found.span()):
        name, value = item[1], _value(shape, item.start(2), item[2])
        if STEP_KEY.fullmatch(name) and value.index is not None:
            entry.count("step", value, bool(item[3]), name)
        elif not item[3]:
            first = _index(shape, item.start(1))
            entry.add(name, tuple(range(first, first + name.count("#"))), value, "'")
    return entry


def _name_in(words: str, follows_a_number: bool) -> str:
    """Find the name that ends the words between two numbers, or "" if there is none."""
    *earlier, name = SEPARATOR.split(words.rstrip(" :=\t"))
    if follows_a_number and not earlier:
        name = UNIT.sub("", name)
    name = name.strip(" -*>")
    name = name.rpartition("(")[2] if name.count("(") > name.count(")") else name
    return name if NAME.fullmatch(name) and name.count(" ") < 6 else ""


def _counter(name: str) -> str | None:
    """Return `step` or `iter` if a name is the run's step counter, and not part of a sentence."""
    found = COUNTER.fullmatch(name)
    if not found:
        return None
    word = (found[1] or "").rpartition(" ")[2]
    is_prose = word.isalpha() and not word.isupper() and word.lower() not in BEFORE_A_STEP
    if is_prose and not HELD_OUT.search(word):
        return None
    return "iter" if found[2].lower().startswith("iter") else "step"


def _held_out_part(before: str) -> str:
    """Choose the prefix "val " or "test " for a line's names, by the words before its step."""
    found = HELD_OUT.search(before)
    return "" if not found else "test " if found[1].lower() == "test" else "val "


def _part_after(remarks: list[str], part: str) -> str:
    """Follow remarks such as "Validation result" or "train" to the prefix of the next names."""
    for found in filter(None, map(PART.match, remarks)):
        part = "" if found[1] else "test " if found[2] else "val "
    return part


def _pairs(shape: str) -> Iterator[Entry]:
    blank = Wording(is_indented=bool(INDENTED.match(shape)))
    entry, end, part = Entry("line", wording=blank), 0, ""
    for found in VALUE.finditer(shape):
        words, follows, end = shape[end : found.start()], end > 0, found.end()
        total, ending = re.match(r" ?/ *#(?!/)", shape[end:]), ENDING.match(shape, end)
        if total or shape.startswith("]", end):
            words = re.sub(r"[\[(] *$", "", words)
        name = _name_in(words, follows)
        if not ending:
            continue
        value = _value(shape, found.start(), found[0], MULTIPLES.get(ending[1], 1.0))
        remarks, _, sign = words.rpartition(name) if name else (words, "", "")
        counter, sign = _counter(name), sign.rstrip()
        if counter in entry.counts and value.index is not None:
            yield entry
            entry, part = Entry("line", wording=blank), ""
        entry.remark(remarks + name.rpartition(" ")[0] * bool(counter))
        # A long name is a remark too, as in "Validation result at epoch 2".
        said = [*SEPARATOR.split(remarks)[follows:], *[name] * (name.count(" ") > 2)]
        part = _part_after(said, part)
        is_of_a_clock = re.match(r"[-:]#|/#/", shape[end:]) or words in (":", "-", "/")
        if counter and value.index is not None:
            entry.count(counter, value, bool(total), name + sign)
            part = part or _held_out_part(re.sub(r"(?i)\S*(step|iter)\w*[ :=]*$", "", words))
        elif total and not is_of_a_clock:
            entry.tally(name or f"fraction {len(entry.tallies) // 2 + 1}", value, True)
        elif name and not is_of_a_clock:
            if not (entry.metrics or entry.counts):
                part = _held_out_part(remarks) or part
            entry.add(name if is_held_out(name) else part + name, (), value, sign)
        elif not (follows or WORD.search(words) or is_of_a_clock):
            entry.tally("first number", value, False)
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
        entry = Entry("block")
        indexes = tuple(range(first, first + block[1].count("#")))
        entry.add(block[1].strip(), indexes, _value(shape, block.start(2), block[2]), "=")
        yield entry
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
    yield from (entry for entry in _pairs(shape) if entry.metrics or entry.counts or entry.tallies)


def entries_of(shape: str) -> list[Entry]:
    """Read what a line of this shape logs: an entry for each step, dict or progress bar."""
    entries = list(_all_entries(shape))
    for entry in entries:
        entry.counts |= _rank(shape)
    return entries
