"""`where` and `max_tokens` take a part of a corpus, with no copy of its files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.corpora import decoded, splits, streams, sums
from tests.support.studies import horizon, identities, plan, prepared, train
from trunkline.base.errors import InputError

ROWS = [
    {"text": text, "score": [1, 2.5, 3, 10, None][n % 5], "meta": {"good": n % 2 == 0, "in": "NA"}}
    for n, text in enumerate(sums(100))
]


def written(name="rows.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith("parquet"):
        pd.DataFrame(ROWS).to_parquet(name)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return name


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("score >= 3", lambda n: n % 5 in (2, 3)),
        ("score=3.0", lambda n: n % 5 == 2),
        ("score!=3", lambda n: n % 5 != 2),
        (["meta.good=true", "score<3", "meta.in=NA"], lambda n: n % 10 in (0, 6)),
    ],
)
def test_only_the_rows_that_meet_the_conditions_are_read(name, where, kept):
    train_texts, held_out = splits(written(name), where=where)
    found = [text.removesuffix("<|endoftext|>") for text in train_texts + held_out]
    assert sorted(found) == sorted(row["text"] for n, row in enumerate(ROWS) if kept(n))


def test_a_streamed_dataset_is_filtered_too():
    written("set/train.parquet")
    source = {"files": None, "hub": "set", "where": "score>3", "validation_documents": 2}
    found = decoded(prepared(horizon(data=source | {"allow_repeats": True})))
    assert [len(texts) for texts in found] == [18, 2]


def test_the_way_that_conditions_are_written_changes_no_identity():
    def of(where):
        return identities(horizon(data={"files": written(), "where": where}))

    both = of(["score >= 3", "score==10"])
    assert both == of(["score=10", "score>=3"]) != of("score>=3") != of(None)


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("scor>3", 'rows.jsonl: line 1: no field "scor"'),
        ("meta.in>3", 'line 1: "meta.in" is "NA", which "meta.in>3" cannot test'),
        ("meta=3", "cannot test"),
        ("score>11", 'no row meets "where"'),
        ("score", "expected COLUMN=VALUE"),
        ("score>high", '"high" is no number'),
        ("score=3 and score<5", "several as a list"),
        ("meta.in='NA'", "without quotes"),
    ],
)
def test_a_condition_that_cannot_be_tested_is_refused(where, words):
    with pytest.raises(InputError, match=words):
        splits(written(), where=where)


def test_plain_text_has_no_fields():
    Path("plain.txt").write_text("words " * 5000)
    with pytest.raises(InputError, match=r"data.where: .* is plain text"):
        plan(horizon(data={"files": "plain.txt", "where": "score>3"}))


@pytest.mark.parametrize("kind", ["files", "tokens"])
def test_max_tokens_gives_an_exact_number_of_epochs(kind):
    (np.arange(9000, dtype="uint16") % 300).tofile("tokens.bin")
    source = {"files": None} | {kind: {"files": written(), "tokens": "tokens.bin"}[kind]}

    def study(tokens, **keys):
        return horizon(data=source | {"max_tokens": 640} | keys, horizons={"tokens": [tokens]})

    assert train(study(640))[0].result["passes"] == 1
    assert train(study(2560, allow_repeats=True))[0].result["passes"] == 4
    with pytest.raises(InputError, match='"max_tokens" is 640'):
        plan(study(704))
    if kind == "files":
        cut, whole = streams(plan(study(640))), streams(prepared(study(640, max_tokens=None)))
        assert list(cut[0]) == list(whole[0][:641]) and list(cut[1]) == list(whole[1])
