import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.studies import CHAT, CORPUS, horizon, identities, oom, plan, variants, write
from trunkline.inputs import files
from trunkline.plan import pairs


@pytest.fixture
def fixed_libraries(monkeypatch):
    monkeypatch.setattr(pairs, "versions", lambda names: dict.fromkeys(names, "1.0"))


def test_identities_are_pinned(fixed_libraries):
    """Users' stores are filed under these. They may change only with a numerics version."""
    runs = plan(horizon(horizons=[1]) | variants() | oom()).runs
    assert [run.identity for run in runs] == [
        "afb64552070ceedcf0307975aa636b87810c3c246a10a1e183b52d5bbf6d9c59",
        "df1fe73d3b67e5403722766a43ae9cb67972169f8d1c70da071e118ca6eacc32",
        "106b67823ac4d9c14dcd4b957fcc3f3dc325d3b31735c6bfc0304abb5dee05f1",
    ]
    assert (
        runs[0].job.recipe.trunk
        == "e4701f72931af5a1c2e658c786e5bacf9d67462b72b33e84b2d9fa97cb562fda"
    )


def test_an_identity_is_the_sha256_of_canonical_json():
    run = plan(horizon()).runs[0]
    text = json.dumps(run.job.recipe.plain(), sort_keys=True, separators=(",", ":"))
    assert run.identity == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize(
    "study",
    [
        horizon(grid={"lr": "1e-2"}, horizons=[2.0, "1"], batch_size="4.0"),
        horizon(micro_batch=4, seeds=[42], optimizer={"beta1": 0.9}, precision="fp32"),
        horizon(grid={"lr": None, "beta2": [0.98]}, optimizer={"lr": 0.01}),
        horizon(threads=2, deterministic=True, data={"allow_repeats": True}),
        horizon() | {"store": "elsewhere", "hardware": "h100", "checkpoint_seconds": 1},
    ],
)
def test_spelling_defaults_and_execution_keep_identities(study):
    assert identities(study) == identities(horizon())


def test_moving_and_reordering_the_corpus_keeps_identities():
    Path("more.txt").write_text("More text.")
    shutil.copy(CORPUS, "moved.JSONL")
    first = identities(horizon(data={"files": [str(CORPUS), "more.txt"]}))
    assert identities(horizon(data={"files": ["more.txt", "moved.JSONL"]})) == first


def test_all_that_decides_a_run_changes_its_identity_and_its_trunk():
    shutil.copy(CORPUS, "as text.txt")
    changes = [
        {},
        {"data": {"files": ["as text.txt"]}},
        {"data": {"text_field": "id"}},
        {"data": {"validation_fraction": 0.1}},
        {"tokenizer": {"vocab_size": 301}},
        {"tokenizer": {"sample_bytes": 1000}},
        *({"model": {key: 4}} for key in ("layers", "width", "heads", "ffn_width", "context")),
        *({"optimizer": {k: 0.5}} for k in ("beta1", "beta2", "eps", "weight_decay", "clip")),
        {"schedule": {"warmup_steps": 7}},
        *({key: 2} for key in ("batch_size", "micro_batch", "loss_chunk", "seeds")),
        {"grid": {"lr": 0.02}},
        {"loss": "nll"},
        {"precision": "bf16"},
    ]
    recipes = [plan(horizon(**change)).runs[0].job.recipe for change in changes]
    recipes.append(plan(horizon(), device="cuda").runs[0].job.recipe)
    recipes.append(plan(horizon(deterministic=True), device="cuda").runs[0].job.recipe)
    assert len({r.identity for r in recipes}) == len({r.trunk for r in recipes}) == len(recipes)


def test_horizons_share_a_trunk():
    short, long = (run.job.recipe for run in plan(horizon()).runs)
    assert short.trunk == long.trunk
    assert short.identity != long.identity


def test_a_pair_is_known_by_what_it_runs_on_and_not_by_its_names(request):
    first = identities(oom())
    assert identities(oom(configurations={"other": {"risk_tier": "safe"}})) == first
    others = [
        identities(oom(), hardware="laptop"),
        identities(oom(threads=2)),
        identities(oom({"cap_mib": 33})),
    ]
    request.getfixturevalue("fixed_libraries")
    assert len({found[0] for found in [first, *others, identities(oom())]}) == 5


def test_the_order_of_the_arms_alternates_with_the_seed():
    runs = plan(oom(seeds=[1, 2, 3, 4])).runs
    assert [run.job.recipe.first for run in runs] == ["b", "a", "b", "a"]


def test_a_remembered_digest_is_not_fooled_by_a_restored_time_stamp(monkeypatch):
    monkeypatch.setattr(files, "SETTLED_SECONDS", 0.02)
    path, memory = Path("large.txt").absolute(), Path("digests.json")
    path.write_bytes(b"a" * 2**20)
    time.sleep(0.05)
    first, stamp = files.Digests(memory).of(path), path.stat()
    assert first in memory.read_text()
    path.write_bytes(b"b" * 2**20)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert files.Digests(memory).of(path) == hashlib.sha256(b"b" * 2**20).hexdigest()


def test_planning_imports_nothing_heavy_and_training_needs_no_snakemake():
    write(horizon() | variants({"data": {"files": [str(CHAT)]}}) | oom())
    script = """
import pathlib, sys
# Every job loads all the commands.
import trunkline.cli.main
from trunkline.studies.planner import make_plan, read_study
make_plan(*read_study([pathlib.Path("study.yaml")], {}))
print(sorted({"torch", "pandas", "numpy"} & set(sys.modules)))
import trunkline.train.pretrain
print(sorted({"snakemake", "pandas", "transformers", "torch._dynamo"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n[]\n", done.stderr
