"""Input past a limit is refused at once. Below it, the work grows in step with the input."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.studies import as_json, finetune, horizon, plan, prepared, write
from trunkline.base.errors import InputError
from trunkline.data import documents
from trunkline.evaluate.job import scores_of
from trunkline.inputs import files


def union(name):
    return [{name: [number / 1e4]} for number in range(1, 400)]


@pytest.mark.parametrize(
    ("study", "words"),
    [
        (horizon(grid=union("lr"), methods={"sync": {"grid": union("clip")}}), "159,201 grids"),
        (
            horizon(seeds=list(range(500)))
            | {"evaluations": {f"e{n}": {"corpus": "data", "limit": n} for n in range(1, 300)}},
            "the limit is 200,000",
        ),
        (finetune(validations=10**9), "validations.*1000"),
        (finetune(steps=None, epochs=1e308), "epochs.*1000000"),
        (horizon() | {"store": "~nobody-has-this-name/x"}, "store.*the name of no user"),
        (horizon() | {"results": "~nobody-has-this-name/x"}, "results.*the name of no user"),
        (horizon(data={"files": "~nobody-has-this-name/x"}), "files.*does not exist"),
    ],
)
def test_a_study_past_a_limit_is_refused_with_its_place(study, words):
    with pytest.raises(InputError, match=f"study.yaml.*{words}"):
        plan(study)


def test_a_document_past_the_limit_is_named(monkeypatch):
    monkeypatch.setattr(documents, "LONGEST_DOCUMENT", 10_000)
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": "ab " * n}) for n in (3000, 4000)))
    with pytest.raises(InputError, match=r"a\.jsonl: line 2: .*12,000 characters.*10,000"):
        prepared(horizon(data={"files": "a.jsonl"}, horizons=[1]))


def test_the_digests_of_many_files_are_saved_a_few_times(monkeypatch):
    monkeypatch.setattr(files, "REMEMBER_BYTES", 4)
    monkeypatch.setattr(files, "SETTLED_SECONDS", -1)
    saved = []
    monkeypatch.setattr(files, "write_json", lambda _, known, indent: saved.append(len(known)))
    Path("0.txt").write_text("eight by")
    digests = files.Digests(Path("digests.json"))
    for number in range(1, 2001):
        os.link("0.txt", f"{number}.txt")
        digests.of(Path(f"{number}.txt"))
    digests.save()
    assert saved[-1] == 2000 and sum(saved) < 3 * 2000


def test_the_largest_float_is_no_value():
    assert scores_of(sys.float_info.max, "").result()["metrics"] == {"value": None}


def test_a_budget_takes_a_union_in_which_one_grid_leaves_a_setting_out():
    grid = [{"lr": [0.01, 0.03]}, {"lr": [0.01, 0.03], "kv_heads": [1]}]
    assert plan(horizon(grid=grid, horizons=[1, 2, 4], budget={"tokens": "100k"})).runs


def test_rows_tokenizes_only_the_first_rows_unless_asked():
    rows = (json.dumps({"prompt": f"q{n}", "completion": "a"}) for n in range(1200))
    Path("rows.jsonl").write_text("\n".join(rows))
    study = ("--configfile", write(finetune(data={"files": "rows.jsonl"})))
    (first,) = as_json("rows", *study)["rows"]
    assert (first["conversations"], first["of_conversations"]) == (1000, 1200)
    assert not Path("results/store/data").exists()
    (whole,) = as_json("rows", "--all", *study)["rows"]
    assert whole["conversations"] == 1200 and whole["first"] == first["first"]
