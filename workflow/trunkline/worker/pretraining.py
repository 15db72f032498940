"""Carrying out a pretraining job: with a user's trainer, on several ranks, or in this process.

A trunk that has diverged once gives the runs that fork later their result without any training.
"""

import json
import shutil
from pathlib import Path

from trunkline.base.errors import RanOutError
from trunkline.base.processes import empty_mailbox, module_command
from trunkline.base.progress import say
from trunkline.base.spawn import RENDEZVOUS, Spawn
from trunkline.base.startup import large_module, release_memory
from trunkline.live import points
from trunkline.live.following import following
from trunkline.spec.jobs import write_job
from trunkline.spec.training_jobs import PretrainJob
from trunkline.store.entries import check_entry
from trunkline.store.query import trunk_divergence
from trunkline.store.store import HISTORY_FILE, Store
from trunkline.worker.runners import RunRunner


class PretrainRunner(RunRunner[PretrainJob]):
    def _diverged_on_trunk(self) -> bool:
        return not self.job.pilot and trunk_divergence(self.store, self.job.shorter) is not None

    def last_step(self) -> int:
        return 0 if self._diverged_on_trunk() else super().last_step()

    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        if self._diverged_on_trunk():
            _inherit_divergence(self.job)
        elif self.job.recipe.trainer:
            from trunkline.worker.trainer_command import run_command

            run_command(self.job, folder)
        else:
            _pretrain(self.job, job_file, folder, nodes)


def _inherit_divergence(job: PretrainJob) -> None:
    """Store what training would give: the same steps as the shorter run, to the same end."""
    from trunkline.data.run_data import RunData

    assert job.shorter
    store, recipe = Store(job.store), job.recipe
    shorter = store.read(job.shorter)
    step = shorter.result["diverged_at"]
    # The shorter run may have read other corpora in its decay.
    outcome = {key: value for key, value in shorter.result.items() if key != "corpus_passes"}
    result = outcome | RunData(job).counts(step) | {"train_seconds": 0.0, "evaluation_seconds": 0.0}
    check_entry(store.run_path(job.shorter))
    last = shorter.provenance.copy()
    earlier = last.pop("earlier", [])
    last["step"] = step
    origins = last["device_name"], [*earlier, last]
    with store.new_run(job.identity, recipe.plain(), result, *origins) as folder:
        shutil.copyfile(store.run_path(job.shorter) / HISTORY_FILE, folder / HISTORY_FILE)
    say(f"its trunk diverged at step {step}")


def _pretrain(job: PretrainJob, job_file: Path, folder: Path, nodes: int) -> None:
    """Train a sweep's run. If a card runs out of memory, all ranks start again with fewer rows."""
    if job.hub_models:
        from trunkline.data.fetch import fetch_models

        fetch_models(job)
    if job.recipe.made_from:
        from trunkline.trial.starts import start_folder

        job = job.model_copy(update={"start_folder": start_folder(job, folder.absolute())})
        job_file = folder / "job.json"
        write_job(job_file, job)
    while True:
        try:
            with following(job, job.label, job.identity, job.recipe.plain(), folder / points.FILE):
                _start_ranks(job, job_file, folder, nodes)
            return
        except RanOutError as error:
            job = job.model_copy(update=json.loads(str(error)))
        finally:
            release_memory()
        say(f"out of memory, so trying again with at most {job.most_rows} rows in a pass")
        empty_mailbox(folder)
        for name in (RENDEZVOUS, points.FILE):
            (folder / name).unlink(missing_ok=True)
        job_file = folder / "job.json"
        write_job(job_file, job)


def _start_ranks(job: PretrainJob, job_file: Path, folder: Path, nodes: int) -> None:
    """Train in a process for each rank, in one watched child for a user's code, or else here."""
    if job.ranks > 1:
        module = "trunkline.worker.watched_rank" if job.snapshot else "trunkline.worker.rank"
        command = module_command(module, job_file.absolute(), folder)
        Spawn(command, job.ranks, job.threads, {}, job.place, nodes).run(folder)
    elif job.snapshot:
        from trunkline.worker.watched_rank import train_watched

        train_watched(job, job_file, folder)
    else:
        large_module("trunkline.worker.rank").train_here(job, folder)
