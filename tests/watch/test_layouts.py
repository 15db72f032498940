"""However a user's code is laid out and whenever it is edited, no stored result is wrong."""

import functools
import os
import random
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
import yaml

from tests.support.studies import horizon, job_file, plan, prepared, train
from tests.watch.layouts import ENDINGS, LAYOUTS, Lab
from trunkline.base.errors import InputError
from trunkline.watch.watcher import WATCH_VARIABLE, best_way
from trunkline.worker.runner import run_job

MOMENTS = ("before planning", "while waiting", "afterwards")
# Another seed draws other moments, and other layouts where only some are tried.
SEED = int(os.environ.get("LAYOUT_SEED", 0))


def cases():
    """Every layout for both kinds of command. A function imports torch, so it gets fewer."""
    draw = random.Random(SEED)
    for_functions = [name for name, layout in LAYOUTS.items() if layout.suits_a_function]
    for_python = [name for name, layout in LAYOUTS.items() if not layout.needs_kernel]
    chosen = [(name, kind, "kernel") for name in LAYOUTS for kind in ("trainer", "oom")]
    chosen += [(name, "function", "kernel") for name in draw.sample(for_functions, 3)]
    for name in draw.sample(for_python, 8):
        chosen.append((name, draw.choice(["trainer", "oom"]), "python"))
    return [(*case, draw.choice(MOMENTS)) for case in chosen]


def study_of(lab, lines):
    if lab.kind == "oom":
        command = lab.keys["command"] + " {release}"
        return {"oom": {"base": lab.keys | {"command": command, "cap_mib": 200} | lines}}
    own = {"trainer": lab.keys} if lab.kind == "trainer" else {"loss": "main:loss"}
    return horizon(horizons=[0.3], **own, **lines)


@functools.cache
def plain_loss(value):
    """What a fresh store gives for a function that has its number written in it."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("main.py").write_text(f"VALUE = {value}\n{ENDINGS['function']}")
        (record,) = train(horizon(horizons=[0.3], loss="main:loss"))
        return record.result["loss"]


def is_result_of(value, kind, result):
    if kind == "oom":
        return all(f"value{value}" in result[arm]["peaks_mib"] for arm in "ab")
    return result["loss"] == (value if kind == "trainer" else plain_loss(value))


class Researcher:
    """Runs a study, and adds any line that a refusal asks for."""

    def __init__(self, lab):
        self.lab, self.lines = lab, {}

    def run(self, value, edit_while_waiting=None):
        """The job must store the result of `value`, or be refused by the file's name."""
        self.lab.set_value(value)
        planned = prepared(study_of(self.lab, self.lines))
        (run,) = planned.runs
        if edit_while_waiting:
            self.lab.set_value(edit_while_waiting)
        try:
            run_job(job_file(run.job))
        except InputError as error:
            assert not planned.store.has(run.identity)
            self.follow(str(error), value, edit_while_waiting)
            return
        assert is_result_of(value, self.lab.kind, planned.store.read(run.identity).result)

    def follow(self, message, value, edit_while_waiting):
        if "changed since the study was planned" in message:
            assert edit_while_waiting and best_way() != "kernel"
            assert message.startswith(str(self.lab.file))
            return
        line = yaml.safe_load(message.partition("add this line: ")[2])
        assert line == {"sources": [str(self.lab.file)]}, message
        assert not self.lines, "the line did not help"
        self.lines = line
        self.run(value, edit_while_waiting)


@pytest.mark.parametrize(("name", "kind", "watch", "moment"), cases())
def test_a_result_is_that_of_the_planned_code_or_the_job_is_refused_by_name(
    name, kind, watch, moment, monkeypatch, request
):
    monkeypatch.setenv(WATCH_VARIABLE, watch)
    if LAYOUTS[name].needs_kernel and best_way() == "hook":
        pytest.skip("this kernel does not report files")
    if kind == "function":
        request.getfixturevalue("cold")
    lab = Lab(LAYOUTS[name], kind, monkeypatch)
    researcher = Researcher(lab)
    if moment == "before planning":
        lab.set_value(1)
        plan(study_of(lab, {}))
    else:
        researcher.run(1, edit_while_waiting=2 if moment == "while waiting" else None)
    researcher.run(2)
    if moment == "while waiting":
        # The edit is taken back, and what was stored meanwhile is found.
        researcher.run(1)
