"""What the workflow costs beside training: planning, starting a job, and reporting."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from measuring import run_once
from ratios import Ratio, Result, measure
from studies import default_sweep, prepared, published_sweep

from trunkline.base import assets
from trunkline.launch.manifests import manifests
from trunkline.spec.jobs import write_job
from trunkline.spec.training_jobs import PretrainJob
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


def _plan_both_ways(seeds: int) -> None:
    """Write the published sweep as a study, and as a bare Snakefile with a job for each run."""
    runs = prepared(published_sweep(seeds=list(range(seeds)), threads=1)).runs
    parents = {run.identity: [f"receipts/{run.parent}"] if run.parent else [] for run in runs}
    Path("parents.json").write_text(json.dumps(parents))
    Path("bare.smk").write_text(BARE)


def dry_runs() -> list[Result]:
    sizes = {"990": 3, "9,900": 30}
    for size, seeds in sizes.items():
        Path(size).mkdir()
        with contextlib.chdir(size):
            _plan_both_ways(seeds)
    target = ("results/tables/horizon_runs.csv", "--configfile", "study.yaml")
    commands = {"ours": ("-s", assets.SNAKEFILE, *target), "bare": ("-s", "bare.smk")}

    def one_round() -> dict[str, float]:
        return {
            f"{name} {size} s": run_once([*SNAKEMAKE, *words], Path(size))[0]
            for size in sizes
            for name, words in commands.items()
        }

    name = "snakemake -n for each run, at 9,900 over 990"
    ratios = [Ratio(name, "ours 9,900 s", "ours 990 s", at_most=LINEAR, scale=0.1)]
    for size in sizes:
        name = f"snakemake -n at {size} runs, over a bare Snakefile"
        ratios.append(Ratio(name, f"ours {size} s", f"bare {size} s", at_most=1.3))
    return measure(one_round, ratios)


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


def job_start() -> list[Result]:
    write_job(Path("job.json"), prepared(default_sweep()).runs[0].job)
    commands = {
        "job s": ("-c", UNTIL_THE_FIRST_STEP, "run", "job.json"),
        # As the job does, it leaves without tidying up.
        "import torch s": ("-c", "import os, torch; os._exit(0)"),
    }

    def one_round() -> dict[str, float]:
        return {
            name: run_once([sys.executable, *words], Path())[0] for name, words in commands.items()
        }

    name = "a job's start to its first step, over import torch"
    results = measure(one_round, [Ratio(name, "job s", "import torch s", at_most=1.5)])
    assert not list(Path("results/store").glob("runs/*")), "the job must not have trained"
    return results


def _fill_store(seeds: int) -> None:
    """Store runs with made-up losses, and histories as long as those of the default study."""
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


def reporting() -> list[Result]:
    steps = [("tabulate", "horizon.json", "results"), ("analyse", "results")]
    steps += [("draw", name, "results") for name in ("horizon", "horizon_lr", "horizon_curves")]
    steps += [("summarize", "summary.json", "results")]
    folders = {"10,000": (Path("many"), 50), "1,000": (Path("few"), 5)}
    for folder, seeds in folders.values():
        folder.mkdir()
        subprocess.run(
            [sys.executable, __file__, str(seeds)], cwd=folder, check=True, capture_output=True
        )

    def one_round() -> dict[str, float]:
        figures = {}
        for size, (folder, _) in folders.items():
            taken = [run_once([*TRUNKLINE, *step], folder) for step in steps]
            figures[f"{size} s"] = sum(seconds for seconds, _ in taken)
            figures[f"{size} MiB"] = max(peak for _, peak in taken)
        return figures

    name = "tables and figures for each run, at 10,000 over 1,000"
    ratios = [
        Ratio(name, "10,000 s", "1,000 s", at_most=LINEAR, scale=0.1),
        Ratio("their peak at 10,000, in GiB", "10,000 MiB", None, at_most=1, scale=1 / 1024),
    ]
    return measure(one_round, ratios)


if __name__ == "__main__":
    _fill_store(int(sys.argv[1]))
