"""A variant's arms in real processes: wrong ones, capped ones, and ones with their own Python."""

import json
import math
import site
import sys
import venv
from pathlib import Path

import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.support.studies import identities, job_file, plan, prepared, report, variants
from trunkline.base.errors import InputError
from trunkline.inputs import interpreters
from trunkline.studies.variants.tables import COLUMNS, by_variant
from trunkline.trial.launcher import launching
from trunkline.trial.searches import last_true
from trunkline.worker.runner import run_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory caps need Linux")


def tables(study):
    return report(study, "variants")


def test_a_mean_of_micro_batch_means_differs():
    found = tables(
        variants({"accumulation": 3}, arms={"a": {}, "b": {"mean_over": "micro_batches"}})
    )
    (pair,) = found["variants"].to_dict("records")
    assert (pair["verdict"], pair["arm_b"]) == ("differs", "mean_over=micro_batches")
    assert pair["first_gradient_gap"] > 0.01
    assert f"{pair['rows_cut_a']} of 48 rows were cut" in found["text"]
    assert found["variants_steps"].drop(columns="power_watts").notna().all(axis=None)


def test_one_rank_of_two_runs_out_at_the_step_with_the_long_row_and_none_is_left(cold):
    rows = [{"prompt": f"{n}", "completion": "word " * (2000 if n == 5 else 2)} for n in range(12)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    base = {"data": {"files": "rows.jsonl"}, "tokenizer": None, "batch_size": 1, "steps": 6}
    base |= {"max_length": 4096, "attention": "math", "ranks": 2, "parallel": "fsdp2"}
    study = variants(base, arms={"a": {"cap_mib": 40}, "b": {"cap_mib": 40, "attention": "flash"}})
    found = tables(study)
    assert psutil.Process().children(recursive=True) == []
    (pair,), logged = found["variants"].to_dict("records"), found["variants_steps"]
    (long_step,) = logged.query("arm == 'b' and tokens > 4000")["step"]
    assert long_step > 1
    assert (pair["status_a"], pair["failed_step_a"], pair["steps_a"]) == (
        "oom",
        long_step,
        long_step - 1,
    )
    assert (pair["status_b"], pair["verdict"]) == ("completed", "incomplete")
    assert pair["peak_mib_b"] < 40
    assert f"a: out of memory at step {long_step}" in found["text"]


def test_the_longest_length_is_that_of_trying_every_one():
    base = {"tokenizer": {"vocab_size": 400}, "batch_size": 16, "gradient_checkpointing": True}
    study = variants(base, longest={"cap_mib": 24, "step": 64, "up_to": 512})
    job = prepared(study).runs[1].job
    run_job(job_file(job))
    found = plan(study).store.read(job.identity).result
    with launching(job, Path(), 1) as launcher:
        for arm, recipe in job.arms.items():
            lengths = range(64, 513, 64)
            trials = (
                launcher.run(arm, recipe.model_copy(update={"max_length": n})) for n in lengths
            )
            fits = [trial["status"] == "completed" for trial in trials]
            assert fits == [length <= found[arm]["longest"] for length in lengths]
    assert 0 < found["a"]["longest"] < found["b"]["longest"]
    assert found["a"]["limited_by"] == "memory"


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 300), st.integers(1, 300))
def test_a_search_tries_both_sides_of_its_answer_and_little_else(boundary, most):
    tried = []
    found = last_true(lambda n: tried.append(n) or n <= boundary, lambda: most)
    assert found == min(boundary, most)
    assert {found, found + 1} - {0, most + 1} <= set(tried)
    assert len(tried) == len(set(tried)) <= 2 * most.bit_length()


def install(environment, version):
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "marker-1.dist-info").mkdir(exist_ok=True)
    (packages / "marker-1.dist-info/METADATA").write_text(f"Name: marker\nVersion: {version}\n")
    interpreters._ask_once.cache_clear()
    return packages


def test_an_arm_runs_in_its_own_interpreter_whose_libraries_and_variables_count():
    venv.create(own := Path("its own").absolute(), symlinks=True)
    note = (
        "import os, sys; open(os.environ['NOTE'], 'a').write(' '.join(sys.orig_argv[1:3]) + '\\n')"
    )
    lines = [*site.getsitepackages(), str(Path(pd.__file__).parents[1]), note]
    (install(own, "1") / "others.pth").write_text("\n".join(lines))

    def study(**change):
        b = {"python": "its own/bin/python", "env": {"NOTE": "ran.txt"}, "libraries": "marker"}
        return variants(arms={"a": {}, "b": b | change})

    (pair,) = tables(study())["variants"].to_dict("records")
    assert (pair["verdict"], pair["max_loss_gap"]) == ("agrees", 0)
    assert "marker 1" in pair["note"]
    assert "-m trunkline.trial." in Path("ran.txt").read_text()

    first, waiting = identities(study()), prepared(study(steps=3)).runs[0].job
    Path("link").symlink_to(own)
    assert identities(study(python="link/bin/python")) == first
    assert identities(study(env={"NOTE": "other.txt"})) != first
    install(own, "2")
    assert identities(study()) != first
    with pytest.raises(InputError, match=r"planned for .*'marker': '1'.* has .*'marker': '2'"):
        run_job(job_file(waiting))


def test_intervals_over_seeds_are_scipys_paired_ones():
    a, b = [10.0, 12.0, 11.0, 13.0], [6.0, 6.5, 7.0, 8.0]
    rows = [
        {"peak_ratio": y / x, "time_ratio": 1.0, "final_loss_gap": y - x, "verdict": "agrees"}
        | {"status_a": "completed", "status_b": "completed"}
        for x, y in zip(a, b, strict=True)
    ]
    rows.append({"status_a": "oom", "status_b": "completed", "verdict": "incomplete"})
    (found,) = by_variant(pd.DataFrame(rows, columns=COLUMNS).assign(variant="x")).to_dict(
        "records"
    )
    assert (found["pairs"], found["finished"], found["verdict"]) == (5, 4, "incomplete")
    gap = stats.ttest_rel(b, a).confidence_interval()
    assert (found["final_loss_gap_low"], found["final_loss_gap_high"]) == pytest.approx(gap)
    ratio = stats.ttest_rel(*([math.log(x) for x in side] for side in (b, a))).confidence_interval()
    assert [found["peak_ratio_low"], found["peak_ratio_high"]] == pytest.approx(
        list(map(math.exp, ratio))
    )
