"""Train a whole grid with the default study's model, and replay both policies on its losses."""

import contextlib
import io
import multiprocessing
import os
import tempfile
from pathlib import Path

from trunkline.analysis.replay import replays, report
from trunkline.base import assets
from trunkline.importing.foreign import read_foreign
from trunkline.importing.recorded import Choice, recorded_runs
from trunkline.spec.jobs import Job, write_job
from trunkline.studies.horizon.tables import runs_table
from trunkline.studies.planner import make_plan, read_study
from trunkline.tables.csvfile import write_table
from trunkline.worker.runner import run_job

SWEEP = {
    "methods": ["sync"],
    "horizons": [3, 6, 12, 24],
    "grid": {"lr": [0.002, 0.004, 0.008, 0.016, 0.032], "beta1": [0.8, 0.9], "beta2": [0.9, 0.99]},
    "seeds": [42, 43, 44],
}


def carry_out(job: Job) -> None:
    path = Path(f"{job.identity}.json")
    write_job(path, job)
    with contextlib.redirect_stdout(io.StringIO()):
        run_job(path)


def train(table: Path) -> None:
    changes = {"horizon": SWEEP, "variants": None, "oom": None}
    plan = make_plan(*read_study([assets.DEFAULT_STUDY], changes))
    # Without Snakemake, which would start Python for each of these short runs.
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        pool.map(carry_out, plan.to_prepare.values())
        pool.map(carry_out, [run.job for run in plan.runs], chunksize=len(SWEEP["horizons"]))
    runs = [(plan.store.read(key), names) for key, names in plan.sections["horizon"].rows]
    write_table(runs_table(runs), table)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        table = Path("runs.csv")
        train(table)
        recorded = recorded_runs(read_foreign(table), Choice())
    spread = recorded.runs.groupby(["tokens", *recorded.tuned])["loss"].std().median()
    print(f"{len(recorded.runs)} runs, with a median sd between seeds of {spread:.4f}")
    for policy, seed in [("lr_ceiling", None), *(("race", str(seed)) for seed in SWEEP["seeds"])]:
        found = report(recorded, replays(recorded, policy, seed))
        regrets = " ".join(f"{pick['regret']:.4f}" for pick in found["horizons"])
        saving = found["tokens_recorded"] / found["tokens"]
        print(f"{policy:10} first seed {seed}: {saving:.1f}x, regret by horizon {regrets}")


if __name__ == "__main__":
    main()
