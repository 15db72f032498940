"""All that the rules change in Snakemake's Slurm plugins, for the clusters that people have.

The patches keep the variables that name the cluster, submit again after a passing refusal or a
preemption, notice jobs that Slurm has forgotten, and let runs save before they are cancelled.

As with `internals`, none of this is a public interface, the plugins' versions are pinned, and only
the rules import it. The tests on a real Slurm fail if a plugin changes under it.
"""

import os
import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Protocol

import snakemake_executor_plugin_slurm as slurm
import snakemake_executor_plugin_slurm_jobstep as jobstep
from snakemake_executor_plugin_slurm.validation import get_forbidden_slurm_options

from trunkline.base.deadline import END_VARIABLE
from trunkline.launch import submission
from trunkline.launch.site import Site
from trunkline.store.waits import Reason

# What the clients need to find their cluster. The plugins drop every variable that starts so.
KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
REFUSAL = re.compile(r"SLURM sbatch failed\. The error message was '(.*?)'\.\n +sbatch call", re.S)
LONGEST_PAUSE_SECONDS = 120
# A job that squeue leaves out this often in a row has ended, and Slurm has forgotten how.
ABSENCES = 3


class Observer(Protocol):
    """Hears what becomes of each task's submission."""

    def submitted(self, task: str) -> None: ...

    def waits(self, task: str, reason: Reason, cause: str) -> None: ...

    def stopping(self, slurm_jobs: Collection[str]) -> None: ...


def _kept() -> dict[str, str]:
    return {name: os.environ[name] for name in KEPT if name in os.environ}


def adapt_job() -> None:
    """Inside a job, let the plugin's srun find the cluster."""

    def start(call: str, env: dict[str, str], **options: Any) -> Any:
        # A step belongs to its job's cluster.
        found = {name: value for name, value in _kept().items() if name != "SLURM_CLUSTERS"}
        # The plugin drops this too, and a job takes its deadline from it.
        found |= {name: value for name, value in os.environ.items() if name == END_VARIABLE}
        return subprocess.Popen(call, env=env | found, **options)

    jobstep.subprocess = SimpleNamespace(Popen=start, PIPE=subprocess.PIPE)


def adapt_head(site: Site, observer: Observer) -> None:
    """Check the site's flags, and patch the plugin in the process that submits the jobs."""
    submission.check_flags(site, get_forbidden_slurm_options())
    if site.cluster:
        # The plugin names the cluster to sbatch, and not to squeue.
        os.environ["SLURM_CLUSTERS"] = site.cluster
    _keep_the_cluster()
    # Its own check refuses names such as a100-80gb.
    slurm.set_gres_string = lambda job: f" {submission.gpu_flag(dict(job.resources.items()))}"
    _wait_out_refusals(site, observer)
    _follow_ended_jobs(observer)
    _save_before_cancelling(observer)


def _save_before_cancelling(observer: Observer) -> None:
    usual = slurm.Executor.cancel_jobs

    def cancel(executor: Any, active: list[Any]) -> None:
        with suppress(KeyboardInterrupt, OSError):
            observer.stopping([info.external_jobid for info in active])
        usual(executor, active)

    slurm.Executor.cancel_jobs = cancel


def _keep_the_cluster() -> None:
    """Keep the variables that name the cluster, for a head that itself runs in a Slurm job."""
    usual = slurm.delete_slurm_environment

    def delete() -> None:
        kept = _kept()
        usual()
        os.environ.update(kept)

    slurm.delete_slurm_environment = delete


def _submit_again(executor: Any, job: Any, seconds: float) -> None:
    """Submit a job after a pause. Snakemake takes it for running, so this uses no attempt."""

    def submit() -> None:
        # The workflow may have been stopped meanwhile.
        with suppress(RuntimeError):
            if executor.wait:
                executor._job_submission_executor.submit(executor.run_job, job)

    timer = threading.Timer(seconds, submit)
    timer.daemon = True
    timer.start()


def _wait_out_refusals(site: Site, observer: Observer) -> None:
    """Submit a job again after a growing pause, unless sbatch has refused it for good."""
    report_error = slurm.Executor._report_job_error_threadsafe
    report_submission = slurm.Executor._report_job_submission_threadsafe
    refusals: Counter[str] = Counter()

    def failed(executor: Any, info: Any, message: str) -> None:
        refusal, task = REFUSAL.match(message), info.job.wildcards.identity
        if not refusal:
            report_error(executor, info, message)
            return
        cause = submission.cause_in(refusal[1])
        final = submission.final_refusal(cause, site)
        if final:
            observer.waits(task, "rejected", final)
            report_error(executor, info, final)
            return
        words = f"sbatch was refused at {time.strftime('%H:%M')}, and is tried again: {cause}"
        observer.waits(task, "refused", words)
        if not refusals[task]:
            executor.logger.warning(f"Job {info.job.jobid}: {words}")
        refusals[task] += 1
        pause = executor.workflow.executor_settings.init_seconds_before_status_checks
        _submit_again(executor, info.job, min(pause * refusals[task], LONGEST_PAUSE_SECONDS))

    def submitted(executor: Any, info: Any) -> None:
        del refusals[info.job.wildcards.identity]
        observer.submitted(info.job.wildcards.identity)
        report_submission(executor, info)

    slurm.Executor._report_job_error_threadsafe = failed
    slurm.Executor._report_job_submission_threadsafe = submitted


def _follow_ended_jobs(observer: Observer) -> None:
    """Resubmit a job that was preempted for good, and fail one that Slurm has forgotten.

    The plugin takes both for running. A job that preemption requeues or suspends stays in the
    queue, and never shows as PREEMPTED.
    """
    query, check = slurm.query_job_status, slurm.Executor.check_active_jobs
    latest = SimpleNamespace(states=None, is_complete=False)
    absences: Counter[str] = Counter()

    async def noting(command: str, logger: Any) -> Any:
        latest.states, seconds = await query(command, logger)
        # sacct can lag behind.
        latest.is_complete = command.startswith("squeue")
        return latest.states, seconds

    async def checking(executor: Any, active: list[Any]) -> AsyncIterator[Any]:
        # Its advice, to leave the job to Slurm, is wrong here.
        executor._preemption_warning = True
        async for info in check(executor, active):
            number = info.external_jobid
            state = latest.states.get(number)
            absences[number] = absences[number] + 1 if latest.is_complete and not state else 0
            if state == "PREEMPTED":
                words = f"job {number} was preempted, and is submitted again"
                executor.logger.warning(words)
                observer.waits(info.job.wildcards.identity, "preempted", words)
                _submit_again(executor, info.job, 0)
            elif absences[number] >= ABSENCES:
                executor.report_job_error(info, msg=f"Slurm no longer knows job {number}. ")
            else:
                yield info

    slurm.query_job_status = noting
    slurm.Executor.check_active_jobs = checking
