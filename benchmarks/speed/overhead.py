"""What the workflow costs beside training: planning, starting a job, and reporting."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from measuring import RUNS, Result, compare, run_once
from studies import default_sweep, prepared, published_sweep

from trunkline.base import assets
from trunkline.launch.manifests import manifests
from trunkline.spec.jobs import PretrainJob, write_job
from trunkline.studies.planner import make_plan, read_study

SNAKEMAKE = (sys.executable, "-m", "snakemake", "-n", "--cores", "2", "--workflow-profile", "none")
TRUNKLINE = (sys.executable, "-m", "trunkline")
# Ten times the work may take this many times as long, for each unit, and still count as linear.
LINEAR = 1.2
BARE = """
import json
PARENTS = json.load(open("parents.json"))

rule all:
    input: "table.csv"

rule table:
    input: expand("receipts/{identity}", identity=PARENTS)
    output: "table.csv"
    log: "logs/table.log"
    shell: "true"

rule train:
    input: lambda wildcards: PARENTS[wildcards.identity]
    output: touch("receipts/{identity}")
    log: "logs/{identity}.log"
    threads: lambda wildcards: 1
    params: job="jobs/{identity}.json"
    message: "train {wildcards.identity} (log: {log})"
    shell: "true {params.job:q} &> {log:q}"
"""


def dry_runs() -> Iterator[Result]:
    found = {}
    for seeds in (3, 30):
        study = published_sweep(seeds=list(range(seeds)), threads=1)
        runs = prepared(study).runs
        parents = {run.identity: [f"receipts/{run.parent}"] * bool(run.parent) for run in runs}
        Path("parents.json").write_text(json.dumps(parents))
        Path("bare.smk").write_text(BARE)
        target = ("results/tables/horizon_runs.csv", "--configfile", "study.yaml")
        commands = {"ours": ("-s", assets.SNAKEFILE, *target), "bare": ("-s", "bare.smk")}
        times: dict[str, list[float]] = {name: [] for name in commands}
        for name in list(commands) * RUNS:
            times[name].append(run_once([*SNAKEMAKE, *commands[name]], Path())[0])
        yield compare(
            f"snakemake -n at {len(runs):,} runs, over a bare Snakefile", times, 1.3, False
        )
        found[f"{len(runs):,}"] = times["ours"]
    name = "snakemake -n for each run, at 9,900 over 990"
    yield compare(name, dict(reversed(found.items())), LINEAR, False, scale=0.1)


# The job's own program, which stops where its first step would begin.
UNTIL_THE_FIRST_STEP = """
import os, sys, runpy
class Hook:
    def find_spec(self, name, *_):
        if name == "trunkline.train.pretrain":
            sys.modules["trunkline.train.loop"].Trainer.update = lambda *_: os._exit(0)
sys.meta_path.insert(0, Hook())
runpy.run_module("trunkline", run_name="__main__")
"""


def job_start() -> Iterator[Result]:
    write_job(Path("job.json"), prepared(default_sweep()).runs[0].job)
    commands = {
        "job": ("-c", UNTIL_THE_FIRST_STEP, "run", "job.json"),
        # As the job does, it leaves without tidying up.
        "import torch": ("-c", "import os, torch; os._exit(0)"),
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for name in list(commands) * 2 * RUNS:
        times[name].append(run_once([sys.executable, *commands[name]], Path())[0])
    assert not list(Path("results/store").glob("runs/*")), "the job must not have trained"
    yield compare("a job's start to its first step, over import torch", times, 1.5, False)


def _fill_store(seeds: int) -> None:
    """With made-up losses and histories, as long as those of the default study."""
    import numpy as np
    from safetensors.numpy import save_file

    from trunkline.store.entries import new_entry
    from trunkline.store.provenance import provenance
    from trunkline.store.store import HISTORY_FILE, Record

    grid = {"lr": [0.002 * 1.4**n for n in range(5)], "beta2": [0.9, 0.95, 0.98, 0.999]}
    plan, made = prepared(default_sweep(grid=grid, seeds=list(range(seeds)))), provenance("none")
    for number, run in enumerate(plan.runs):
        assert isinstance(run.job, PretrainJob)
        recipe, noise = run.job.recipe, np.random.default_rng(number)
        loss = (
            2 + 3 * recipe.horizon**-0.4 + abs(recipe.optimizer.lr - 0.004) + noise.normal(0, 0.01)
        )
        result = {"status": "completed", "loss": loss, "tokens": recipe.tokens, "start_tokens": 0}
        record = Record(
            run.identity, recipe.plain(), result | {"passes": None, "train_seconds": 1}, made
        )
        curve = (2 + 4 * np.arange(1, recipe.rates.steps + 1) ** -0.2).astype("float32")
        with new_entry(plan.store.run_path(run.identity)) as folder:
            (folder / "record.json").write_text(json.dumps(vars(record)))
            save_file({"loss": curve, "grad_norm": curve}, folder / HISTORY_FILE)
    for part, manifest in manifests(make_plan(*read_study([Path("study.yaml")], {}))).items():
        Path(f"{part}.json").write_text(json.dumps(manifest))


def reporting() -> Iterator[Result]:
    steps = [("tabulate", "horizon.json", "results"), ("analyse", "results")]
    steps += [("draw", name, "results") for name in ("horizon", "horizon_lr", "horizon_curves")]
    steps += [("summarize", "summary.json", "results")]
    folders = {"10,000": (Path("many"), 50), "1,000": (Path("few"), 5)}
    for folder, seeds in folders.values():
        folder.mkdir()
        subprocess.run(
            [sys.executable, __file__, str(seeds)], cwd=folder, check=True, capture_output=True
        )
    times: dict[str, list[float]] = {name: [] for name in folders}
    peaks = []
    for name in list(folders) * RUNS:
        seconds, mib = zip(
            *(run_once([*TRUNKLINE, *s], folders[name][0]) for s in steps), strict=True
        )
        times[name].append(sum(seconds))
        peaks += [max(mib)] * (name == "10,000")
    yield compare(
        "tables and figures for each run, at 10,000 over 1,000", times, LINEAR, False, 0.1
    )
    yield compare(
        "their peak at 10,000, in GiB", {"MiB": peaks, "a GiB": [1024.0] * RUNS}, 1, False
    )


if __name__ == "__main__":
    _fill_store(int(sys.argv[1]))
