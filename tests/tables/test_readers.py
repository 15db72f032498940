"""Whatever a reader is given, it ends in a result or in an error that names the file."""

import contextlib
import io
import json
import os
import sqlite3
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.tensorboard import SummaryWriter

from tests.support.studies import ROOT, horizon, identities, plan
from tests.tables.test_logs import SAMPLES
from trunkline.base.errors import InputError
from trunkline.importing.foreign import read_foreign
from trunkline.importing.logs.read import read_logs
from trunkline.importing.logs.tidy import csv_parts, drawn_curves
from trunkline.importing.recorded import Choice, recorded_runs
from trunkline.importing.recorded_pairs import recorded_pairs
from trunkline.report.audit import audit, overview
from trunkline.spec.load import parse_yaml
from trunkline.studies.oom.words import pair_blocks
from trunkline.studies.planner import read_study

EXAMPLES = int(os.environ.get("TRUNKLINE_EXAMPLES", 300))
quick = settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
SWEEP = pd.DataFrame(
    {"method": ["=1+1", "a; b"], "tokens": [408_027_136, 1.2e9], "loss": [3.5, 3.25]}
)
PIECES = [
    *(
        b",",
        b";",
        b"|",
        b"\n",
        b"\r",
        b'"',
        b"\0",
        b"\xff",
        b"{",
        b"[",
        b"]",
        b"}",
        b" ",
        b"-",
        b".",
    ),
    *(b"nan", b"inf", b"1e999", b"9" * 30, b"null", b"step", b"loss", b"\\ud800", b"slurmstepd: "),
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from([b"", *PIECES])), max_size=4
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 20)
    | st.floats()
    | st.sampled_from(["", "NaN", "a", "1,000"]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(
            st.sampled_from(
                [
                    "log_history",
                    "loss_curve",
                    "step",
                    "loss",
                    "name",
                    "last_step",
                    "tokens",
                    "steps",
                    "max_steps",
                    "value",
                    "metric",
                    "eval_loss",
                    "seed",
                ]
            ),
            inner,
            max_size=5,
        )
    ),
    max_leaves=12,
)


def as_log(path):
    runs = read_logs([path])
    "".join(csv_parts(runs)).encode()
    return audit(runs), list(map(overview, runs)), drawn_curves(runs)


READERS = (
    as_log,
    lambda path: recorded_runs(read_foreign(path), Choice()),
    lambda path: list(pair_blocks(recorded_pairs(read_foreign(path), None, None, []))),
)


def check(content):
    (path := Path("given")).write_bytes(content)
    for reader in READERS:
        try:
            reader(path)
        except InputError as error:
            assert str(error).startswith("given: ")


def edited(content, edits):
    for share, length, piece in edits:
        at = int(share * len(content))
        content = content[:at] + piece + content[at + length :]
    return content


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("samples")):
        SWEEP.to_parquet("a.parquet")
        SWEEP.to_excel("a.xlsx")
        SWEEP.to_csv("a.csv")
        with SummaryWriter(".") as writer:
            writer.add_scalar("loss", 1.0, 1)
        with contextlib.closing(sqlite3.connect("a.db")) as database, database:
            database.execute("pragma page_size = 512")
            database.execute(
                """create table metrics as select 'r' run_name, 1 step, '{"loss": 1}' metrics"""
            )
        paths = [
            *Path().iterdir(),
            *(ROOT / "resources/published" / n for n in ("oom_pairs.csv", "train_stats.json")),
        ]
        binary = [path.read_bytes() for path in sorted(paths, key=lambda path: path.name)]
    return binary + [
        text.encode()[-900:] if isinstance(text, str) else text for text in SAMPLES.values()
    ]


@quick
@given(st.integers(0, 999), EDITS)
def test_a_damaged_file_of_any_format(samples, number, edits):
    check(edited(samples[number % len(samples)], edits))


@quick
@given(st.lists(JSON, min_size=1, max_size=3))
def test_any_json(values):
    check("\n".join(map(json.dumps, values)).encode())


@quick
@given(EDITS)
def test_a_damaged_study_file(edits):
    Path("study.yaml").write_bytes(edited((ROOT / "config/examples/verl.yaml").read_bytes(), edits))
    try:
        assert read_study([Path("study.yaml")], {})
    except InputError as error:
        assert str(error).startswith("study.yaml: ")


def saved_by_excel():
    book = openpyxl.Workbook()
    for row in (
        ["Our sweep", "March"],
        [],
        list(SWEEP),
        *SWEEP.to_numpy().tolist(),
        [],
        ["Checked"],
    ):
        book.active.append(row)
    book.active["A4"].data_type = "s"
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        saved_by_excel(),
        SWEEP.to_parquet(),
        json.dumps({"runs": SWEEP.to_dict("records"), "version": 1}).encode(),
        b"Raw\n2 kB\n" + SWEEP.to_json(orient="records", indent=1).encode() + b"\nFooter",
        b'Sweep, exported 2026\n\nMethod,TOKENS,Loss\n=1+1,"408,027,136",3.5\n,,\na; b,1.2B,3.25\n',
        'method;tokens;loss\r\n=1+1;408.027.136;3,5\r\n"a; b";1,2B;3,25\r\n'.encode("utf-16"),
        "group\tD\tL\n=1+1\t408\u202f027\u202f136\t3.5\na; b\t1200M\t3.25\nTotal\t1\t1".encode(),
    ],
    ids=["xlsx", "parquet", "wrapped", "pasted", "titled", "German", "totalled"],
)
def test_a_table_as_people_save_it_gives_the_clean_result(content):
    Path("given").write_bytes(content)
    runs = recorded_runs(read_foreign(Path("given")), Choice()).runs
    assert runs[["group", "tokens", "loss"]].to_numpy().tolist() == SWEEP.to_numpy().tolist()


def test_one_broken_cell_among_a_settings_numbers_is_named(capsys):
    Path("t.csv").write_text("lr,loss\n#REF!,3\n" + "1e-3,3\n" * 20)
    assert set(read_foreign(Path("t.csv")).labels("lr")) == {"#REF!", "1e-3"}
    assert 'line 2: "lr": "#REF!" is no number' in capsys.readouterr().err


def test_a_study_may_write_an_amount_as_people_do():
    found = [
        identities(horizon(evaluation_tokens=n)) for n in (1_200_000, "1.2M", "1,200,000", "1200 k")
    ]
    assert found == [found[0]] * 4
    with pytest.raises(InputError, match="the comma could mean two things"):
        plan(horizon(evaluation_tokens="1,200M"))
    with pytest.raises(InputError, match="a comma ends a number"):
        plan("horizon: {evaluation_tokens: 408,027,136}")


@pytest.mark.parametrize(
    "text",
    [
        "a: &a [*a]",
        "a: " + "[" * 40 + "]" * 40,
        "a0: &a0 {k: v}\n"
        + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
    ],
    ids=["a loop", "deep", "doubling"],
)
def test_a_study_that_would_never_end_is_refused(text):
    with pytest.raises(InputError, match="the limits are 100,000 values, nested 30 deep"):
        parse_yaml(text, "study.yaml")
