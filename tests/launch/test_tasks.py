"""How a plan becomes cluster jobs. No cluster is needed for these."""

import json
from pathlib import Path

import pytest

from tests.support.corpora import mixed, sums, write_rows
from tests.support.studies import ROOT, horizon, job_file, oom, plan, prepared, trunkline, variants
from trunkline.base.errors import InputError
from trunkline.launch.resources import parse_minutes, resources
from trunkline.launch.site import Site, load_site
from trunkline.launch.tasks import Tasks
from trunkline.store.rates import save_rate


def tasks(study, **site):
    return list(Tasks(plan(study), Site(**site)).by_identity.values())


def test_the_shipped_site_file_holds_the_defaults():
    assert load_site(ROOT / "profiles/slurm/site.yaml").plain() == Site().plain()
    Path("site.yaml").write_text("partiton: gpu\n")
    with pytest.raises(
        InputError, match=r'site\.yaml: unknown key "partiton"\. Did you mean "partition"'
    ):
        load_site(Path("site.yaml"))


@pytest.mark.parametrize(
    ("size", "counts", "waits"),
    [(1, [1] * 9, 6), (2, [2, 1] * 3, 3), (4, [3, 3, 3], 0), (7, [6, 3], 0)],
)
def test_bundles_hold_every_run_once_and_trunks_never_wait_on_each_other(size, counts, waits):
    prepare, pilot, *training = tasks(
        horizon(horizons=[1, 2, 3], seeds=[1, 2, 3]), runs_per_job=size
    )
    assert (prepare.purpose, pilot.purpose, pilot.after) == ("prepare", "pilot", [prepare])
    assert [len(task.jobs) for task in training] == counts
    assert len({job.identity for task in training for job in task.jobs}) == 9
    assert all(pilot in task.after for task in training)
    assert sum(other.purpose == "train" for task in training for other in task.after) == waits


def test_items_and_a_tokenizers_corpus_are_fetched_and_training_waits_for_the_checks():
    hub = {"hub": "some/data", "revision": "a" * 40}
    corpora = {"web": hub, "math": {"files": write_rows("math.jsonl", sums(150))}}
    study = mixed({"math": {"weights": {"math": 1}}}, corpora=corpora, horizons=[1])
    found = tasks(study | {"evaluations": {"e": hub}, "device": "cuda"}, pilot=False)
    teacher, prepare, items, check, training = found
    assert [task.purpose for task in found] == ["fetch", "prepare", "fetch", "prepare", "train"]
    assert (prepare.after, check.after) == ([teacher], [prepare, items])
    assert training.after == [check, prepare, items]
    assert [type(job).__name__ for job in training.jobs] == ["PretrainJob", "ScoringJob"]


def test_what_comes_from_the_hub_is_fetched_first():
    model = {"hub": "some/model", "revision": "a" * 40}
    tokenizer, prepare, weights, pair = tasks(variants({"model": model, "tokenizer": None}))
    assert [tokenizer.purpose, weights.purpose] == ["fetch", "fetch"]
    assert (prepare.after, pair.after) == ([tokenizer], [prepare, weights])


def test_run_time_follows_the_measured_rate_and_the_sites_limit():
    planned, site = plan(horizon(horizons=[1])), Site(pilot=False, max_minutes=600)
    (task,) = Tasks(planned, site).training["horizon"]
    hour = {"tokens_per_second": 48 * 64 / 3000, "evaluation_seconds": 600}
    save_rate(planned.store, task.jobs[0].rate_key, hour | {"memory_mb": 5000, "source": ""})
    asked = [resources(task, planned, site, attempt, False) for attempt in (1, 2, 4)]
    assert [job["runtime"] for job in asked] == [95, 190, 600]
    assert [job["mem_mb"] for job in asked[:2]] == [7000, 10_500]


def test_ranks_spread_evenly_over_nodes():
    planned = plan(horizon(ranks=8, batch_size=8), device="cuda")
    site = Site(gpu_type="a100")
    task = Tasks(planned, site).training["horizon"][0]
    asked = resources(task, planned, site, 1, False)
    assert (asked["nodes"], asked["tasks"], asked["gres"]) == (2, 2, "gpu:a100:4")
    with pytest.raises(InputError, match="8 ranks do not divide evenly over 3 nodes"):
        resources(task, planned, Site(gpus_per_node=3), 1, False)


@pytest.mark.parametrize(
    ("text", "minutes"), [("1:00", 1), ("4:30:00", 270), ("2-12:00:00", 3600), ("infinite", None)]
)
def test_slurms_time_limits_are_read(text, minutes):
    assert parse_minutes(text) == minutes


def test_a_bad_run_in_a_bundle_is_reported_once_and_holds_up_no_other():
    planned = prepared(horizon(horizons=[1]) | oom({"cap_mib": 2**40}))
    files = [job_file(run.job).name for run in reversed(planned.runs)]
    task = {"jobs": files, "warning_seconds": 120, "resources": {"nodes": 1}}
    Path("task.json").write_text(json.dumps(task))
    assert trunkline("task", "task.json", "receipt", 60).returncode == 0
    assert Path("receipt").read_text().count("\n") == 1
    assert planned.store.identities() == [planned.runs[0].identity]


def test_runs_with_different_ranks_share_no_job():
    changes = {"a": {}, "b": {"packing": True}, "c": {"ranks": 2}, "d": {"ranks": 2, "ulysses": 2}}
    planned = plan(variants(changes=changes))
    jobs = Tasks(planned, Site(runs_per_job=4)).training["variants"]
    assert [[job.ranks for job in task.jobs] for task in jobs] == [[1, 1], [2, 2]]
