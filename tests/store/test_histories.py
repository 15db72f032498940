"""Generated histories of two projects on one store, which lies in a folder of a user's files.

Each fault of the store that has got through lay in a combination of features that each had tests.
So Hypothesis draws the combinations: edits, starts, kills, gc, forget and bundles, in any order.
"""

import contextlib
import io
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.support.drawn_studies import KEYS, any_edit, edited
from tests.support.stand_ins import StandIns, launch, results_of
from trunkline.base.errors import InputError
from trunkline.bundle import pack
from trunkline.cli import upkeep
from trunkline.inputs.known import Known
from trunkline.launch import head, outdated
from trunkline.store import provenance, roots
from trunkline.store.evaluations import has_evaluation, read_evaluation
from trunkline.store.ledger import entries
from trunkline.store.store import Store
from trunkline.studies import planner
from trunkline.studies.planner import make_plan, read_study
from trunkline.studies.study import study_content

FILE, SECRET = Path("study.yaml"), "made-up-password"
# A larger study is only planned.
MOST_RUNS, MOST_TOKENS = 40, 60_000
SWEEP = {
    "data": {"files": "corpus.txt"},
    "model": {"layers": 1, "width": 4, "heads": 2, "ffn_width": 4, "context": 32},
    "batch_size": 4,
    "schedule": {"warmup_steps": 2},
    "horizons": [0.5, 1],
}
ROWS = {"files": "rows.jsonl", "validation_fraction": 0.25}
FINETUNE = {"model": {"winner": "sync"}, "data": ROWS, "steps": 8, "max_length": 32}
FINETUNES = {"full": {"grid": {"lr": [0.01, 0.03]}}, "lora": {"lora": {"rank": 2}}}
NEXT = {"model": {"stage": "finetune"}, "data": ROWS, "steps": 2, "max_length": 32}
GRID = {"grid": {"lr": [0.01, 0.03]}}
# A real program under the real watch. Its loss tells all that it has learnt.
TRAINER = """\
out=$(dirname "$TRUNKLINE_REQUEST")
seen=$([ -f flag.txt ] && echo flag; ls extra; echo "$LAB_LOSS")
echo "{\\"loss\\": 3.$(echo "$seen" | cksum | cut -c1-4)}" > "$out/result.json"
echo weights > "$out/weights/w"
"""
TRAINER_KEYS = {"command": "sh train.sh corpus.txt", "env": {"LAB_KEY": SECRET}}
SIZES = {"s": {}, "m": {"width": 8}, "l": {"width": 12}, "xl": {"width": 16, "forecast": True}}
LADDER = {"horizon.models": SIZES, "horizon.horizons": [0.5], "finetune": None}
ASKED = {"files": "rows.jsonl", "text_field": "prompt", "where": "completion=yes"}
MIXED = {
    "horizon.data": None,
    "horizon.corpora": {"a": {"files": "corpus.txt"}, "b": ASKED | {"allow_repeats": True}},
    "horizon.horizons": [1],
    "evaluations.held": {"files": "held.txt"},
    "horizon.choose_by": "held",
    "finetune": None,
}
UNMIXED = {"horizon.corpora": None, "horizon.mixes": None, "horizon.models": None}
# Good edits of several keys, which edits of one key at a time would seldom come to.
FEATURES = [
    {"horizon.grid": {"lr": [0.01, 0.03]}},
    {"horizon.grid": {"lr": [0.003, 0.01, 0.03]}, "horizon.prune": "race"},
    {"horizon.grid": {"lr": [0.01, 0.03]}, "horizon.extend": ["lr"], "horizon.prune": "lr_ceiling"},
    {"horizon.horizons": [0.5, 1, 1.5]},
    {"horizon.horizons": [1.5]},
    {"horizon.budget": {"tokens": 9000}, "horizon.horizons": [0.5, 1, 1.5]},
    {"horizon.trainer": TRAINER_KEYS, "horizon.horizons": [0.5], "finetune": None},
    {"horizon.trainer": TRAINER_KEYS, "horizon.horizons": [1], "finetune": None},
    {"horizon.trainer": None},
    {"evaluations.held": {"files": "held.txt"}},
    {"evaluations.own": {"function": "lab:probe", "options": {"api_key": SECRET}}},
    {"evaluations.held": {"files": "held.txt"}, "horizon.choose_by": "held"},
    {"finetune": FINETUNE},
    {"finetune": FINETUNE, "evaluations.held": {"files": "held.txt"}},
    {"finetune": FINETUNE | {"grid": {"lr": [0.01, 0.03]}, "prune": "race"}},
    {"finetune": FINETUNE | {"lines": FINETUNES, "winner_seeds": [7], "extend": "lr"}},
    {"finetune": FINETUNE | {"lines": FINETUNES, "prune": "model", "budget": {"tokens": 14_000}}},
    {"finetune": FINETUNE | {"optimizers": {"adamw": {}, "muon": {}}, "baseline": "adamw"}},
    {"finetune": FINETUNE | GRID, "stages.next.finetune": NEXT},
    {
        "finetune": FINETUNE | {"model": {"stage": "horizon"}, "lines": FINETUNES},
        "stages.next.finetune": NEXT | GRID | {"budget": {"tokens": 3000}, "prune": "none"},
        "evaluations.said": {"files": "rows.jsonl", "metric": "generate"},
    },
    {
        "evaluations.said": {"files": "rows.jsonl", "metric": "generate"},
        "finetune": FINETUNE | GRID | {"choose_by": "said", "winner_seeds": [7]},
        "stages.next.finetune": NEXT,
        "stages.last.finetune": NEXT | {"model": {"stage": "next"}, "lora": {"rank": 2}},
    },
    {"finetune": FINETUNE, "stages.next.finetune": NEXT | {"objective": "dpo"}},
    {"stages": None},
    {"stages.more.horizon": SWEEP | {"model": {"stage": "horizon", "context": 32}}},
    {
        "stages.more.horizon": SWEEP | GRID | {"model": {"stage": "horizon", "context": 32}},
        "finetune": FINETUNE | {"model": {"stage": "more"}},
        "evaluations.held": {"files": "held.txt"},
    },
    {"horizon.lines": {"plain": {}, "wide": {"batch_size": 2}}, "finetune": None},
    LADDER,
    LADDER | {"horizon.grid": GRID["grid"], "horizon.prune": "race"},
    MIXED | {"horizon.mixes": {"best": {"search": {"runs": 4}}}},
    MIXED | {"horizon.mixes": {"best": {"weights": {"a": 1}, "decay_search": {"runs": 4}}}},
    {"horizon.data": {"files": "corpus.txt", "max_tokens": 2000, "allow_repeats": True}, **UNMIXED},
    {"keep": {"weights": "winners", "states": "last"}},
    {"keep": {"weights": "none", "states": "none"}},
    {"keep": None},
    {"retrain": True},
    {"results": "paper"},
]
USERS_PLACES = [
    *("../scratch/data/notes.txt", "../scratch/data/" + "a" * 64 + "/raw.txt"),
    *("../scratch/states/mine/step-1/w", "../scratch/weights/.tmp-mine", "in an entry"),
    *("paper/summary.md", "paper/figures/oom.png", "paper/tables/finetune.csv"),
    *("results/summary.md", "results/figures/variants.pdf", "results/OUTDATED.md"),
    *("flag.txt", "extra/b.txt") * 2,
]
WRITES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir"}


