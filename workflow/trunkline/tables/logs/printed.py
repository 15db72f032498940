"""Logs that a trainer printed: llm.c, nanoGPT and its descendants, and the Transformers Trainer."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from trunkline.base.errors import warn
from trunkline.tables.delimited import chunks
from trunkline.tables.logs.runs import Logged, LoggedRun, assemble

# A value counts only once something has ended it, since a log can stop in the middle of one.
VALUE = r"([-+]?(?:\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?|(?i:nan|inf)))(?=[\s,|(}'])"
STEP = r"(\d{1,15})"
# After what launchers and loggers put in front.
START = r"^(?:\[[^\]\n]{0,60}\]:? ?|\d++: ){0,3}+"


class LineForm(NamedTuple):
    """One kind of line that a trainer prints, and the name of each group in its pattern."""

    pattern: re.Pattern[str]
    fields: tuple[str, ...]


def _line(pattern: str, *fields: str) -> LineForm:
    whole = START + pattern.replace("<N>", STEP).replace("<X>", VALUE)
    return LineForm(re.compile(whole, re.MULTILINE), fields)


CURVE = ("step", "train_loss")
FORMATS = {
    "llm.c's log": [
        _line(r"s:<N> trl:<X>(?: lr:<X>)?(?: norm:<X>)?", *CURVE, "lr", "grad_norm"),
        _line(r"s:<N> tel:<X>", "step", "val_loss"),
        _line(r"s:<N> eval:<X>", "step", "hellaswag"),
    ],
    "llm.c's output": [
        _line(
            r"step ++<N>/<N> \| (?:train )?loss ++<X>(?: \([^)\n]{0,20}\))? ?(?:\| norm ++<X>)?"
            r"(?: \([^)\n]{0,20}\))? ?(?:\| lr <X>)?",
            *("step", "planned", "train_loss", "grad_norm", "lr"),
        ),
        _line(r"val loss <X>", "val_loss"),
    ],
    "nanoGPT": [
        _line(r"iter <N>: loss <X>", *CURVE),
        _line(r"step <N>: train loss <X>, val loss <X>", "step", "train_loss_estimate", "val_loss"),
    ],
    "build-nanogpt's log": [
        _line(r"<N> train <X>", *CURVE),
        _line(r"<N> val <X>", "step", "val_loss"),
        _line(r"<N> hella <X>", "step", "hellaswag"),
    ],
    "build-nanogpt's output": [
        _line(r"step ++<N> \| loss: <X> \| lr:? <X> \| norm: <X>", *CURVE, "lr", "grad_norm"),
        _line(r"validation loss: <X>", "val_loss"),
    ],
    "modded-nanogpt": [
        _line(r"step:<N>/<N> train_loss:<X>", "step", "planned", "train_loss"),
        _line(r"step:<N>/<N> val_loss:<X>", "step", "planned", "val_loss"),
    ],
    "the Trainer's output": [
        _line(
            r"\{'loss': '?<X>'?(?:, 'grad_norm': '?<X>'?)?(?:, 'learning_rate': '?<X>)?",
            *("train_loss", "grad_norm", "lr"),
        ),
        _line(r"\{'eval_loss': '?<X>", "val_loss"),
    ],
}
SLURM = re.compile(r"s(?:lurmstepd|run)[\w-]{0,60}: [^\n]*\n?")
REST_OF_A_LINE = re.compile(r"[\d.]*+(?:[ ,|\n](?!train|val|hella))")
ENDINGS = re.compile(
    r"\*\*\* (?:JOB|STEP) [^\n*]{0,120}CANCELLED[^\n*]{0,120}|Detected \d+ oom[-_]kill event"
    r"|^(?:\[rank\d+\]: )?(?:KeyboardInterrupt|[\w.]{0,60}Error: [^\n]{0,120})",
    re.MULTILINE,
)
# Enough for a header of source code, and then some steps.
SAMPLE_CHARACTERS, CHUNK = 500_000, 50_000


def _without_slurm(text: str) -> str:
    """A log without Slurm's messages, which can stand in the middle of a line."""

    def joint(found: re.Match[str]) -> str:
        mid_line = found.start() and text[found.start() - 1] != "\n"
        goes_on = REST_OF_A_LINE.match(text, found.end())
        return "" if goes_on or not mid_line else "\0\n"

    return SLURM.sub(joint, text) if "slurmstepd" in text or "srun" in text else text


