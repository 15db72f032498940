"""Kills, warnings, a full disk and damaged files, on real processes."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load

from tests.support.project import RUNS, Project
from tests.support.studies import (
    ROOT,
    command,
    horizon,
    job_file,
    outcome,
    plan,
    prepared,
    train,
    trunkline,
    writable,
)
from trunkline.base import deadline
from trunkline.base.errors import DiskFullError, OutOfTimeError, StalledError
from trunkline.base.progress import REPORT_SECONDS
from trunkline.store.attempts import all_attempts, attempts
from trunkline.store.entries import new_entry, remove_entry
from trunkline.store.states import saved_states

STUDY = ("--configfile", "study.yaml")


def test_kills_at_random_moments_leave_nothing_wrong():
    benchmark = [sys.executable, ROOT / "benchmarks" / "faults.py", "--kills", "15"]
    done = subprocess.run(benchmark, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["kills"] == 15


def held(gate, step, study, ranks=1):
    """A job that has saved a state after each step, up to this one."""
    planned = prepared(study, checkpoint_seconds=0)
    return gate.run_to(step, command("run", job_file(planned.runs[0].job)), ranks), planned


def children(process):
    return list(
        map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
    )


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_two_ranks_match_one_and_survive_a_warning_and_a_dead_rank(gate):
    study = horizon(ranks=2, horizons=[2])
    process, planned = held(gate, 20, study, ranks=2)
    os.kill(children(process)[1], signal.SIGURG)
    gate.open_at(20)
    assert "the job's time is nearly up: saved at step 21" in process.communicate(timeout=120)[0]

    process, _ = held(gate, 40, study, ranks=2)
    ranks = children(process)
    os.kill(ranks[1], signal.SIGKILL)
    gate.open_at(40)
    output = process.communicate(timeout=120)[0]
    assert "continuing from step 21" in output
    assert "rank 1 was killed by signal 9" in output
    assert not Path(f"/proc/{ranks[0]}").exists()

    (resumed,) = train(study)
    assert resumed.result["start_tokens"] == 40 * 64
    assert [a.state for a in attempts(planned.store, resumed.identity)] == [
        "paused",
        "failed",
        "finished",
    ]
    assert outcome(resumed) == outcome(train(study, store="other")[0], "other")


def test_two_ranks_take_the_gradient_of_one():
    records = [train(horizon(horizons=[0.5], ranks=ranks))[0] for ranks in (1, 2)]
    one, two = (load(outcome(record)[3]["history.safetensors"]) for record in records)
    assert two["grad_norm"].tolist() == pytest.approx(one["grad_norm"].tolist(), rel=1e-4)
    assert records[1].result["loss"] == pytest.approx(records[0].result["loss"], abs=1e-5)
    assert records[1].result["validation_tokens"] == records[0].result["validation_tokens"]


def test_a_run_that_is_stopped_after_every_step_still_ends_right(monkeypatch):
    study = horizon(horizons=[0.25], schedule={"decay_percent": 50})
    monkeypatch.setenv(deadline.VARIABLE, "0")
    for step in range(1, 13):
        with pytest.raises(OutOfTimeError, match=f"saved at step {step}$"):
            train(study)
    with pytest.raises(StalledError, match="too short to evaluate"):
        train(study)
    monkeypatch.delenv(deadline.VARIABLE)
    assert outcome(train(study)[0]) == outcome(train(study, store="other")[0], "other")


def test_status_follows_a_job_from_running_to_killed(gate):
    study = horizon(data={"allow_repeats": True}, horizons=[10_000, 20_000])
    process, planned = held(gate, 20, study)
    # A report is then due.
    time.sleep(REPORT_SECONDS)
    gate.close_at(21)
    gate.open_at(20)
    gate.wait_at(21, process)
    running = trunkline("status", *STUDY)
    process.kill()
    process.wait()
    assert running.returncode == 0
    assert "horizon: 0 done, 1 running, 0 failed, 1 waiting" in running.stdout
    assert "/478,750, " in running.stdout
    killed = trunkline("status", *STUDY)
    assert killed.returncode == 1
    assert "killed from outside" in killed.stdout
    assert attempts(planned.store, planned.runs[0].identity)[0].seconds >= 4


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("a small disk can be mounted only by root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(
    "spare_kib", [0, 24, 72], ids=["at the start", "at the fork", "at the result"]
)
def test_a_full_disk_is_named_and_nothing_good_is_lost(small_disk, spare_kib):
    store = str(small_disk / "store")
    (first,) = train(horizon(horizons=[1]), store=store)
    space = os.statvfs(small_disk)
    (filler := small_disk / "filler").write_bytes(
        bytes(space.f_bavail * space.f_frsize - 1024 * spare_kib)
    )
    with pytest.raises(DiskFullError, match=f"^{store}/.*: the disk is full"):
        train(horizon(), store=store)
    assert not list(Path(store).rglob(".tmp-*"))
    assert trunkline("verify", *STUDY, "--config", f"store={store}").returncode == 0
    filler.unlink()
    again, second = train(horizon(), store=store)
    assert again == first
    assert second.result["start_tokens"] == (86 if spare_kib == 72 else 43) * 64
    assert outcome(second, store) == outcome(train(horizon(horizons=[2]))[0])


def test_a_truncated_checkpoint_is_named_and_the_one_before_it_is_used(gate, capsys):
    study = horizon(horizons=[2])
    process, planned = held(gate, 20, study)
    trunk = planned.runs[0].job.recipe.trunk
    process.kill()
    process.wait()
    *_, earlier, latest = saved_states(planned.store, trunk)
    os.truncate(writable(latest.path / "state.safetensors"), 1000)
    assert f"{latest.path}/state.safetensors is damaged" in trunkline("verify", *STUDY).stdout
    (record,) = train(study)
    assert f"{latest.path}/state.safetensors is damaged" in capsys.readouterr().err
    assert record.result["start_tokens"] == earlier.step * 64
    assert outcome(record) == outcome(train(study, store="other")[0], "other")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_loading_a_state_never_runs_code(capsys):
    train(horizon(horizons=[1]))
    (fork,) = Path("results/store/states").glob("*/fork-*")
    remove_entry(fork)
    # With checksums that match, so that the file is really opened.
    with new_entry(fork) as folder:
        (folder / "state.safetensors").write_bytes(pickle.dumps(Trap()))
    (record,) = train(horizon(horizons=[2]))
    assert not Path("sprung").exists()
    assert "is damaged: it is no state" in capsys.readouterr().err
    assert record.result["start_tokens"] == 0


def test_a_damaged_result_stops_the_tables_and_is_mended_by_forget(tmp_path):
    project = Project.create(tmp_path / "project")
    project.set_study(horizon())
    store = project.root / "results/store"
    _, long = train(horizon(), store=str(store))
    os.truncate(record := writable(store / "runs" / long.identity / "record.json"), 100)
    for done in (project.call("snakemake", RUNS), project.call("trunkline", "verify")):
        assert done.returncode == 1
        assert f"{record} is damaged" in done.stdout
        assert f"trunkline forget {long.identity[:12]}" in done.stdout
        assert "Traceback" not in done.stdout
    assert project.call("trunkline", "forget", long.identity[:12]).returncode == 0
    assert len(project.run(RUNS)) == 1
    assert project.table("horizon_runs")["loss"][1] == long.result["loss"]


def test_two_workflows_on_one_store_train_each_recipe_once(tmp_path):
    study = horizon(seeds=[1, 2]) | {"store": str(tmp_path / 'the lab\'s "store"')}
    projects = [Project.create(tmp_path / name) for name in ("one", "two")]
    for project in projects:
        project.set_study(study)
    with ThreadPoolExecutor() as pool:
        assert [
            done.returncode for done in pool.map(lambda p: p.call("snakemake", RUNS), projects)
        ] == [0, 0]
    assert projects[0].table("horizon_runs").equals(projects[1].table("horizon_runs"))
    planned = plan(study)
    trained = [attempt.identity for attempt in all_attempts(planned.store) if attempt.uses]
    assert sorted(trained) == sorted(run.identity for run in planned.runs)
