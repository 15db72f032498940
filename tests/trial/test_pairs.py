"""Pairs in real processes, under real caps."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import checkpoint
from tests.support.studies import (
    command,
    grpo_arm,
    job_file,
    oom,
    plan,
    train,
    trunkline,
    with_problems,
)
from trunkline.plan.kind import Stored
from trunkline.studies.oom.tables import PHASES, oom_tables

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory caps need Linux")

SIZED = {
    "model": {"layers": 2, "width": 128, "heads": 4, "ffn_width": 352},
    "response_length": 32,
    "cap_mib": 48,
}


def pair(**base):
    study = oom(SIZED | base)
    (record,) = train(study)
    return (
        record.result["a"],
        record.result["b"],
        oom_tables(Stored(runs=[(record, plan(study).sections["oom"].rows[0][1])])),
    )


def test_both_arms_give_the_same_weights_and_release_saves_the_pool():
    release, resident, tables = pair(actor_micro_batch=2)
    assert release["status"] == resident["status"] == "completed"
    assert min(release["grad_norms"]) > 0
    assert release["weights_sha256"] == resident["weights_sha256"]
    assert tuple(release["peaks_mib"]) == tuple(resident["peaks_mib"]) == PHASES
    # The engine's share is half of the cap.
    saved = {phase: resident["peaks_mib"][phase] - release["peaks_mib"][phase] for phase in PHASES}
    assert saved["actor_update"] == pytest.approx(24, abs=3)
    assert saved["initializing"] == pytest.approx(0, abs=1)
    assert tables["oom_pairs"]["both_success"].item() == 1


def test_an_arm_that_runs_out_is_a_result_with_its_phase():
    release, resident, tables = pair(actor_micro_batch=32)
    assert (release["status"], resident["status"]) == ("completed", "actor_update_oom")
    assert resident["failed_step"] == 1
    assert resident["peaks_mib"]["actor_update"] == pytest.approx(48, abs=3)
    assert tables["oom_pairs"]["release_rescues_failure"].item() == 1
    assert tables["oom_pairs"]["resident_minus_release_peak_mib"].isna().all()
    assert list(tables["oom_phases"].query("ran_out")["phase"]) == ["actor_update"]


@pytest.mark.parametrize(
    ("fraction", "status"), [(0.02, "rollout_init_memory"), (0.99, "initializing_oom")]
)
def test_an_engine_that_cannot_start_fails_in_both_arms(fraction, status):
    release, resident, _ = pair(engine_fraction=fraction)
    assert release["status"] == resident["status"] == status


SHARDED = SIZED | {"model": SIZED["model"] | {"architecture": "qwen2"}, "ranks": 2, "cap_mib": 64}


def test_on_two_ranks_offload_saves_what_it_moves_and_changes_no_weight():
    moved = {"param_offload": True, "optimizer_offload": True}
    model = SHARDED["model"] | {"width": 256, "ffn_width": 704}
    base = SHARDED | {"model": model, "cap_mib": 128, "actor_micro_batch": 4}
    (record,) = train(oom(base | {"arms": {"release": moved}}))
    release, resident = record.result["a"], record.result["b"]
    assert min(release["grad_norms"]) > 0
    assert release["weights_sha256"] == resident["weights_sha256"]
    # A rank has half of the policy, of the reference, and of two moments.
    shards = 4 * (2 * (4 * 256**2 + 3 * 256 * 704) * 4 / 2) / 2**20
    assert resident["peaks_mib"]["idle"] - release["peaks_mib"]["idle"] == pytest.approx(
        shards, abs=2
    )


def test_an_oom_on_one_rank_of_two_is_recorded_and_leaves_no_process(cold):
    study = with_problems(checkpoint("model", max_position_embeddings=8192), lora={}, ranks=2)
    rows = [{"question": "?" * length, "answer": 1} for length in (1, 5000)]
    Path("problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study["oom"]["base"] |= {
        "prompts": 2,
        "prompt_length": 7000,
        "cap_mib": 32,
        "engine_fraction": 0.1,
    }
    (record,) = train(study)
    assert psutil.Process().children(recursive=True) == []
    long_first = len(grpo_arm(study).task.posed(2, 42, 0)[0][0]) > 1000
    for arm in record.result.values():
        assert arm["status"] in ("reference_logprob_oom", "actor_update_oom")
        assert arm["failed_rank"] == (0 if long_first else 1)


def started_arm():
    planned = plan(oom({"steps": 100_000}))
    job = subprocess.Popen(
        command("run", job_file(planned.runs[0].job)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert any(" step " in line for line in job.stdout)
    (host,) = psutil.Process(job.pid).children()
    return job, host.children()[0].pid, planned.store


def test_a_killed_arm_is_no_result(cold):
    job, arm, store = started_arm()
    os.kill(arm, signal.SIGKILL)
    assert "arm a was killed by signal 9" in job.communicate(timeout=60)[0]
    assert job.returncode == 3
    assert store.identities() == []


def test_an_arm_ends_with_its_job(cold):
    job, arm, _ = started_arm()
    job.kill()
    job.wait()

    def running():
        try:
            return "zombie" not in Path(f"/proc/{arm}/status").read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 30
    while running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running()


def test_a_pair_planned_for_other_libraries_is_refused():
    job = plan(oom()).runs[0].job
    other = job.recipe.model_copy(update={"libraries": {"torch": "0.1"}})
    done = trunkline("run", job_file(job.model_copy(update={"recipe": other})))
    assert done.returncode == 2
    assert "planned for {'torch': '0.1'}" in done.stderr
