"""What each cluster job asks of Slurm, in the names that Snakemake's plugin knows.

A job's time and memory are the plan's estimates with a margin, and both grow with each retry, up to
the site's limits. Where the site sets no time limit, those of the partition and the QOS count. A
job's placement (account, partition, nodes and GPUs) comes from `site.yaml` and its ranks.
"""

import functools
import math
import re
import sys
from typing import Any

from trunkline.base.deadline import parse_seconds
from trunkline.base.errors import InputError
from trunkline.launch.site import Site
from trunkline.launch.submission import ask_slurm
from trunkline.launch.tasks import Task, preparing_jobs
from trunkline.plan.cost import MB, estimate, preparing_cpu_seconds, scoring_estimate
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.scoring_jobs import CheckJob
from trunkline.studies.planner import Plan

NAMES = (
    *("runtime", "mem_mb", "nodes", "mpi", "tasks", "tasks_per_gpu", "gpu", "gpu_model", "gres"),
    *("slurm_account", "slurm_partition", "slurm_extra", "qos", "constraint", "clusters"),
)
TIME_MARGIN = 1.5
START_SECONDS = 180
PILOT_SECONDS = 180
PILOT_STEPS = 10
COMPILE_SECONDS = 600
# For the compiler's own processes.
COMPILE_MB = 4000
# The share of its CPUs that tokenizing keeps busy.
PREPARE_EFFICIENCY = 0.5
SORT_BYTES_PER_SECOND = 20_000_000
ITEM_BYTES_PER_SECOND = 500_000
SEARCH_BYTES_PER_SECOND = 10_000_000
# Each job runs inside two more Snakemake processes.
SNAKEMAKE_MB = 500
# A retry may follow a kill for time or memory, which leaves no word of its cause.
RETRY_TIME, RETRY_MEMORY = 2.0, 1.5
LIMIT_IF_UNKNOWN = 24 * 60


def parse_minutes(text: str) -> int | None:
    """Read Slurm's [days-][hours:]minutes:seconds as minutes, or None for "infinite"."""
    seconds = parse_seconds(text)
    return None if seconds is None else seconds // 60


