"""A mix is exact, follows from the position alone, and is a prefix of itself."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.support.corpora import mixed, write_rows
from tests.support.studies import CORPUS, horizon, identities, plan, prepared, tables, train
from trunkline.base.errors import InputError
from trunkline.data.mixing import Mixed, turns
from trunkline.data.run_data import RunData
from trunkline.spec.steps import Stretch, most_samples

BLEND = {"blend": {"weights": {"web": 7, "math": 3}}}


class Numbered:
    """A corpus whose samples say which they are."""

    context = 1

    def __init__(self, number):
        self.number = number

    def take(self, position, rows):
        return np.array([[self.number, position + row] for row in range(rows)]).reshape(rows, 2)


def by_the_rule(stretches):
    """Each sample's corpus and its place in that, by the largest deficit, in exact fractions."""
    cursors, found = [0] * len(stretches[0][1]), []
    for samples, weights in stretches:
        taken = [0] * len(weights)
        for t in range(1, samples + 1):
            deficits = [
                Fraction(w * t, sum(weights)) - n for w, n in zip(weights, taken, strict=True)
            ]
            corpus = deficits.index(max(deficits))
            found.append([corpus, cursors[corpus]])
            cursors[corpus] += 1
            taken[corpus] += 1
    return found


def test_five_to_three_to_two_is_the_known_order():
    assert "".join("ABC"[corpus] for corpus in turns([5, 3, 2])) == "ABCAABACBA"


WEIGHTS = st.lists(st.integers(0, 9), min_size=4, max_size=4).filter(any)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 70), WEIGHTS), min_size=1, max_size=2), st.integers(1, 9))
def test_any_piece_of_a_mix_is_that_of_the_rule_and_within_what_is_prepared(stretches, size):
    expected = by_the_rule(stretches)
    samples = Mixed([Numbered(number) for number in range(4)], stretches)
    # Backwards, so that no piece can lean on the one before.
    for first in reversed(range(0, len(expected) - size + 1, size)):
        assert samples.take(first, size).tolist() == expected[first : first + size]
    named = [Stretch(count, dict(enumerate(weights))) for count, weights in stretches]
    taken = samples.taken(len(expected))
    for corpus, most in most_samples(named, 1).items():
        assert taken[corpus] == sum(row[0] == corpus for row in expected) <= most


def test_a_study_that_moves_to_a_mix_of_its_one_corpus_keeps_its_runs():
    for tokenizer in ({"vocab_size": 300}, {"vocab_size": 257}):
        before = identities(horizon(tokenizer=tokenizer))
        alone = horizon(data=None, corpora={"web": {"files": str(CORPUS)}}, tokenizer=tokenizer)
        assert identities(alone) == before
        same = {"weights": {"web": 0.4, "math": 0}, "decay_weights": {"web": 2}}
        assert identities(mixed({"web": same}, tokenizer=tokenizer | {"corpus": "web"})) == before
    assert identities(mixed())[:2] == identities(horizon())


def test_names_order_and_scale_are_no_part_of_a_mix():
    first = identities(mixed(BLEND))
    corpora = {"z": {"files": "math.jsonl"}, "a": {"files": str(CORPUS)}}
    renamed = {"other": {"weights": {"z": 0.3, "a": 0.7}}}
    assert identities(mixed(renamed, corpora=corpora, tokenizer={"corpus": "a"})) == first
    assert not set(identities(mixed({"blend": {"weights": {"web": 3, "math": 7}}}))) & set(first)


def test_a_mix_reads_its_shares_reports_its_passes_and_validates_in_proportion():
    study = mixed(BLEND, horizons={"tokens": [3200]})
    data = RunData(prepared(study).runs[0].job)
    store = plan(study).store
    (tokenizer,) = (store.root / "tokenizers").iterdir()
    equals = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    is_math = (data.samples.take(0, 200) == equals.token_to_id("=")).any(axis=1)
    assert is_math.sum() == 60
    assert all(is_math[first : first + 10].sum() == 3 for first in range(0, 200, 10))

    (run,) = tables(study, "horizon")["horizon_runs"].to_dict("records")
    names = plan(study).sections["horizon"].rows[0][1]["corpora"]
    for name, samples in (("web", 140), ("math", 60)):
        assert run[f"passes_{name}"] == samples / data.corpora[names[name]].samples.count
    assert (run["horizon"], run["tokens"], run["mix"]) == (3200, 3200, "blend")
    math = data.corpora[names["math"]].path
    of_math = sum(part.tokens for part in data.held_out.parts if part.path.is_relative_to(math))
    assert of_math / len(data.held_out) == pytest.approx(0.3, abs=0.005)


