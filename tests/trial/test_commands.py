"""Trials of outside commands, in real processes under real caps."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import checkpoint
from tests.support.starts import until
from tests.support.studies import (
    FIXTURES,
    ROOT,
    command,
    identities,
    job_file,
    plan,
    report,
    train,
    trunkline,
)
from trunkline.base.errors import InputError
from trunkline.spec.load import overlay, read_yaml
from trunkline.studies.oom.tables import settings_of
from trunkline.studies.published.tables import published_tables
from trunkline.trial.failures import Diagnosis, plain
from trunkline.watch.watcher import best_way

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory caps need Linux")


def outside(fault="", base=None, **section):
    if not Path("its trainer.py").exists():
        shutil.copy(FIXTURES / "outside_trainer.py", "its trainer.py")
    words = ["{python}", "its trainer.py", "{release}", "{steps}", "{batch}", fault]
    own = {"command": words, "settings": {"batch": 10}, "cap_mib": 100, "hang_seconds": 1}
    return {"oom": {"base": overlay(own, base or {}), **section}}


def left_behind():
    ours = (p for p in psutil.process_iter(["cmdline", "cwd"]) if p.info["cwd"] == str(Path.cwd()))
    return [p for p in ours if "trainer" in " ".join(p.info["cmdline"] or ())]


@pytest.mark.parametrize("fault", ["", "unmarked"], ids=["marker file", "log patterns"])
def test_pairs_end_in_all_three_ways_with_their_phase(fault):
    sizes = {name: {"settings": {"batch": mib}} for name, mib in (("a", 20), ("b", 70), ("c", 99))}
    patterns = {name: f"^now in {name}$" for name in ("rollout", "actor_update") if fault}
    found = report(outside(fault, {"phases": patterns}, configurations=sizes), "oom")
    kinds = found["oom_pairs"][["release_failure_kind", "resident_failure_kind"]]
    assert kinds.to_numpy().tolist() == [
        ["", ""],
        ["", "actor_update_oom"],
        ["actor_update_oom"] * 2,
    ]
    peaks = found["oom_phases"].query("source_config_id == 'a' and phase == 'actor_update'")
    assert peaks["peak_mib"].diff().iloc[1] == pytest.approx(40, abs=2)
    assert found["oom_arms"]["evidence"].iloc[-1] == "MemoryError"
    assert "rescued 1 of 3 configurations" in found["text"]


def test_an_oom_in_one_process_is_recorded_and_those_that_hang_are_ended():
    (record,) = train(outside("hang", {"settings": {"batch": 99}}))
    assert {arm["status"] for arm in record.result.values()} == {"actor_update_oom"}
    assert left_behind() == []


def test_processes_that_pass_the_cap_together_have_run_out():
    (record,) = train(outside("together", {"settings": {"batch": 50}}))
    assert record.result["a"]["evidence"] == "its processes together passed the cap"


# Each reports running out first, so that only its real end can keep it from being a result.
FAULTS = {
    "timeout_seconds 1": "import time; time.sleep(600)",
    "killed by signal 9": "import os; os.kill(os.getpid(), 9)",
    "an import failed": "import no_such_library",
    "the host ran out": "raise SystemExit('slurmstepd: error: Detected 1 oom_kill event')",
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_no_oom_is_not_cached_and_reruns_both_arms(cause):
    Path("broken").touch()
    note = "import os; open('ran', 'a').write('{release} ')\n"
    fail = f"if os.path.exists('broken'): print('std::bad_alloc'); {FAULTS[cause]}"
    arms = {"release": {"command": ["{python}", "-c", note]}}
    arms["resident"] = {"command": ["{python}", "-c", note + fail]}
    planned = plan({"oom": {"base": {"arms": arms, "cap_mib": 100, "timeout_seconds": 1}}})
    done = trunkline("run", job := job_file(planned.runs[0].job))
    assert (done.returncode, planned.store.identities()) == (3, [])
    assert cause in done.stderr.splitlines()[-1]
    assert done.stderr.endswith("That is no result.\n")
    Path("broken").unlink()
    assert trunkline("run", job).returncode == 0
    assert Path("ran").read_text() == "true false true false "


def test_a_killed_job_takes_the_command_and_its_orphans_along(cold):
    study = outside("hang", {"steps": 10_000})
    job = subprocess.Popen(command("run", job_file(plan(study).runs[0].job)))
    until(lambda: len(left_behind()) == 3)
    job.kill()
    job.wait()
    until(lambda: not left_behind(), 20)


@pytest.mark.parametrize(
    ("device", "log", "code", "status"),
    [
        ("cuda", "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried", 1, "x_oom"),
        (
            "cuda",
            "\x1b[36m(Worker pid=7)\x1b[0m RuntimeError: CUDA Error: out of memory",
            1,
            "x_oom",
        ),
        ("cuda", "torch.OutOfMemoryError: HIP out of memory", 1, "x_oom"),
        ("cuda", "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", 1, "x_oom"),
        ("cuda", "RuntimeError: Triton Error [CUDA]: out of memory", 1, "x_oom"),
        ("cuda", "RuntimeError: CUDA driver error: out of memory", 1, "x_oom"),
        ("cuda", "Cuda failure 2 'out of memory'", -6, "x_oom"),
        ("cuda", "Cuda failure 'out of memory'", 1, "x_oom"),
        ("cuda", "ValueError: No available memory for the cache blocks.", 1, "rollout_init_memory"),
        ("cuda", "(9 GiB) is less than desired GPU memory utilization", 1, "rollout_init_memory"),
        ("cuda", "is larger than the available KV cache memory", 1, "rollout_init_memory"),
        ("cuda", "tokens that can be stored in KV cache (16)", 1, "rollout_init_memory"),
        ("cpu", "RuntimeError: DefaultCPUAllocator: not enough memory", 1, "x_oom"),
        ("cpu", "0: numpy._core._exceptions._ArrayMemoryError: Unable", 1, "x_oom"),
        ("cuda", "CUDA out of memory, so halving the batch", 0, "completed"),
        ("cuda", "RuntimeError: DefaultCPUAllocator: can't allocate memory", 1, None),
        (
            "cpu",
            "ray.exceptions.OutOfMemoryError: killed due to the node running low on memory",
            1,
            None,
        ),
        ("cuda", "CUDA out of memory\nsrun: error: n1: task 0: Out Of Memory", 1, None),
        ("cuda", "CUDA out of memory\nfailed (exitcode: -9) local_rank: 0", 1, None),
        ("cuda", "CUDA out of memory\nValueError: something else\n", 137, None),
        ("cuda", "Cuda failure 1 'invalid argument'", 1, None),
        ("cpu", "ImportError: libtorch.so: std::bad_alloc", 1, None),
        ("cpu", "    except MemoryError:\nKeyError: 1", 1, None),
    ],
)
def test_a_log_is_read_as_the_method_says(device, log, code, status):
    diagnosis = Diagnosis(device)
    for line in log.splitlines():
        diagnosis.read(plain(line), "x")
    assert diagnosis.ending(code).status == status


def test_sources_variables_and_libraries_count_and_time_outs_do_not():
    Path("rewards.txt").write_text("one")
    base = {"sources": "rewards.txt"}
    first, waiting = identities(outside("", base)), plan(outside("", base)).runs[0].job
    assert identities(outside("", base | {"timeout_seconds": 9, "settings": {"idle": 1}})) == first
    others = [identities(outside("", base | {"arms": {"resident": {"env": {"A": 1}}}}))]
    for version in "12":
        (folder := Path(version, "vllm-1.dist-info")).mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        study = outside("", base | {"env": {"PYTHONPATH": version}})
        assert plan(study).runs[0].job.recipe.b.environment.libraries["vllm"] == version
    for name in ("rewards.txt", "its trainer.py"):
        Path(name).write_text("two")
        others.append(identities(outside("", base)))
    assert len({found[0] for found in [first, *others]}) == 4
    done = trunkline("run", job_file(waiting))
    if best_way() == "kernel":
        assert done.returncode == 0, "the job had the planned copies"
    else:
        assert "changed since the study was planned" in done.stderr


def test_words_reach_the_command_as_they_are():
    words = ["$(touch x); `y`", '{"a": 1}', "${HOME}", "{{seed}}", "{text}"]
    code = "import sys; open('words', 'w').write(repr(sys.argv[2:]))"
    base = {"command": ["{python}", "-c", code, "{release}", *words], "cap_mib": 100}
    train({"oom": {"base": base | {"settings": {"text": "{seed} x"}}}})
    assert Path("words").read_text() == repr([*words[:3], "{seed}", "{seed} x"])


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ({"command": "train {relase}"}, r'command: unknown key "relase". Did you mean "release"'),
        ({"command": "train"}, "both arms would run the same command"),
        ({"command": "train 'x"}, "command: cannot be split into words"),
        ({"phases": {"x": "("}}, r'phases.x: "\(" is no regular expression'),
        ({"sources": "gone.py"}, 'sources: "gone.py" does not exist'),
        ({"cap_mib": None}, 'on a CPU, a command needs "cap_mib"'),
    ],
)
def test_a_bad_command_is_refused_at_planning(base, message):
    with pytest.raises(InputError, match=message):
        plan(outside("", base))


def test_the_verl_commands_have_the_published_settings():
    pins = {f"Qwen/Qwen2.5-{size}-Instruct@main": "0" * 40 for size in ("1.5B", "3B")}
    Path("trunkline.lock").write_text(json.dumps(pins))
    for name in ("gsm8k", "math"):
        Path("data", name).mkdir(parents=True)
        Path("data", name, "train.parquet").write_text(name)
    runs = plan(read_yaml(ROOT / "config/examples/verl.yaml")).runs
    for run, name in zip(runs, published_tables()["oom_pairs"]["source_config_id"], strict=True):
        ours, theirs = dict(run.job.recipe.a.settings), settings_of(name)
        assert (ours.pop("model"), ours.pop("dataset")) == (theirs["model.hub"], name.split("|")[2])
        job = run.job
        assert int(ours.pop("cpus")) == job.ranks * job.threads
        assert job.recipe.a.command[:3] == ["env", "-u", "ROCR_VISIBLE_DEVICES"]
        assert [model.hub for model in job.hub_models] == [theirs["model.hub"]]
        assert (ours.pop("param_offload") == "true") == theirs["param_offload"]
        assert {key: float(value) for key, value in ours.items()} == {k: theirs[k] for k in ours}
        assert len(ours) == 9


def test_the_trl_example_runs_and_release_saves_its_cache():
    shutil.copytree(ROOT / "config", "config")
    settings = {"model": str(checkpoint("model")), "cache_tokens": 20_000}
    study = overlay(
        read_yaml(ROOT / "config/examples/trl.yaml"), {"oom": {"base": {"settings": settings}}}
    )
    (record,) = train(study)
    release, resident = (record.result[arm]["peaks_mib"] for arm in "ab")
    assert list(release) == ["initializing", "rollout", "reference_logprob", "actor_update", "idle"]
    cache_mib = 8 * 20_000 * 2 * 2 * 8 * 4 / 2**20
    assert resident["idle"] - release["idle"] == pytest.approx(cache_mib, abs=6)