def evenly(choices):
    """Hypothesis would favour the first of them, and the faults lie among the others."""
    return st.randoms(use_true_random=True).map(lambda chance: chance.choice(choices))


projects, edits, mostly = evenly(["alice", "bob"]), evenly(FEATURES), evenly([True, True, False])


def _text(version, lines):
    words = random.Random(version).choices(["ash", "elm", "fir", "oak", "yew"], k=8 * lines)
    return "\n".join(" ".join(words[at : at + 8]) for at in range(0, len(words), 8))


def _input(name, version):
    if name == "rows.jsonl":
        rows = _text(version, 8).splitlines()
        answers = {"completion": "yes", "chosen": "yes", "rejected": "no"}
        return "\n".join(json.dumps({"prompt": row} | answers) for row in rows)
    return _text(f"{name} {version}", 1500 if name == "corpus.txt" else 2)


def planned(**overrides):
    return make_plan(*read_study([FILE], overrides))


def try_to_plan():
    """A study plans, or gets an error that names its file."""
    try:
        return planned()
    except InputError as error:
        assert FILE.name in str(error) or ".txt" in str(error) or ".jsonl" in str(error), error
        return None


def is_written(path):
    return any(path.rglob("checksums.json"))


def is_small(plan):
    costs = [section.cost() for section in plan.sections.values()]
    runs, tokens = (sum(cost[key] for cost in costs) for key in ("runs", "tokens_from_scratch"))
    return runs <= MOST_RUNS and tokens <= MOST_TOKENS