def test_each_corpus_is_prepared_once_for_each_tokenizer_and_only_if_it_is_read():
    tokenizers = {"bytes": None, "bpe": {"vocab_size": 300, "corpus": "web"}}
    mixes = {"math": {"weights": {"math": 1}}, "again": {"weights": {"math": 2, "web": 0}}}
    study = mixed(mixes, tokenizers=tokenizers, horizons={"tokens": [640, 1280]})
    del study["horizon"]["tokenizer"]
    labels = [job.label for job in plan(study).to_prepare.values()]
    assert labels == [f"tokenize the data of math with {name}" for name in tokenizers]
    runs = train(study)
    assert [(run.recipe["vocab_size"], run.result["tokens"]) for run in runs] == [
        (size, tokens) for size in (257, 300) for tokens in (640, 1280)
    ]
    # It is the tokenizer that a study of that corpus alone would have made.
    learnt = runs[-1].recipe["data"]["tokenizer"]
    assert learnt == train(horizon(horizons=[1]), store="alone")[0].recipe["data"]["tokenizer"]
    (alone,) = Path("alone/tokenizers").glob("*/tokenizer.json")
    assert Path("results/store", *alone.parts[1:]).read_bytes() == alone.read_bytes()


def test_token_files_mix_too():
    corpora = {}
    for name, token in (("ones", 1), ("twos", 2)):
        np.full(3000, token, "<u2").tofile(f"{name}.bin")
        corpora[name] = {"tokens": f"{name}.bin", "vocab_size": 5}
    study = horizon(data=None, corpora=corpora, mixes={"m": {"weights": {"ones": 1, "twos": 3}}})
    rows = RunData(prepared(study).runs[0].job).samples.take(0, 40)
    assert np.bincount(rows[:, 0]).tolist() == [0, 10, 30]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"mixes": {"m": {"weights": {"wbe": 1}}}},
            r'm\.weights: no corpus is named "wbe".*web, math',
        ),
        (
            {"mixes": {"m": {"weights": {"web": 1}, "decay_weights": {"x": 1}}}},
            r'mixes\.m\.decay_weights: no corpus is named "x"',
        ),
        (
            {"mixes": {"m": {"weights": {"web": 0, "math": 0}}}},
            r"m\.weights: no corpus has a weight",
        ),
        ({"mixes": {"m": {"weights": {"web": -1}}}}, r"m\.weights\.web: expected greater"),
        ({"data": {"files": str(CORPUS)}}, 'give "data" or "corpora", not both'),
        ({"tokenizer": {"vocab_size": 300}}, "horizon.tokenizer: among several corpora, name the"),
        ({"tokenizer": {"corpus": "wiki"}}, r'tokenizer\.corpus: no corpus is named "wiki"'),
        ({"horizons": {"tokens": [1.5]}}, r"horizons\.tokens\[0\]: expected a whole number"),
        ({"horizons": {"tokens": "1B"}}, r"corpora\.web: the corpus is too small"),
        (
            {
                "mixes": {"m": {"weights": {"web": 1}, "decay_weights": {"math": 1}}},
                "schedule": "cosine",
            },
            r'mixes\.m: "decay_weights" needs the schedule wsd',
        ),
    ],
)
def test_bad_mixes_are_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        plan(mixed(**changes))


def test_tokenizers_need_budgets_in_tokens_and_a_mix_needs_different_texts():
    study = horizon(tokenizers={"bytes": None, "bpe": {"vocab_size": 300}})
    del study["horizon"]["tokenizer"]
    with pytest.raises(InputError, match=r"horizon\.horizons: .* give them in tokens"):
        plan(study)
    corpora = {name: {"files": write_rows(f"{name}.jsonl", ["one text" * 999])} for name in "ab"}
    with pytest.raises(InputError, match='"a" and "b" are the same text'):
        plan(
            mixed({"m": {"weights": {"a": 1, "b": 1}}}, corpora=corpora, tokenizer={"corpus": "a"})
        )
