"""Only what we wrote, and what no study wants, is ever removed. `test_histories` combines these."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.corpora import evaluations
from tests.support.stand_ins import StandIns, launch
from tests.support.studies import CHAT, CORPUS, as_json, horizon, plan, train, trunkline, write
from tests.watch.test_watch import trained_by
from trunkline.base.errors import AbsentError, InfrastructureError, InputError
from trunkline.cli import upkeep
from trunkline.cli.status import _report
from trunkline.launch.head import HeadLaunch
from trunkline.store import entries
from trunkline.store.attempts import Attempt, recording
from trunkline.store.ledger import entries as charges
from trunkline.studies.garbage import find_garbage
from trunkline.studies.planner import make_plan, read_study

STUDY = [Path("study.yaml")]
TUNED = {"finetune": {"model": {"winner": "sync"}, "data": {"files": str(CHAT)}, "max_length": 16}}


@pytest.fixture
def stand_ins(monkeypatch):
    return StandIns(monkeypatch)


def start(study, file="study.yaml", **overrides):
    launch(make_plan(*read_study([write(study, file)], overrides)))
    return make_plan(*read_study([Path(file)], overrides))


def stored(folder):
    return {path.name for path in Path("results/store", folder).glob("*")}


def test_gc_leaves_another_studys_things_until_its_root_is_dropped(stand_ins):
    start(horizon(tokenizer={"vocab_size": 257}) | {"results": "results/b"}, "b.yaml")
    theirs = stored("data") | stored("states")
    start(horizon())
    upkeep.gc(STUDY, delete=True)
    assert theirs < stored("data") | stored("states")
    Path("b.yaml").unlink()
    listed = trunkline("gc", "--roots", "--configfile", *STUDY).stdout.splitlines()
    (gone,) = (line for line in listed if "not found from here" in line)
    upkeep.gc(STUDY, dropped=[gone.split()[0]], delete=True)
    assert len(stored("data")) == 1 and len(stored("roots")) == 1
    assert len(list(Path("results/store/states").glob("*/*"))) == 2
    assert len(stored("weights")) == len(stored("runs")) == 4


def test_gc_with_an_edited_study_leaves_what_its_running_launch_wants(stand_ins):
    start(horizon())
    head = HeadLaunch(plan(horizon(horizons=[3])))
    head.proposal("horizon")
    head.begin([])
    write(horizon(tokenizer={"vocab_size": 257}))
    upkeep.gc(STUDY, delete=True)
    assert stored("data")
    list(head.end())
    upkeep.gc(STUDY, delete=True)
    assert not stored("data")


@pytest.mark.parametrize("scored", [False, True])
def test_weights_and_forks_stay_under_one_studys_keep_while_another_wants_them(scored, stand_ins):
    waiting = HeadLaunch(make_plan(*read_study([write(horizon(), "b.yaml")], {})))
    waiting.proposal("horizon")
    waiting.begin([])
    list(waiting.end())
    more = evaluations() if scored else {}
    start(horizon(seeds=[42, 1]) | more | {"keep": {"weights": "none", "states": "none"}})
    upkeep.gc(STUDY, delete=True)
    assert stored("weights") == {run.identity for run in waiting.plan.runs}
    assert len(list(Path("results/store/states").glob("*/*"))) == 2


def test_files_of_the_users_in_the_stores_folder_are_neither_removed_nor_called_damaged(stand_ins):
    planned = start(horizon())
    first = planned.runs[0].identity
    names = ("data/corpus.txt", "data/raw/1/a", "states/mine/step-1/a", f"weights/{first}/mine")
    for name in (*names, "data/.tmp-mine"):
        (planned.store.root / name).parent.mkdir(parents=True, exist_ok=True)
        (planned.store.root / name).write_text("mine")
        os.utime(planned.store.root / name, (1, 1))
    assert not as_json("verify", "--configfile", *STUDY)["damaged"]
    upkeep.gc(STUDY, delete=True)
    upkeep.forget(first, configfile=STUDY)
    files = (path for path in planned.store.root.rglob("*") if path.is_file())
    assert sum(path.read_bytes() == b"mine" for path in files) == 5


def test_a_file_beside_prepared_data_is_the_users_to_the_watch():
    Path("results/store/data").mkdir(parents=True)
    Path("results/store/data/hp.txt").write_text("3")
    with pytest.raises(InputError, match=r'reads "results/store/data/hp\.txt"'):
        train(trained_by("VALUE = int(open('results/store/data/hp.txt').read())"))


def test_forget_takes_what_was_made_from_a_run_and_sees_a_job_that_reads_it(stand_ins):
    planned = start(horizon() | TUNED | evaluations())
    short, winner, tuned = planned.runs
    running = Attempt("f" * 64, "a fine-tune", "cpu", 1, None, [], tuned.job.holds)
    refused = pytest.raises(InputError, match='"a fine-tune" is running')
    with planned.store.lock(running.identity), recording(planned.store, running), refused:
        upkeep.forget(winner.identity, configfile=STUDY)
    assert len(stored("evaluations")) == 4
    upkeep.forget(winner.identity, configfile=STUDY)
    assert stored("runs") == stored("evaluations") == stored("weights") == {short.identity}


def test_a_fine_tune_that_is_older_than_its_parent_is_refused(stand_ins, monkeypatch):
    study = horizon() | TUNED
    planned = start(study)
    shutil.rmtree(planned.store.run_path(planned.runs[1].identity))
    monkeypatch.setattr("trunkline.store.provenance.now", lambda: "2999")
    with pytest.raises(InputError, match="has been trained again"):
        start(study)
    upkeep.forget(stale=True, configfile=STUDY)
    assert start(study).is_finished


def test_forget_of_one_stage_takes_a_pruned_fine_tune_whole_with_its_curve(stand_ins):
    data = {"files": str(CHAT), "validation_fraction": 0.2}
    keys = {"model": horizon()["horizon"]["model"] | {"context": None}, "data": data, "steps": 8}
    del keys["model"]["context"]
    planned = start({"finetune": keys | {"prune": "race"}})
    assert len(planned.runs) == 3
    for name in (f"a {planned.runs[-1].identity[:8]}", "another 12345678"):
        Path("live", name).mkdir(parents=True)
        Path("live", name, "events.out.tfevents.1").touch()
    upkeep.forget(planned.runs[0].identity, configfile=STUDY, config=["tensorboard=live"])
    assert not stored("runs") and not stored("states")
    assert [path.name for path in Path("live").iterdir()] == ["another 12345678"]


def test_a_retraining_that_cannot_store_its_weights_loses_nothing(stand_ins, monkeypatch):
    study = horizon(horizons=[1]) | {"keep": {"weights": "none"}}
    (run,) = start(study).runs
    seal = entries._seal

    def full(folder):
        if "weights" in folder.name:
            raise OSError(27, "File too large")
        seal(folder)

    monkeypatch.setattr(entries, "_seal", full)
    with pytest.raises(InfrastructureError):
        start(study | evaluations(), retrain=True)
    assert stored("runs") == {run.identity}


def test_a_target_that_waits_for_a_refused_sweep_gets_the_refusal(stand_ins):
    study = horizon(grid={"lr": [0.01, 0.02]}) | {"keep": {"weights": "winners"}}
    start(study)
    upkeep.gc(STUDY, delete=True)
    study["horizon"]["choose_by"] = "sums"
    head = HeadLaunch(plan(study | TUNED | evaluations()))
    head.proposal("finetune")
    with pytest.raises(InputError, match="retrain=true"):
        head.begin([])


def test_a_folder_of_results_keeps_the_users_files_or_refuses_by_name(stand_ins):
    for name in ("figures/oom.png", "OUTDATED.md", "summary.md"):
        Path("paper", name).parent.mkdir(parents=True, exist_ok=True)
        Path("paper", name).write_text("mine")
    study = horizon() | {"results": "paper"}
    with pytest.raises(InputError, match=r"did not write: paper/summary\.md\."):
        start(study)
    assert not stored("runs")
    Path("paper/summary.md").unlink()
    start(study)
    start(horizon(horizons=[1]) | {"results": "paper"})
    assert (
        Path("paper/figures/oom.png").read_text() == Path("paper/OUTDATED.md").read_text() == "mine"
    )


def test_a_note_serves_its_own_project_and_never_stands_for_a_file_that_is_there(
    stand_ins, monkeypatch
):
    study = horizon(data={"files": ["a.jsonl", "b.txt"]}) | {"store": str(Path("store").absolute())}
    for name in ("alice", "bob"):
        Path(name).mkdir()
    monkeypatch.chdir("alice")
    shutil.copy(CORPUS, "a.jsonl")
    Path("b.txt").write_text("more")
    start(study)
    Path("a.jsonl").unlink()
    assert plan(study).is_finished
    Path("b.txt").write_text("other")
    for project in (".", "../bob"):
        monkeypatch.chdir(project)
        with pytest.raises(AbsentError):
            plan(study)


def test_a_trainer_that_fails_without_a_log_is_charged_its_steps_once_it_has_begun():
    for code, share in (
        ("raise SystemExit(1)", 0),
        ("import trunkline.trainer as t; t.Request(); 1 / 0", 1),
    ):
        study = trained_by(code, budget={"tokens": "1M"})
        with pytest.raises(InfrastructureError):
            train(study)
        planned = plan(study)
        ledger = charges(planned.store, planned.runs[0].job.allowance.ledger)
        assert sum(entry["tokens"] for entry in ledger) == share * planned.runs[0].tokens_to_train


def test_status_keeps_the_hours_of_runs_that_an_edit_has_superseded(stand_ins):
    before = _report(start(horizon()))["horizon"]["device_hours"]
    after = _report(plan(horizon(grid={"lr": [0.5]})))["horizon"]
    assert after["done"] == 0 and after["device_hours"] == pytest.approx(before) and before > 0


@pytest.mark.parametrize("content", ["[]", "3", '{"a": []}', '{"tokens": "x", "source": 1}'])
def test_json_of_the_wrong_shape_in_any_file_without_a_checksum_gives_no_traceback(
    content, stand_ins
):
    study = horizon(budget={"tokens": "1M"}) | evaluations()
    start(study)
    Path("results/store/rates").mkdir(exist_ok=True)
    study["horizon"]["horizons"] = [1, 2, 3]
    Path(f"results/store/rates/{plan(study).runs[0].job.rate_key}.json").touch()
    loose = ("rates/*", "checks/*", "listings/*", "ledgers/*/*", "attempts/*.jsonl")
    for path in (
        *(p for each in loose for p in Path("results/store").glob(each)),
        Path("results/.work/digests.json"),
    ):
        path.write_text(content)
    for command in ("plan", "status"):
        assert "Traceback" not in trunkline(command, "--configfile", *STUDY).stderr
    marker = json.loads(Path("results/store/store.json").read_text())
    Path("results/store/store.json").write_text(
        json.dumps(marker | {"inputs": json.loads(content)})
    )
    with pytest.raises(InputError, match=r"store\.json is damaged"):
        plan(study)


def test_gc_can_look_while_jobs_write_and_remove(stand_ins, monkeypatch):
    """Whatever it is about to read, a job removes first: once for each of its looks."""
    store = start(horizon()).store
    states = store.states_path("f" * 64)
    scratch = states / f".tmp-step-2-{'0' * 32}"
    attempts = store.root / "attempts" / ("e" * 64)
    left = 0

    def interrupted(call):
        def look(path, *arguments, **options):
            nonlocal left
            if "f" * 64 in str(path) or "e" * 64 in str(path):
                left -= 1
                if left == 0:
                    for folder in (*list(states.iterdir()), attempts):
                        shutil.rmtree(folder)
            return call(path, *arguments, **options)

        return look

    monkeypatch.setattr(os, "stat", interrupted(os.stat))
    monkeypatch.setattr(os, "scandir", interrupted(os.scandir))
    for moment in itertools.count(1):
        with entries.new_entry(states / "step-1") as state:
            (state / "weights").write_text("1")
        (scratch / "rank-0").mkdir(parents=True)
        (attempts / "1").mkdir(parents=True)
        left = moment
        found = {each.path: each.bytes for each in find_garbage(store, [])}
        assert scratch not in found
        if left > 0:
            break
    assert moment > 10
    assert found[states / "step-1"] > 0