@functools.cache
def partition_limit(partition: str | None) -> int:
    """Find the shortest time limit, in minutes, of these partitions or of the default one."""
    lines = ask_slurm("sinfo", "--noheader", "--format", "%P %l")
    limits = [
        parse_minutes(limit) or LIMIT_IF_UNKNOWN
        for name, limit in re.findall(r"^(\S+) (\S+)$", lines, re.MULTILINE)
        if (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
    ]
    return min(limits, default=LIMIT_IF_UNKNOWN)


@functools.cache
def qos_limit(qos: str | None) -> int:
    """Find the longest job, in minutes, that a QOS allows."""
    query = (
        "sacctmgr",
        "--noheader",
        "--parsable2",
        "show",
        "qos",
        f"name={qos}",
        "format=MaxWall",
    )
    minutes = parse_minutes(ask_slurm(*query).strip()) if qos else None
    return minutes or sys.maxsize


def layout(task: Task, site: Site) -> tuple[int, int]:
    """Count a task's nodes and the ranks on each, and refuse ranks that the nodes cannot take."""
    job = task.jobs[0]
    ranks = job.ranks
    nodes = math.ceil(ranks / site.gpus_per_node)
    if nodes > 1 and job.runs_a_command:
        raise InputError(
            f"{job.place}.ranks: a command runs on one node, which has {site.gpus_per_node} GPUs"
        )
    if ranks % nodes:
        raise InputError(
            f"{job.place}.ranks: {ranks} ranks do not divide evenly over {nodes} nodes "
            f"(site.yaml has gpus_per_node: {site.gpus_per_node})"
        )
    return nodes, ranks // nodes


def threads(task: Task, site: Site) -> int:
    """Count the CPUs that a task needs on each node."""
    job = task.jobs[0]
    return job.threads * layout(task, site)[1] if task.runs else site.prepare_cpus


def _preparing_seconds(job: DataJob, site: Site) -> float:
    """Estimate the time of a job that prepares data, or of one step of a divided one."""
    cpus, parts = site.prepare_cpus * PREPARE_EFFICIENCY, preparing_jobs(job, site)
    if parts == 1:
        return preparing_cpu_seconds(job) / (cpus if job.is_sharded else PREPARE_EFFICIENCY)
    if job.fetch:
        return sum(file.text_bytes for file in job.files) / SORT_BYTES_PER_SECOND
    # The last step is short, but it does the work of any part that was lost.
    return preparing_cpu_seconds(job) / cpus / parts


def _seconds_and_memory(task: Task, plan: Plan, site: Site) -> tuple[float, float]:
    """Estimate a task's seconds and its memory on each node in MB, without margins."""
    job = task.jobs[0]
    if isinstance(job, DataJob):
        # Chat rows are held whole, and a stream goes by.
        held = 0 if job.recipe.kind in ("stream", "held_out") else 8 * job.bytes
        return _preparing_seconds(job, site), 1500 + held / MB
    if isinstance(job, CheckJob):
        items = sum(scored.bytes for scored in job.evaluations.values())
        seconds = job.data.bytes / SEARCH_BYTES_PER_SECOND + items / ITEM_BYTES_PER_SECOND
        return seconds, 1500 + 16 * items / MB
    section, ranks = plan.sections[task.section or ""], layout(task, site)[1]
    training = [estimate(plan.store, run, section) for run in task.runs if not run.cached]
    scored = [j for run in task.runs for j in run.scoring.jobs if task.purpose != "pilot"]
    scoring = [scoring_estimate(plan.store, j) for j in scored]
    seconds = sum(e.seconds for e in training + scoring)
    # Scoring is one process, which starts when the ranks have ended.
    memory = max([ranks * e.memory_mb for e in training] + [e.memory_mb for e in scoring])
    if job.may_compile and job.device == "cuda":
        memory += ranks * COMPILE_MB
    if task.purpose == "pilot":
        (run,) = task.runs
        steps = max(1, run.tokens_to_train / run.job.step_tokens)
        # A pilot also reads all of the data, and holds a second state to compare.
        reading = sum(data.bytes for data in section.data.values()) / (100 * MB)
        if job.may_compile:
            reading += COMPILE_SECONDS
        return PILOT_SECONDS + reading + seconds * PILOT_STEPS / steps, 1.5 * memory
    return seconds, memory


def placement(site: Site, on_gpu: bool, nodes: int = 1, ranks: int = 1) -> dict[str, Any]:
    """Make a job's request without its time and memory, for `ranks` on each node."""

    def chosen(key: str) -> str | None:
        return (getattr(site, f"gpu_{key}") if on_gpu else None) or getattr(site, key)

    asked: dict[str, Any] = {
        "nodes": nodes,
        "slurm_account": site.account,
        "slurm_partition": chosen("partition"),
        "qos": chosen("qos"),
        "constraint": chosen("constraint"),
        "clusters": site.cluster,
        "slurm_extra": f"--requeue --signal=URG@{site.warning_seconds} {site.sbatch_flags or ''}",
    }
    if nodes > 1:
        # As an MPI job it is left to call srun itself.
        asked |= {"mpi": "srun", "tasks": nodes, "tasks_per_gpu": 0}
    if on_gpu and (nodes > 1 or site.gpu_flag == "gres"):
        asked["gres"] = ":".join(filter(None, ["gpu", site.gpu_type, str(ranks)]))
    elif on_gpu:
        asked |= {"gpu": ranks, "gpu_model": site.gpu_type}
    return asked


def task_placement(task: Task, plan: Plan, site: Site) -> dict[str, Any]:
    on_gpu = task.purpose != "prepare" and plan.study.device == "cuda"
    return placement(site, on_gpu, *layout(task, site))


def resources(task: Task, plan: Plan, site: Site, attempt: int, submits: bool) -> dict[str, Any]:
    """Make a task's whole request. If it `submits`, Slurm is asked for the time limit."""
    asked = task_placement(task, plan, site)
    seconds, memory = _seconds_and_memory(task, plan, site)
    seconds = TIME_MARGIN * seconds + START_SECONDS + site.warning_seconds
    memory = (SNAKEMAKE_MB + memory) * RETRY_MEMORY ** (attempt - 1)
    limit = site.max_minutes or LIMIT_IF_UNKNOWN
    if submits and not site.max_minutes:
        limit = min(partition_limit(asked["slurm_partition"]), qos_limit(asked["qos"]))
    return asked | {
        "runtime": min(limit, math.ceil(seconds * RETRY_TIME ** (attempt - 1) / 60)),
        "mem_mb": int(min(site.max_memory_mb or math.inf, 100 * math.ceil(memory / 100))),
    }
