"""Nothing in the store is changed by accident, or taken from a job or a study that needs it."""

import errno
import fcntl
import os
import shutil
import stat
from contextlib import chdir
from pathlib import Path

import pytest

from tests.support.studies import (
    CORPUS,
    horizon,
    job_file,
    outcome,
    plan,
    prepared,
    train,
    trunkline,
    writable,
    write,
)
from trunkline.base.errors import InfrastructureError, InputError
from trunkline.report.summary import provenance_table
from trunkline.store.attempts import Attempt, recording
from trunkline.store.states import RunStates
from trunkline.store.store import Store
from trunkline.worker.runner import run_job
from trunkline.worker.runners import runner_of

STUDY = ("--configfile", "study.yaml")
STORE = Path("results/store")


def test_entries_are_read_only_and_tokens_that_were_written_to_are_prepared_again():
    (expected,) = train(horizon(horizons=[1]), store="other")
    files = [path for path in Path("other").glob("[drstw]*/*/**/*") if path.is_file()]
    assert {path.stat().st_mode & 0o222 for path in files} == {0}
    job = prepared(horizon(horizons=[1])).runs[0].job
    (tokens,) = STORE.glob("data/*/*/train.bin")
    writable(tokens).write_bytes(tokens.read_bytes()[::-1])
    with pytest.raises(InfrastructureError, match="the prepared data is gone or damaged"):
        run_job(job_file(job))
    assert outcome(*train(horizon(horizons=[1]))) == outcome(expected, "other")


def test_gc_plans_a_protected_study_in_its_own_project():
    Path("theirs/config").mkdir(parents=True)
    Path("theirs/Snakefile").touch()
    shutil.copy(CORPUS, "theirs/corpus.jsonl")
    study = horizon(data={"files": ["corpus.jsonl"]}, horizons=[1]) | {
        "store": str(STORE.absolute())
    }
    with chdir("theirs"):
        train(study)
        write(study, "config/config.yaml")
    Path("corpus.jsonl").write_text(CORPUS.read_text().replace("The", "Tha"))
    write(study)
    assert "prepared data" in trunkline("gc", *STUDY).stdout
    spared = trunkline("gc", *STUDY, "--also", "theirs/config/config.yaml", "--delete")
    assert spared.stdout == "freed 0 bytes\n"


def test_forget_spares_a_running_jobs_trunk_and_a_longer_runs_checkpoint():
    short, _ = train(horizon())
    planned = plan(horizon(horizons=[3]))
    running = Attempt("x", "the long run", "cpu", 1, None, runner_of(planned.runs[0].job).uses())
    with RunStates(planned.store, planned.runs[0].job.recipe).new(100):
        pass
    with planned.store.lock("x"), recording(planned.store, running):
        for flags in (["--dry-run"], []):
            done = trunkline("forget", short.identity, *flags, *STUDY)
            assert (done.returncode, '"the long run" is running' in done.stderr) == (2, True)
    assert len(list(STORE.glob("states/*/*"))) == 3
    assert "would remove states/" in trunkline("forget", short.identity, "-n", *STUDY).stdout
    assert trunkline("forget", short.identity, *STUDY).returncode == 0
    assert [path.name for path in STORE.glob("states/*/*")] == ["step-000000100"]


def test_without_flock_a_job_stops_and_leaves_no_marker(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", unsupported)
        with pytest.raises(InputError, match="this file system has no flock"):
            Store(STORE).create()
    assert not Store(STORE).is_locked("store")


def test_a_lock_can_be_taken_by_the_group():
    usual = os.umask(0o002)
    try:
        with Store(STORE).lock("x"):
            assert (STORE / "locks/x").stat().st_mode & stat.S_IWGRP
    finally:
        os.umask(usual)


def test_a_chained_runs_record_names_every_job_that_trained_it(monkeypatch):
    for name, horizons in (("first", [1]), ("second", [2]), ("third", [3])):
        monkeypatch.setattr("trunkline.train.pretrain.device_name", lambda _, name=name: name)
        (record,) = train(horizon(horizons=horizons))
    earlier = [(job["device_name"], job["step"]) for job in record.provenance["earlier"]]
    assert earlier == [("first", 43), ("second", 86)]
    assert "torch" in record.provenance["earlier"][0]["libraries"]
    assert list(provenance_table({"horizon": [record]})["device_name"]) == [
        "first",
        "second",
        "third",
    ]
