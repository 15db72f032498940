import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.studies import command, horizon, job_file, prepared, train, writable
from trunkline.base.errors import InputError
from trunkline.store.entries import DamagedEntryError, check_entry, new_entry
from trunkline.store.store import Store


def test_an_entry_appears_whole_or_not_at_all():
    path = Path("runs/entry")
    with pytest.raises(KeyboardInterrupt), new_entry(path) as folder:
        (folder / "half").write_text("x")
        assert not path.exists()
        raise KeyboardInterrupt
    assert list(path.parent.iterdir()) == []


def test_an_entry_never_changes():
    for text in ("first", "second"):
        with new_entry(Path("entry")) as folder:
            (folder / "file").write_text(text)
    assert Path("entry/file").read_text() == "first"
    check_entry(Path("entry"))


def test_a_record_says_where_and_with_what_it_was_made():
    provenance = train(horizon(horizons=[1]))[0].provenance
    assert {"python", "torch", "trunkline"} <= set(provenance["libraries"])
    assert provenance["host"] == os.uname().nodename
    assert provenance["device_name"]
    assert {"commit", "job_id"} <= set(provenance)


def test_a_damaged_record_is_named_and_never_read():
    (record,) = train(horizon(horizons=[1]))
    store = Store(Path("results/store"))
    path = store.run_path(record.identity) / "record.json"
    writable(path).write_text(path.read_text().replace('"seed": 42', '"seed": 43'))
    with pytest.raises(DamagedEntryError, match=r"record.json is damaged.*trunkline forget"):
        store.read(record.identity)


def test_dropping_a_run_raises_the_generation():
    (record,) = train(horizon(horizons=[1]))
    store = Store(Path("results/store"))
    before = store.header()
    store.drop(record.identity)
    assert store.header() == before | {"generation": 1}
    assert store.identities() == []


def test_a_store_from_a_later_version_is_refused():
    Path("store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="Upgrade Trunkline"):
        Store(Path()).header()


def test_a_group_can_share_a_store():
    before = os.umask(0o002)
    try:
        train(horizon())
    finally:
        os.umask(before)
    for path in Path("results/store").rglob("*"):
        # An entry's files are read-only. Whoever can write to its folder can remove them.
        is_sealed = path.is_file() and (path.parent / "checksums.json").exists()
        assert path.stat().st_mode & 0o060 == (0o040 if is_sealed else 0o060), path


def test_two_jobs_for_one_recipe_train_it_once():
    path = job_file(prepared(horizon()).runs[0].job)
    jobs = [subprocess.Popen(command("run", path), stdout=subprocess.PIPE, text=True) for _ in "ab"]
    logs = [job.communicate(timeout=120)[0] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0]
    assert sorted("already in the store" in log for log in logs) == [False, True]