def in_a_process_killed_at(write, work):
    pid = os.fork()
    if pid:
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, 9)
        return
    count = itertools.count()
    sys.addaudithook(lambda event, _: event in WRITES and next(count) == write and os._exit(9))
    try:
        with contextlib.suppress(InputError):
            work()
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
    os._exit(0)


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.top = Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir=Path.cwd())))
        self.patch = self.stack.enter_context(pytest.MonkeyPatch.context())
        self.stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        self.stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        self.stand_ins, self.store = StandIns(self.patch), Store(self.top / "scratch")
        # Steps here take milliseconds, and a record's time is in seconds.
        self.patch.setattr(provenance, "now", lambda: f"{time.time_ns()}")
        self.studies, self.users_files, self.stored, self.fresh = {}, {}, set(), {}
        # For each project, the study that it last started, while its inputs are as they were then.
        self.started, self.has_had_inputs, self.bundled = {}, set(), None

    def teardown(self):
        self.stack.close()

    def enter(self, project):
        self.patch.chdir(self.top / project)

    def save(self, project, study):
        self.studies[project] = study
        FILE.write_text(json.dumps(study))

    @initialize(
        shared=st.tuples(edits, edits), own=st.tuples(edits, edits), bobs=evenly([0, 0, 1, None])
    )
    def make_projects(self, shared, own, bobs):
        for project, chosen in (("alice", [*shared, own[0]]), ("bob", [*shared, own[1]])):
            (self.top / project / "extra").mkdir(parents=True)
            self.enter(project)
            for name in ("corpus.txt", "held.txt", "rows.jsonl"):
                Path(name).write_text(_input(name, 0))
            Path("train.sh").write_text(TRAINER)
            Path("lab.py").write_text("def probe(model, tokenizer, api_key): return 1")
            self.save(project, {"store": str(self.store.root), "horizon": SWEEP})
            for edit in chosen:
                self.edit_the_study(project, edit, and_start=False)
            self.edit_an_input(project, "corpus.txt", bobs if project == "bob" else 0, True)

    @rule(project=projects, edit=any_edit, and_start=mostly)
    def edit_any_key(self, project, edit, and_start):
        self.edit_the_study(project, edit, and_start)

    @rule(project=projects, edit=edits, and_start=mostly)
    def edit_the_study(self, project, edit, and_start):
        self.enter(project)
        before = self.studies[project]
        self.save(project, edited(before, edit))
        plan = try_to_plan()
        if not (plan and is_small(plan)):
            self.save(project, before)
        elif and_start:
            self.start(project)

    @rule(
        project=projects,
        name=evenly(["corpus.txt", "corpus.txt", "held.txt", "rows.jsonl", "LAB_LOSS"]),
        version=evenly([None, 0, 1]),
        and_start=mostly,
    )
    def edit_an_input(self, project, name, version, and_start):
        self.enter(project)
        self.started.pop(project, None)
        if name == "LAB_LOSS":
            self.started.clear()
            self.patch.setenv(name, str(version))
        elif version is None:
            Path(name).unlink(missing_ok=True)
        else:
            Path(name).write_text(_input(name, version))
        if and_start:
            self.start(project)

    @rule(project=projects, place=evenly(USERS_PLACES), number=evenly(range(50)), and_start=mostly)
    def put_a_file(self, project, place, number, and_start):
        self.enter(project)
        path = Path(place).resolve()
        if place == "in an entry":
            folders = sorted(self.store.root.glob("[dsw]*/*/")) or [self.store.root]
            path = folders[number % len(folders)] / "mine.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.users_files[path] = f"my own work, {place} of {project}, version {number}"
        path.write_text(self.users_files[path])
        if and_start:
            self.start(project)

    def _as_from_an_empty_store(self, plan):
        files = {p.name: p.read_text() for p in Path().glob("*.*") if p.is_file()}
        key = json.dumps([files, sorted(os.listdir("extra")), os.getenv("LAB_LOSS")])  # noqa: PTH208
        if key not in self.fresh:
            copy, here = self.top / f"fresh-{len(self.fresh)}", Path.cwd()
            shutil.copytree(here, copy, ignore=shutil.ignore_patterns("results", "paper"))
            with contextlib.chdir(copy):
                own = {"store": str(copy / "results/store"), "keep": {"weights": "all"}}
                # A budget chooses by what is stored already.
                own |= {"horizon": {"budget": None}} if plan.study.horizon else {}
                own |= {"finetune": {"budget": None}} if plan.study.finetune else {}
                for name, kind in (n.split(".")[1:] for n in plan.sections if "." in n):
                    own.setdefault("stages", {})[name] = {kind: {"budget": None}}
                launch(planned(**own))
                self.fresh[key] = results_of(planned(**own))
        return self.fresh[key]

    def _check_results(self, plan):
        shown, fresh = results_of(plan), self._as_from_an_empty_store(plan)
        # A search may choose otherwise where states are gone, but no result may differ.
        assert {key: fresh[key] for key in shown.keys() & fresh.keys()}.items() <= shown.items()
        if plan.study.horizon and plan.study.horizon.prune == "none":
            assert {run.identity for run in plan.sections["horizon"].runs} <= fresh.keys()
        for run in plan.runs:
            for parent in run.job.recipe.made_from:
                made = [self.store.read(run.identity)]
                base = run.job.recipe.base_identity
                for identity in run.scores.get(base, {}).values():
                    assert has_evaluation(self.store, base, identity)
                    made.append(read_evaluation(self.store, base, identity))
                result = self.store.read(parent).result
                card = str(result.get("card", result.get("parents_card")))
                assert {record.result["parents_card"] for record in made} == {card}

    @contextlib.contextmanager
    def keeping_what_is_wanted(self, project):
        """Check that the other project loses nothing of what it wanted at its last start."""

        def assets(other):
            with contextlib.chdir(self.top / other):
                FILE.write_text(json.dumps(self.started[other]))
                plan = try_to_plan()
                FILE.write_text(json.dumps(self.studies[other]))
            if not plan:
                return set()
            keep, store = plan.study.keep, self.store
            paths = {store.data_path(key) for part in plan.parts.values() for key in part.data}
            for run in plan.runs:
                if keep.weights == "all" and not getattr(run.job.recipe, "stop_after", None):
                    paths.add(store.weights_path(run.identity))
                if keep.states == "forks" and run.job.recipe.kind == "pretrain":
                    paths.update(store.states_path(run.job.recipe.trunk).glob("fork-?????????"))
            return {path for path in paths if path.exists() and is_written(path)}

        before = {path for other in self.started if other != project for path in assets(other)}
        yield
        assert all(path.exists() for path in before), "another study's things are gone"

    def _launch(self, project, plan, run):
        # A start that is killed may or may not have left its root.
        self.started.pop(project, None)
        with self.keeping_what_is_wanted(project), contextlib.suppress(InputError):
            run(plan)
            return True
        return False

    @rule(project=projects)
    def start(self, project):
        self.enter(project)
        plan = try_to_plan()
        if not (plan and is_small(plan)):
            return
        if not plan.context.known.lacking:
            self.has_had_inputs.add(project)
        trained = self.stand_ins.tokens
        budgets = [part.budget for name, part in plan.sections.items() if "finetune" in name]
        were_spent = [(each, each.spent) for each in budgets if each and each.budget.tokens]
        has_ended = self._launch(project, plan, launch)
        sweep = plan.sections.get("horizon")
        if sweep:
            assert self.stand_ins.tokens - trained <= sweep.cost()["tokens_to_train"]
        if (
            sweep
            and sweep.budget
            and sweep.budget.budget.tokens
            and self.stand_ins.tokens > trained
        ):
            spent = entries(self.store, sweep.budget.allowance.ledger)
            assert sum(entry["tokens"] for entry in spent) <= sweep.budget.budget.tokens
        for budget, was_spent in were_spent:
            assert budget.spent <= max(was_spent, budget.budget.tokens)
        if not has_ended:
            return
        self.started[project], plan = self.studies[project], planned()
        assert plan.is_finished
        if plan.context.known.lacking:
            assert project in self.has_had_inputs, "another project's note has stood in"
        else:
            self._check_results(plan)
        if self.bundled is None or any(run.job.snapshots for run in plan.runs):
            self.bundle_and_redraw(project)

    @rule(project=projects, write=evenly(range(150)), edit=edits)
    def start_and_kill(self, project, write, edit):
        self.edit_the_study(project, edit, and_start=False)
        plan = try_to_plan()
        if plan and is_small(plan):
            if not plan.context.known.lacking:
                self.has_had_inputs.add(project)
            self._launch(
                project, plan, lambda _: in_a_process_killed_at(write, lambda: launch(plan))
            )

    @rule(project=projects)
    def gc(self, project):
        self.enter(project)
        self.started.pop(project, None)
        with self.keeping_what_is_wanted(project), contextlib.suppress(InputError):
            upkeep.gc([FILE], delete=True)

    @rule(project=projects, number=evenly(range(50)), is_named=mostly)
    def forget_for_another_card(self, project, number, is_named):
        stale = not is_named
        self.enter(project)
        plan = try_to_plan()
        runs = [run for run in plan.runs if run.cached] if plan else []
        parents = [parent for run in runs for parent in run.job.recipe.made_from]
        names = [*parents, *(run.identity for run in runs)]
        if names:
            self.stand_ins.card += 1
            upkeep.forget(
                None if stale else names[number % len(names)], None, stale, configfile=[FILE]
            )
            self.stored &= set(self.store.identities())
            self.start(project)

    @rule(project=projects)
    def bundle_and_redraw(self, project):
        self.enter(project)
        plan = try_to_plan()
        if not (plan and plan.is_finished) or self.bundled == results_of(plan):
            return
        self.bundled = results_of(plan)
        pack.write_bundle(plan, study_content([FILE], {}), Path("../study.zip"), as_is=False)
        folder = Path(tempfile.mkdtemp(dir=self.top))
        zipfile.ZipFile("../study.zip").extractall(folder)
        packed = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        private = [SECRET, *(_input("corpus.txt", version)[:80] for version in (0, 1))]
        assert not any(text.encode() in packed for text in private)
        with contextlib.chdir(folder):
            there = make_plan(*read_study([], {}))
            assert there.is_finished and results_of(there) == results_of(plan)

    @invariant()
    def nothing_is_lost(self):
        for path, content in self.users_files.items():
            kept = [*self.top.glob("*/*/edited/*"), *self.store.root.glob("*/*.kept-*/**/mine.txt")]
            assert any(p.is_file() and p.read_text() == content for p in (path, *kept)), path
        for identity in self.stored:
            staged = self.store.staged_weights(identity).with_name("run")
            assert self.store.has(identity) or staged.is_dir(), "a result is gone"
        self.stored.update(self.store.identities())


