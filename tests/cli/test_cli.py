import pytest

from tests.support import studies
from tests.support.studies import horizon, identities, oom, train, trunkline, write

STUDY = ("--configfile", "study.yaml")


def as_json(*arguments):
    return studies.as_json(*arguments, *STUDY)


def test_plan_counts_only_what_is_left_to_train():
    train(horizon(horizons=[1]))
    write(horizon() | oom())
    plan = as_json("plan")
    # 48 and 96 steps of 64 tokens, and the first forks at step 43.
    left = {"tokens_to_train": (96 - 43) * 64, "tokens_from_scratch": (48 + 96) * 64}
    assert plan["horizon"].items() >= ({"runs": 2, "cached": 1} | left).items()
    assert plan["oom"]["runs"] == 1
    assert as_json("plan", "--config", "horizon={seeds: [1, 2, 42]}")["horizon"]["runs"] == 6
    listed = trunkline("plan", "--runs", *STUDY).stdout
    assert "cached  horizon  sync horizon=1 lr=0.01 seed=42" in listed
    assert "3,392" in listed


def test_show_and_diff_know_stored_and_planned_runs():
    (record,) = train(horizon(horizons=[1]))
    (planned,) = identities(horizon(horizons=[1], grid={"lr": [0.02]}))
    assert as_json("show", record.identity[:6])["result"] == record.result
    assert as_json("show", planned)["result"] is None
    assert str(record.result["loss"]) in trunkline("show", record.identity, *STUDY).stdout
    assert (
        trunkline("diff", record.identity, planned, *STUDY).stdout == "optimizer.lr: 0.01 -> 0.02\n"
    )
    assert as_json("diff", planned, planned)["differences"] == []


def test_a_name_prints_in_any_locale(monkeypatch):
    write(oom(configurations={"größer": {}}))
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"gr\xf6\xdfer seed=42" in trunkline("plan", "--runs", *STUDY).stdout


def test_forget_drops_the_run_and_its_trunk():
    short, long = train(horizon())
    assert as_json("forget", long.identity[:8]) == {"forgotten": [long.identity]}
    again = train(horizon())
    assert again[0] == short
    assert again[1].result["start_tokens"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "--configfile", "absent.yaml"], "absent.yaml: cannot be read"),
        (["plan", "--config", "seeds"], '--config: expected KEY=VALUE, not "seeds"'),
        (["plan", "--config", "devise=cpu"], 'with --config: unknown key "devise"'),
        (["show", "../x"], 'no run "../x"'),
        (["forget", ""], "Give more of it"),
    ],
)
def test_bad_input_exits_2_with_one_line(arguments, message):
    done = trunkline(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