def _finished(text: str, name: str) -> str:
    """A log with its last line ended, unless that stops short of the usual number of decimals."""
    before, last = ["", *text[-2000:].split("\n")][-2:]
    decimals, usual = (re.search(r"(\.\d*|\d)$", line) for line in (last, before))
    if decimals and usual and len(decimals[0]) < len(usual[0]):
        warn(f"{name}: left out the end of its last line, which is unfinished")
        return text
    return f"{text}\n" if last else text


def _joined(parts: list[Logged]) -> Logged:
    return Logged(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _read(form: LineForm, text: str) -> dict[str, Logged]:
    """The metrics in all lines of one form. A line that has no step gets -1."""
    found: dict[str, list[Logged]] = {name: [] for name in form.fields if name != "step"}
    for matches in chunks(form.pattern.finditer(text), CHUNK):
        places = np.array([match.start() for match in matches])
        groups = zip(*(match.groups() for match in matches), strict=True)
        columns = dict(zip(form.fields, groups, strict=True))
        if "step" in columns:
            steps = np.array(list(map(int, columns.pop("step"))))
        else:
            steps = np.full_like(places, -1)
        for name, cells in columns.items():
            kept = [cell is not None for cell in cells] if None in cells else slice(None)
            values = np.array(list(map(float, filter(None, cells))))
            found[name].append(Logged(places[kept], steps[kept], values))
    return {name: _joined(parts) for name, parts in found.items() if parts}


def _numbered(metric: Logged, curve: Logged | None) -> Logged:
    """A metric with steps. A line that has none gets that of the training loss before it."""
    if not len(metric.steps) or metric.steps[0] >= 0:
        return metric
    if curve is None or curve.steps[0] < 0:
        marks = (curve or metric).places
        return metric._replace(steps=np.searchsorted(marks, metric.places, side="right"))
    after = np.searchsorted(curve.places, metric.places)
    steps = np.append(np.maximum(curve.steps - 1, 0), curve.steps[-1])
    return metric._replace(steps=steps[after])


def _format_of(text: str) -> list[LineForm] | None:
    """The format that has the most lines at the start and the end of a text, if any has one."""
    sample = text[:SAMPLE_CHARACTERS] + "\n" + text[SAMPLE_CHARACTERS:][-SAMPLE_CHARACTERS:] + "\n"

    def evidence(forms: list[LineForm]) -> int:
        matches = (itertools.islice(form.pattern.finditer(sample), 200) for form in forms)
        return sum(len(list(found)) for found in matches)

    best = max(FORMATS.values(), key=evidence)
    return best if evidence(best) else None


def printed_run(text: str, name: str, origin: str) -> LoggedRun | None:
    """The run in a printed log, or None if the text is in none of the formats."""
    forms = _format_of(text)
    if not forms:
        return None
    clean = _finished(_without_slurm(text), origin)
    logged: dict[str, Logged] = {}
    planned: list[Logged] = []
    for form in forms:
        logged |= _read(form, clean)
        if "planned" in logged:
            planned.append(logged.pop("planned"))
    logged = {key: metric for key, metric in logged.items() if len(metric.steps)}
    curve = logged.get("train_loss")
    last = max((int(metric.places[-1]) for metric in logged.values()), default=0)
    # In the text as it was, the last line of the log stands no earlier than this.
    last_line = clean[last : last + 20].partition("\0")[0]
    ending = ENDINGS.search(text, max(last, text.rfind(last_line)))
    return assemble(
        name,
        {key: _numbered(metric, curve) for key, metric in logged.items()},
        planned_steps=int(planned[0].values[-1]) if planned else None,
        ending=ending[0].strip(" *") if ending else "",
        numbered="step" in forms[0].fields,
    )
