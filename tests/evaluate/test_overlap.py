"""Finding an evaluation's items in the training data."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.support.corpora import decoded, sums, write_rows
from tests.support.studies import CHAT, CORPUS, finetune, horizon, plan, prepared, tables, train
from trunkline.data.stream import Part, Stream
from trunkline.evaluate import check


def test_copies_are_found_across_the_scans_pieces_and_a_shared_phrase_is_not(monkeypatch):
    monkeypatch.setattr(check, "SCAN_TOKENS", 50)
    generator = np.random.default_rng(0)
    training = generator.integers(0, 50_000, 2000)
    training.astype("<u2").tofile("train.bin")
    copies = [training[first : first + size] for first, size in ((0, 13), (43, 15), (1900, 100))]
    fresh = generator.integers(0, 50_000, 100)
    items = [fresh, *copies, np.concatenate([training[:30], fresh]), training[:12]]
    stream = Stream([Part(Path("train.bin"), np.dtype("<u2"), 0, 2000)])
    assert check.overlaps([items, [fresh]], stream, 50_000) == [
        {"items": 6, "checked": 5, "found": 3, "first_found": [2, 3, 4]},
        {"items": 1, "checked": 1, "found": 0, "first_found": []},
    ]


def test_a_leak_is_named_before_training_and_in_the_audit():
    training, _ = decoded(prepared(horizon()))
    write_rows("leaky.jsonl", [*sums(3), training[7], training[9][30:250]])
    named = {"leaky": {"files": "leaky.jsonl"}, "clean": {"files": write_rows("c.jsonl", sums(3))}}
    study = horizon(horizons=[1]) | {"evaluations": named}
    prepared(study)
    (warning,) = plan(study).warnings()
    words = "2 of its 5 items are also in the training data of data (first: 4, 5)"
    assert f"evaluations.leaky: {words}" in warning
    (finding,) = tables(study, "evaluations")["evaluations_audit"].to_dict("records")
    assert (finding["run"], finding["severity"]) == ("leaky", "warning")
    assert finding["message"].startswith(words)


def test_a_file_that_is_trained_on_is_named_before_anything_is_prepared():
    shutil.copy(CORPUS, "copy.jsonl")
    (warning,) = plan(horizon() | {"evaluations": {"e": {"files": "copy.jsonl"}}}).warnings()
    assert '"copy.jsonl" is also in the training data' in warning


def test_a_fine_tunes_rows_are_searched_too():
    rows = map(json.loads, CHAT.read_text(encoding="utf-8").splitlines())
    longest = max((turn["content"] for row in rows for turn in row["messages"]), key=len)
    study = finetune() | {"evaluations": {"e": {"files": write_rows("e.jsonl", [longest])}}}
    prepared(study)
    assert "1 of its 1 items are also in the training data" in next(plan(study).warnings())


def test_a_corpus_that_was_deleted_is_not_prepared_again_only_to_be_searched():
    train(horizon(horizons=[1]))
    shutil.rmtree("results/store/data")
    study = horizon(horizons=[1]) | {
        "evaluations": {"e": {"files": write_rows("e.jsonl", sums(2))}}
    }
    assert [job.label for job in plan(study).to_prepare.values()] == ["read the items of e"]
    (note,) = tables(study, "evaluations")["evaluations_audit"]["message"]
    assert "was not looked for" in note