def run_histories(seeds):
    """Ten for each seed. In a longer run, Hypothesis spends most of its time on near copies."""
    chosen = settings(
        max_examples=10,
        stateful_step_count=20,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    for number in seeds:
        print(f"seed {number}", flush=True)
        run_state_machine_as_test(seed(number)(type("Seeded", (Histories,), {})), settings=chosen)


def test_no_history_loses_a_file_or_shows_a_stale_result():
    run_histories([0])


@pytest.mark.long
def test_many_more_histories():
    first = int(os.getenv("FIRST_SEED", "1"))
    run_histories(range(first, first + 40))


@pytest.mark.parametrize("edit", [e for e in FEATURES if e.get("horizon.mixes") or e is LADDER])
def test_a_forecast_and_a_search_for_a_mix_outlast_kills_gc_and_bundles(edit):
    history = Histories()
    history.make_projects((edit, {}), ({}, {"keep": {"weights": "winners", "states": "none"}}), 0)
    history.enter("alice")
    assert any(planned().sections["horizon"].predictions.values())
    history.gc("bob")
    history.start_and_kill("alice", 40, {"horizon.grid": GRID["grid"], "horizon.seeds": [3]})
    history.forget_for_another_card("bob", 1, is_named=True)
    history.start("alice")
    history.bundle_and_redraw("alice")
    history.nothing_is_lost()
    history.teardown()


def test_keys_at_every_depth_are_drawn():
    assert {("retrain",), ("keep", "states"), ("evaluations", "held", "try_first")} <= KEYS.keys()
    assert {("horizon", "data", "where"), ("horizon", "models", "extra", "forecast")} <= {*KEYS}
    assert ("horizon", "mixes", "extra", "decay_search", "max_passes") in KEYS
    assert ("horizon", "optimizers", "muon", "grid", "lr") in KEYS
    assert {("stages", "next", "finetune", "objective"), ("evaluations", "held", "extract")} <= {
        *KEYS
    }
    assert ("finetune", "lines", "extra", "optimizer", "momentum") in KEYS


def _gc_knows_one_study(patch):
    patch.setattr(upkeep, "read_roots", lambda _: {})
    patch.setattr(roots, "read_roots", lambda _: {})


def _results_are_all_ours(patch):
    patch.setattr(outdated, "is_as_written", Path.is_file)
    patch.setattr(head, "is_noted", lambda _: True)


def _forget_takes_one_run(patch):
    patch.setattr(upkeep, "with_descendants", lambda _, names: names)
    patch.setattr(planner, "with_staleness", lambda _, section: section)


def _anyones_note_stands_in(patch):
    def noted(known, key):
        return next((notes[key] for notes in known._notes.values() if key in notes), None)

    patch.setattr(Known, "_noted", noted)


def _bundles_hold_all_files(patch):
    patch.setattr(pack, "_is_a_program", lambda _: True)


@pytest.mark.long
@pytest.mark.parametrize(
    "put_back",
    [
        _gc_knows_one_study,
        _results_are_all_ours,
        _forget_takes_one_run,
        _anyones_note_stands_in,
        _bundles_hold_all_files,
    ],
)
def test_a_fault_that_is_put_back_is_found(put_back, monkeypatch):
    put_back(monkeypatch)
    with pytest.raises(AssertionError) as found:
        run_histories(range(20))
    print(found.getrepr(style="short"))
