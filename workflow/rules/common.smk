import re
import shlex
import sys
from contextlib import suppress

from trunkline.base.errors import InputError, TrunklineError, exit_on_error
from trunkline.base.startup import large_imports
from trunkline.launch import conda, internals, plugin, resources as slurm
from trunkline.launch.cluster import ClusterLaunch, JobSide
from trunkline.launch.head import LAUNCHES, HeadLaunch
from trunkline.launch.outputs import LOOK, SUMMARY
from trunkline.launch.site import first_site
from trunkline.studies.garbage import leave_root
from trunkline.studies.kinds import FIGURES
from trunkline.studies.planner import make_plan, read_study
from trunkline.studies.published.kind import PUBLISHED

# Snakemake's own interpreter, so that its environment need not be activated.
PYTHON = shlex.quote(sys.executable)
# Snakemake resolves it for every job, in use or not, which takes a tenth of a large plan's time.
ENVIRONMENT = str(conda.TEMPLATE) if {"--lint", "--containerize"} & set(sys.argv) else None
if internals.uses_conda(workflow):
    ENVIRONMENT = str(conda.job_environment())
    PYTHON = f"env PYTHONPATH={shlex.quote(str(conda.lent_package()))} python"
# With -P, no file in the working directory can pass for a library.
PREFIX = 'set -euo pipefail; trunkline() { exec %s -P -m trunkline "$@"; }; ' % PYTHON
shell.prefix("{PREFIX}")


def start_launch():
    plan = make_plan(*read_study(*internals.take_config(workflow)))
    # With nothing to do, no launch begins. Otherwise that leaves it, which a dry run never does.
    if plan.is_finished and plan.store.header():
        # A finished study can be redrawn from a store that we may not write to.
        with suppress(TrunklineError, OSError):
            leave_root(plan)
    site = first_site(internals.profile_folders())
    started = ClusterLaunch(plan, site) if site else HeadLaunch(plan)
    if site:
        plugin.adapt_head(site, started)
    for line in started.outlook():
        logger.info(line)
    return started


with exit_on_error(), large_imports():
    launch = start_launch() if internals.is_head(workflow) else JobSide()

if isinstance(launch, (ClusterLaunch, JobSide)):
    internals.quote_for_the_shell()
if isinstance(launch, JobSide):
    plugin.adapt_job()

outputs = launch.outputs
RESULTS = outputs.root


wildcard_constraints:
    identity="[0-9a-f]{64}",
    launch="[0-9a-f-]+",
    purpose="prepare|pilot|train|score",
    folder="|".join(sorted({re.escape(str(outputs.folder(k))) for k in outputs.kinds.values()})),
    figure="|".join(FIGURES),
    number=r"\d+",


def job_label(wildcards):
    return launch.jobs[wildcards.identity].label


@exit_on_error()
def job_threads(wildcards):
    if internals.submits_jobs(workflow):
        raise InputError("a cluster needs a profile with a site.yaml: --profile profiles/slurm")
    return launch.threads(wildcards.identity, workflow.cores)


def task_resources():
    def getter(name):
        def get(wildcards, attempt):
            with exit_on_error():
                return launch.resource(name, wildcards.launch, wildcards.identity, attempt)

        return get

    return {name: getter(name) for name in slurm.NAMES}


@exit_on_error()
def proposed_manifest(wildcards):
    path = str(launch.proposal(wildcards.part))
    return path if wildcards.part in launch.outdated else ancient(path)


@exit_on_error()
def settle(part):
    """Wait until pruning has chosen all the runs that a part lists."""
    if launch.is_open_ended(part):
        internals.force_rule(workflow, "prune")
        launch.settle(lambda n: checkpoints.prune.get(launch=launch.folder.name, number=n))


def last_stage(wildcards):
    internals.force_files(workflow, launch.to_remake)
    settle(wildcards.part)
    return []


def receipts(kind):
    @exit_on_error()
    def of_kind(wildcards):
        settle(kind.name)
        return launch.receipts(kind.name)

    return of_kind


@exit_on_error()
def figure_tables(wildcards):
    return outputs.figure_inputs(Path(wildcards.folder), wildcards.figure)


def figure_look(wildcards):
    """The study's settings for its figures. The published results have none."""
    return [] if Path(wildcards.folder) == outputs.folder(PUBLISHED) else [outputs.manifest(LOOK)]


def category(name, folder):
    """Where the report lists a file of this folder."""
    if Path(folder) == outputs.folder(PUBLISHED):
        return "Published results"
    return name if Path(folder) == RESULTS else f"Stage {Path(folder).name}"


def reported(kind, step):
    """A step's outputs, of which the report lists the tables."""

    def marked(path):
        if path.parent.name == "tables":
            return report(str(path), category=category("Tables", outputs.folder(kind)))
        return str(path)

    return [marked(path) for path in outputs.of_step(kind, step)]


def study_figures(wildcards):
    figures = (path for path in launch.targets() if path.suffix == ".png")
    return [path for path in figures if not path.is_relative_to(outputs.folder(PUBLISHED))]
