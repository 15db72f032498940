"""Logs that a trainer printed: llm.c, nanoGPT and its descendants, and the Transformers Trainer."""

import itertools
import re

import numpy as np

from trunkline.base.errors import warn
from trunkline.tables.logs.runs import Logged, LoggedRun, assemble

# A value counts only once something has ended it, since a log can stop in the middle of one.
VALUE = r"([-+]?(?:\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?|(?i:nan|inf)))(?=[\s,|(}'])"
STEP = r"(\d{1,15})"
# After what launchers and loggers put in front.
START = r"^(?:\[[^\]\n]{0,60}\]:? ?|\d++: ){0,3}+"


def _line(pattern: str, *fields: str) -> tuple[re.Pattern[str], tuple[str, ...]]:
    whole = START + pattern.replace("<N>", STEP).replace("<X>", VALUE)
    return re.compile(whole, re.MULTILINE), fields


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
ENDINGS = re.compile(
    r"\*\*\* (?:JOB|STEP) [^\n*]{0,120}CANCELLED[^\n*]{0,120}|Detected \d+ oom[-_]kill event"
    r"|^(?:\[rank\d+\]: )?(?:KeyboardInterrupt|[\w.]{0,60}Error: [^\n]{0,120})",
    re.MULTILINE,
)
# Enough for a header of source code, and then some steps.
SAMPLE_CHARACTERS, CHUNK = 500_000, 50_000


def _without_slurm(text: str) -> str:
    """Slurm can write into the middle of a line, whose rest then follows its message."""

    def joint(found: re.Match[str]) -> str:
        mid_line = found.start() and text[found.start() - 1] != "\n"
        goes_on = re.compile(r"[\d.]*+(?:[ ,|\n](?!train|val|hella))").match(text, found.end())
        return "" if goes_on or not mid_line else "\0\n"

    return SLURM.sub(joint, text) if "slurmstepd" in text or "srun" in text else text


def _finished(text: str, name: str) -> str:
    """With its last line ended, unless that stops short of the usual number of decimals."""
    before, last = ["", *text[-2000:].split("\n")][-2:]
    own, usual = (re.search(r"(\.\d*|\d)$", line) for line in (last, before))
    if own and usual and len(own[0]) < len(usual[0]):
        warn(f"{name}: left out the end of its last line, which is unfinished")
        return text
    return text + "\n" * bool(last)


def _read(pattern: re.Pattern[str], fields: tuple[str, ...], text: str) -> dict[str, Logged]:
    found: dict[str, list[Logged]] = {name: [] for name in fields}
    matches = pattern.finditer(text)
    while chunk := list(itertools.islice(matches, CHUNK)):
        places = np.array([match.start() for match in chunk])
        columns = dict(zip(fields, zip(*(m.groups() for m in chunk), strict=True), strict=True))
        steps = np.array(list(map(int, columns["step"]))) if "step" in columns else places * 0 - 1
        for name, cells in columns.items():
            kept = [cell is not None for cell in cells] if None in cells else slice(None)
            values = np.array(list(map(float, filter(None, cells))))
            found[name].append(Logged(places[kept], steps[kept], values))
    parts = (
        (name, zip(*own, strict=True)) for name, own in found.items() if own and name != "step"
    )
    return {name: Logged(*map(np.concatenate, columns)) for name, columns in parts}


def _numbered(own: Logged, curve: Logged | None) -> Logged:
    """A line with no step has that of the training loss before it."""
    if not len(own.steps) or own.steps[0] >= 0:
        return own
    if curve is None or curve.steps[0] < 0:
        marks = (curve or own).places
        return own._replace(steps=np.searchsorted(marks, own.places, side="right"))
    after = np.searchsorted(curve.places, own.places)
    steps = np.append(np.maximum(curve.steps - 1, 0), curve.steps[-1])
    return own._replace(steps=steps[after])


def printed_run(text: str, name: str, origin: str) -> LoggedRun | None:
    sample = text[:SAMPLE_CHARACTERS] + "\n" + text[SAMPLE_CHARACTERS:][-SAMPLE_CHARACTERS:] + "\n"

    def evidence(lines: list[tuple[re.Pattern[str], tuple[str, ...]]]) -> int:
        return sum(len(list(itertools.islice(p.finditer(sample), 200))) for p, _ in lines)

    if not evidence(lines := max(FORMATS.values(), key=evidence)):
        return None
    clean, logged = _finished(_without_slurm(text), origin), dict[str, Logged]()
    planned: list[Logged] = []
    for pattern, fields in lines:
        logged |= _read(pattern, fields, clean)
        planned += [logged.pop("planned")] if "planned" in logged else []
    logged = {key: own for key, own in logged.items() if len(own.steps)}
    curve = logged.get("train_loss")
    last = max((int(own.places[-1]) for own in logged.values()), default=0)
    # In the text as it was, the last line of the log stands no earlier than this.
    last_line = clean[last : last + 20].partition("\0")[0]
    ending = ENDINGS.search(text, max(last, text.rfind(last_line)))
    return assemble(
        name,
        {key: _numbered(own, curve) for key, own in logged.items()},
        planned_steps=int(planned[0].values[-1]) if planned else None,
        ending=ending[0].strip(" *") if ending else "",
        numbered="step" in lines[0][1],
    )
