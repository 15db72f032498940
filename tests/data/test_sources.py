"""Data at scale: compressed files, datasets shaped like C4, tokens on disk, and shards."""

import gzip
import json
import re
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.corpora import decoded, rows, splits, streams, write_rows
from tests.support.studies import (
    CORPUS,
    TEXTS,
    horizon,
    identities,
    job_file,
    outcome,
    plan,
    prepared,
    train,
    writable,
)
from trunkline.base import progress
from trunkline.base.errors import InputError, OutOfTimeError
from trunkline.base.textfile import open_bytes
from trunkline.data import blocks, dataset, shards, shuffle, stream
from trunkline.launch import tasks
from trunkline.launch.site import Site
from trunkline.launch.tasks import Tasks
from trunkline.spec import data_jobs
from trunkline.worker.runner import run_job

C4_CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/c4-train.*.json.gz
  - split: validation
    path: en/c4-validation.*.json.gz
---
"""
C4 = {"hub": "c4", "subset": "en", "validation_split": "validation"}
FILES = {"files": [str(CORPUS)]}


def zstd(name, text):
    with pa.CompressedOutputStream(name, "zstd") as file:
        file.write(text.encode())


def write_c4(training, validation):
    Path("c4/en").mkdir(parents=True, exist_ok=True)
    Path("c4/README.md").write_text(C4_CARD)
    for split, texts, count in (("train", training, 10), ("validation", validation, 2)):
        for number in range(count):
            own = ({"text": t, "timestamp": "2019-04-25 12:57:54", "url": "u"} for t in texts)
            lines = "".join(json.dumps(row) + "\n" for row in list(own)[number::count])
            path = Path(f"c4/en/c4-{split}.{number:05d}-of-{count:05d}.json.gz")
            path.write_bytes(gzip.compress(lines.encode(), mtime=0))


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")
    for module in (dataset, shuffle):
        monkeypatch.setattr(module, "BLOCK_BYTES", 3000)
    for module in (data_jobs, stream):
        monkeypatch.setattr(module, "GROUP_SAMPLES", 64)


def shard_files(store="results/store"):
    paths = sorted(Path(store).glob("data/*/[0-9]*/*.bin"))
    return {path.relative_to(store): path.read_bytes() for path in paths}


def test_a_pattern_over_every_format_gives_the_plain_files_stream():
    Path("in/deep").mkdir(parents=True)
    write_rows("in/a.jsonl", TEXTS[:30])
    Path("in/deep/b.json.gz").write_bytes(gzip.compress(rows(TEXTS[30:60]).encode()))
    zstd("in/c.jsonl.zst", rows(TEXTS[60:90]))
    parquet.write_table(pa.table({"id": range(30), "text": TEXTS[90:]}), "in/d.parquet")
    assert splits("in/**") == splits(CORPUS)


@pytest.mark.parametrize("name", ["cut.jsonl.gz", "cut.jsonl.zst", "cut.parquet"])
def test_a_download_that_was_cut_short_is_named(name):
    Path("cut.jsonl.gz").write_bytes(gzip.compress(rows(TEXTS).encode()))
    zstd("cut.jsonl.zst", rows(TEXTS))
    parquet.write_table(pa.table({"text": TEXTS}), "cut.parquet")
    Path(name).write_bytes(Path(name).read_bytes()[:-200])
    with pytest.raises(InputError, match=f"{name}: (damaged or cut short|not a whole parquet)"):
        splits(name)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="this Python reads zstd itself")
def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "backports.zstd", None)
    with pytest.raises(InputError, match=re.escape("pip install datasets openpyxl pyarrow")):
        open_bytes(Path("text.zst"))


def test_a_dataset_trains_on_nothing_that_it_validates_on():
    write_c4(TEXTS[:105], TEXTS[100:])
    training, validation = decoded(prepared(horizon(data=C4)))
    assert (sorted(training), sorted(validation)) == (sorted(TEXTS[:100]), sorted(TEXTS[100:]))
    short, long = train(horizon(data=C4))
    assert long.result["loss"] < short.result["loss"]

    own = {"hub": "c4", "subset": "en", "validation_documents": 7}
    training, validation = decoded(prepared(horizon(data=own)))
    assert (len(validation), sorted(training + validation)) == (7, sorted(TEXTS[:105]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subset": "fr"}, 'has no subset "fr". It has: en'),
        ({"validation_split": "test"}, "cannot read .*test"),
        ({"text_field": "body"}, 'no field "body". It has: text, timestamp, url'),
        ({"validation_split": None}, "every document of .* is held out"),
    ],
)
def test_a_dataset_that_cannot_serve_says_why(change, message):
    write_c4(TEXTS[:100], TEXTS[100:])
    with pytest.raises(InputError, match=message):
        prepared(horizon(data=C4 | change))


@pytest.mark.parametrize("data", [FILES, C4], ids=["files", "dataset"])
def test_a_longer_horizon_appends_shards_and_changes_nothing(small_shards, data):
    write_c4(TEXTS[:110], TEXTS[110:])
    (short,) = train(horizon(data=data, horizons=[1]))
    before = shard_files()
    again, long = train(horizon(data=data, horizons=[1, 4]))
    assert again == short
    assert before.items() < shard_files().items()
    at_once = train(horizon(data=data, horizons=[1, 4]), store="other")
    assert [outcome(record, "other") for record in at_once] == [outcome(short), outcome(long)]
    assert shard_files("other") == shard_files()


@pytest.mark.parametrize("data", [FILES, C4], ids=["files", "dataset"])
def test_preparation_that_is_stopped_after_every_shard_ends_the_same(
    small_shards, monkeypatch, data
):
    write_c4(TEXTS[:100], TEXTS[100:])
    study, stops = horizon(data=data, horizons=[4]), 0
    prepared(study, store="whole")
    monkeypatch.setattr(shards, "time_is_up", lambda: True)
    while plan(study).to_prepare:
        try:
            prepared(study)
        except OutOfTimeError:
            stops += 1
    assert stops > 3
    assert shard_files() == shard_files("whole")


def test_the_size_of_a_shard_is_no_part_of_a_local_stream(request):
    study = horizon(data={"allow_repeats": True}, horizons=[100])
    whole = streams(prepared(study, store="whole"))
    request.getfixturevalue("small_shards")
    assert [part.tolist() for part in streams(prepared(study))] == [part.tolist() for part in whole]
    assert len(shard_files()) > 10


def test_progress_is_reported_while_there_are_only_validation_shards(
    small_shards, monkeypatch, capsys
):
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)
    prepared(horizon(data={"validation_fraction": 0.3, "allow_repeats": True}, horizons=[1e6]))
    assert re.search(r"tokens 0/.* time left unknown", capsys.readouterr().out)


def test_fetched_text_is_tokenized_without_the_dataset(small_shards):
    write_c4(TEXTS[:100], TEXTS[100:])
    prepared(study := horizon(data=C4), store="direct")
    (job,) = plan(study).to_prepare.values()
    run_job(job_file(job.as_fetch()))
    shutil.rmtree("c4")
    run_job(job_file(job))
    assert shard_files() == shard_files("direct")


def whole_shards(store):
    paths = sorted(Path(store).glob("data/*/[0-9]*/*"))
    return {path.relative_to(store): path.read_bytes() for path in paths}


@pytest.mark.parametrize("horizons", [[1], [1e4]], ids=["a part of it", "all of it"])
@pytest.mark.parametrize("source", ["files", "dataset"])
@pytest.mark.parametrize("mishap", ["none", "a part is lost", "a part is damaged", "a restart"])
def test_four_preparing_jobs_give_the_shards_of_one(small_shards, source, horizons, mishap):
    write_c4(TEXTS[:100], TEXTS[100:])
    data = {"allow_repeats": True} | (C4 if source == "dataset" else {})
    prepared(study := horizon(data=data, horizons=horizons), store="one")
    (job,) = plan(study).to_prepare.values()
    parts = [job.as_part(number, 4) for number in (2, 0, 3, 1)]
    steps = [job.as_fetch(), *parts[mishap == "a part is lost" :]]
    for step in steps + ([job.as_fetch(), *parts] if mishap == "a restart" else []):
        run_job(job_file(step))
    made = sorted(Path("results/store").glob("data/*/part-*"))
    assert len(made) >= 2
    if mishap == "a part is damaged":
        writable(made[1] / "train.bin").write_bytes(b"xx")
    inodes = {path.stat().st_ino for path in made}
    run_job(job_file(job))
    assert whole_shards("results/store") == whole_shards("one")
    shards = list(Path("results/store").glob("data/*/[0-9]*"))
    assert sum(path.stat().st_ino in inodes for path in shards) >= len(shards) // 2
    assert not list(Path("results/store").glob("data/*/text-*"))


def test_a_large_corpus_is_divided_among_the_jobs_of_a_cluster(monkeypatch):
    def stages(**site):
        found = Tasks(plan(horizon()), Site(pilot=False, **site)).by_identity.values()
        return [(task.label[:4], len(task.after)) for task in found if task.purpose == "prepare"]

    assert stages() == stages(prepare_jobs=4) == [("toke", 0)]
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    assert stages(prepare_jobs=4) == [("sort", 0), *[("toke", 1)] * 4, ("toke", 4)]
    monkeypatch.setattr(tasks, "BYTES_FOR_A_JOB", CORPUS.stat().st_size * 0.6)
    assert len(stages()) == 4


def write_tokens(name, tokens):
    kind, bits = re.match(r"([a-z]+)(\d+)", name).groups()
    array = np.asarray(tokens, f"<u{int(bits) // 8}")
    if kind == "npy":
        np.save(name, array)
        return name
    magic = {"16": (20240520, 1), "32": (20240801, 7)}[bits]
    header = struct.pack("<3i", *magic, len(array)).ljust(1024, b"\0") if kind == "llmc" else b""
    Path(name).write_bytes(header + array.tobytes())
    return name


@pytest.mark.parametrize(
    "name", ["raw16.bin", "raw32.bin", "llmc16.bin", "llmc32.bin", "npy16.npy", "npy32.npy"]
)
def test_tokens_on_disk_train_in_place_like_the_text_that_they_came_from(name):
    (expected,) = train(horizon(horizons=[1]), store="text")
    training, validation = streams(plan(horizon(horizons=[1]), store="text"))
    for part, tokens in enumerate(np.array_split(training, 2)):
        write_tokens(name.replace(".", f"-train{part}."), tokens)
    data = {
        "tokens": name.replace(".", "-train*."),
        "validation_tokens": write_tokens(name, validation),
        "dtype": "uint32" if name == "raw32.bin" else None,
    }
    (record,) = train(horizon(data=data, horizons=[1]))
    assert outcome(record)[1:] == outcome(expected, "text")[1:]
    assert not list(Path("results/store").glob("**/*.bin"))
    assert not Path("results/store/tokenizers").exists()


def test_without_files_of_their_own_the_last_tokens_validate():
    data = {
        "tokens": write_tokens("raw16.bin", np.arange(10_000) % 300),
        "validation_fraction": 0.1,
    }
    first = identities(horizon(data=data))
    (files,) = plan(horizon(data=data)).runs[0].job.token_files.values()
    spans = [(file.offset // 2, file.count) for file in files["train"] + files["validation"]]
    assert spans == [(0, 9000), (9000, 1000)]
    write_tokens("raw16.bin", np.arange(10_000) % 299)
    assert set(identities(horizon(data=data))).isdisjoint(first)


@pytest.mark.parametrize(
    ("name", "top", "cut", "more", "message"),
    [
        ("raw16.bin", 301, 0, {}, "it has the token 300, and vocab_size is 300"),
        ("raw32.bin", 300, 0, {}, "every other token is 0"),
        ("llmc16.bin", 300, 2, {}, "is it cut short"),
        ("npy32.npy", 300, 4, {}, "is it cut short"),
        ("raw16.bin", 300, 0, {"validation_tokens": "raw16.bin"}, "are the same tokens"),
    ],
)
def test_tokens_that_would_train_wrongly_are_refused(name, top, cut, more, message):
    content = Path(write_tokens(name, np.arange(10_000) % top)).read_bytes()
    Path(name).write_bytes(content[: len(content) - cut])
    with pytest.raises(InputError, match=message):
        prepared(horizon(data={"tokens": name, **more}))


def test_tokens_that_change_under_a_waiting_job_are_never_stored():
    planned = prepared(horizon(data={"tokens": write_tokens("raw16.bin", np.arange(9000) % 300)}))
    write_tokens("raw16.bin", np.arange(9000) % 299)
    with pytest.raises(InputError, match="changed since the study was planned"):
        run_job(job_file(planned.runs[0].job))
    assert not planned.store.identities()


def test_a_missing_subset_is_named_with_the_choices():
    write_c4(TEXTS[:100], TEXTS[100:])
    second = C4_CARD.removeprefix("---\nconfigs:\n").replace("name: en", "name: de")
    Path("c4/README.md").write_text(C4_CARD.removesuffix("---\n") + second)
    with pytest.raises(InputError, match=r'needs a "subset". It has: en, de'):
        prepared(horizon(data={"hub": "c4"}))


def test_parquet_files_give_the_stream_that_datasets_gives_for_the_same_rows(small_shards):
    for number in range(10):
        texts = TEXTS[number * 12 : number * 12 + 12 - number]
        for form in ("parquet", "jsonl"):
            Path(form).mkdir(exist_ok=True)
        table = pa.table({"id": range(len(texts)), "text": texts})
        parquet.write_table(table, f"parquet/train-{number}.parquet", row_group_size=5)
        write_rows(f"jsonl/train-{number}.jsonl", texts)
    ours, theirs = (
        decoded(prepared(horizon(data={"hub": form, "validation_documents": 7})))
        for form in ("parquet", "jsonl")
    )
    assert ours == theirs
    with pytest.raises(InputError, match=r'no field "body". It has: id, text'):
        prepared(horizon(data={"hub": "parquet", "text_field": "body"}))
