import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.corpora import splits, write_rows
from tests.support.studies import (
    CORPUS,
    OUTSIDE,
    TEXTS,
    horizon,
    job_file,
    plan,
    prepared,
    train,
    trunkline,
    writable,
)
from trunkline.base.errors import InputError
from trunkline.data import stream
from trunkline.data.blocks import Block, first_training_text
from trunkline.data.prepare import prepare
from trunkline.data.stream import Part, Samples, Stream, windows
from trunkline.inputs.files import stdlib_files


def test_every_document_is_in_one_split_once_and_shuffled():
    training, validation = splits(CORPUS, validation_fraction=0.2)
    assert sorted(training + validation) == sorted(TEXTS)
    assert 0.2 <= len("".join(validation)) / len("".join(TEXTS)) < 0.22
    assert abs(np.corrcoef([TEXTS.index(t) for t in training], range(len(training)))[0, 1]) < 0.3


def test_copies_of_a_document_never_straddle_the_split():
    training, validation = splits(write_rows("thrice.jsonl", TEXTS * 3))
    assert validation
    assert set(training).isdisjoint(validation)


def test_the_tokenizers_sample_is_training_text_of_the_asked_size():
    blocks = [Block(TEXTS[:20], TEXTS[20:22], {}, False), Block([], TEXTS[22:], {}, True)]
    assert list(first_training_text(blocks, 10**9)) == TEXTS[20:]
    assert 5000 <= len("".join(first_training_text(blocks, 5000)).encode()) < 6000


@pytest.mark.parametrize(
    "options", [{"encoding": "utf-8-sig"}, {"encoding": "utf-16"}, {"newline": "\r\n"}]
)
def test_a_corpus_saved_on_windows_gives_the_same_streams(options):
    assert splits(write_rows("saved.jsonl", TEXTS, **options)) == splits(CORPUS)
    Path("clean.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    Path("saved.txt").write_text("\n".join(TEXTS), **{"encoding": "utf-8"} | options)
    assert splits("saved.txt") == splits("clean.txt")


def test_the_order_of_rows_and_files_changes_no_stream():
    halves = write_rows("a.jsonl", TEXTS[60:]), write_rows("b.jsonl", TEXTS[59::-1])
    assert splits(*halves) == splits(CORPUS)


def test_one_text_file_is_cut_into_passages_at_line_ends():
    Path("book.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    training, validation = splits("book.txt")
    assert len(validation) == 1
    assert sorted("\n".join(training + validation).split("\n")) == sorted(TEXTS)


def test_a_special_token_in_the_text_stays_text():
    texts = [*TEXTS, "before <|endoftext|> after \u2028 🦉"]
    training, validation = splits(write_rows("special.jsonl", texts))
    assert sorted(training + validation) == sorted(texts)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "bad.jsonl: line 3: not JSON"),
        (b'["text"]', "bad.jsonl: line 3: each line must be one JSON object"),
        (b'{"body": "x"}', 'bad.jsonl: line 3: no field "text". It has: body.'),
        (b'{"text": null}', 'bad.jsonl: line 3: "text" must be text, not null'),
        (b'{"text": "\\ud800"}', 'bad.jsonl: line 3: "text" holds half of a surrogate pair'),
        (b'{"text": "caf\xe9"}', "bad.jsonl: line 3: not UTF-8 text"),
        (b"", "leaves none of its 1 document(s) to train on"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_stored(line, message):
    Path("bad.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")
    with pytest.raises(InputError, match=re.escape(message)):
        splits("bad.jsonl")
    assert not list(Path("results/store").glob("data/*/*"))


def test_a_corpus_too_small_for_the_vocabulary_is_refused():
    with pytest.raises(InputError, match="too small for a vocabulary of 5,000"):
        prepared(horizon(tokenizer={"vocab_size": 5000}, horizons=[0.2]))


def test_repeats_must_be_allowed_by_name_even_for_cached_runs():
    study = horizon(horizons=[12], batch_size=32)
    assert train(study, horizon={"data": {"allow_repeats": "true"}})[0].result["passes"] > 1
    with pytest.raises(InputError, match=r"the training split has [\d,]+\. .*allow_repeats"):
        plan(study)


def test_a_corpus_edited_after_planning_is_never_stored():
    shutil.copy(CORPUS, "corpus.jsonl")
    (job,) = plan(horizon(data={"files": ["corpus.jsonl"]})).to_prepare.values()
    write_rows("corpus.jsonl", TEXTS[1:])
    with pytest.raises(InputError, match="changed since the study was planned"):
        prepare(job)
    assert not list(Path("results/store").glob("[dt]*/*/*"))


def test_prepared_data_that_is_cut_short_is_made_again():
    prepared(horizon())
    (path,) = Path("results/store/data").glob("*/*/train.bin")
    whole = path.read_bytes()
    writable(path).write_bytes(whole[:1000])
    prepared(horizon())
    assert path.read_bytes() == whole


def test_another_process_with_one_thread_prepares_the_same_bytes(monkeypatch):
    prepared(horizon())
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")
    (job,) = plan(horizon(), store="other").to_prepare.values()
    assert trunkline("run", job_file(job)).returncode == 0
    for path in Path("results/store").glob("[dt]*/**/checksums.json"):
        assert path.read_bytes() == Path("other", *path.parts[2:]).read_bytes()


def counting(length):
    """In three files, so that windows cross their ends."""
    Path(name := f"{length}.bin").write_bytes(np.arange(length, dtype="<u2").tobytes())
    ends = [0, length // 3, length // 2, length]
    parts = (Part(Path(name), np.dtype("<u2"), 2 * a, b - a) for a, b in itertools.pairwise(ends))
    return Stream(list(parts))


def test_samples_come_once_an_epoch_in_an_order_that_ignores_the_budget(monkeypatch):
    monkeypatch.setattr(stream, "GROUP_SAMPLES", 16)
    tokens = counting(4 * 40 + 3)
    rows = Samples(tokens, 4, seed=1).take(0, 80)
    first, second = rows[:40, 0] // 4, rows[40:, 0] // 4
    assert (np.diff(rows) == 1).all()
    assert sorted(first) == sorted(second) == list(range(40))
    assert list(first) != list(second)
    assert sorted(first[:16]) == list(range(16))
    assert (Samples(tokens, 4, seed=1).take(37, 5) == rows[37:42]).all()
    # Less prepared data changes no whole group.
    assert (Samples(counting(4 * 33), 4, seed=1).take(0, 32) == rows[:32]).all()
    assert (Samples(tokens, 4, seed=2).take(0, 80) != rows).any()


@pytest.mark.parametrize("length", [2, 5, 6, 17, 18, 40])
def test_validation_has_each_token_as_a_target_once(length):
    batches = windows(counting(length), 4, rows=3, targets=length - 1)
    assert [t for rows in batches for t in rows[:, 1:].flatten()] == list(range(1, length))


def test_the_builtin_corpus_is_the_library_without_tests_and_packages():
    paths = stdlib_files()
    library = Path(json.__file__).parents[1]
    assert Path(json.__file__) in paths
    folders = {part for path in paths for part in path.relative_to(library).parts}
    assert not {"test", "tests", "site-packages"} & folders


@pytest.mark.parametrize("name", ["sotu.jsonl", "tinyshakespeare.txt"])
def test_real_text_trains(name):
    path = OUTSIDE / "text" / name
    if not path.exists():
        pytest.skip(f"the outside data {name} is not here")
    study = horizon(data={"files": [str(path)]}, horizons=[4, 32], batch_size=32)
    short, long = (record.result["loss"] for record in train(study))
    assert long < short < np.log(300)
