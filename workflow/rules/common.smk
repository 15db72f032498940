import argparse
import os
import shlex
import sys

from snakemake.cli import get_profile_dir
from snakemake_interface_executor_plugins import utils as job_arguments

from trunkline.base.errors import InputError, exit_on_error
from trunkline.launch import conda, outputs, resources as slurm
from trunkline.studies.captions import CAPTIONS
from trunkline.launch.cluster import ClusterLaunch, JobSide
from trunkline.launch.head import LAUNCHES, HeadLaunch
from trunkline.launch.manifests import current_path
from trunkline.studies.planner import make_plan, read_study
from trunkline.base.startup import large_imports
from trunkline.launch.site import load_site

# Snakemake's own interpreter, so that its environment need not be activated.
PYTHON = shlex.quote(sys.executable)
# Snakemake resolves it for every job, in use or not, which takes a tenth of a large plan's time.
ENVIRONMENT = str(conda.TEMPLATE) if {"--lint", "--containerize"} & set(sys.argv) else None
if "conda" in {str(method) for method in workflow.deployment_settings.deployment_method}:
    ENVIRONMENT = str(conda.job_environment())
    PYTHON = f"env PYTHONPATH={shlex.quote(str(conda.lent_package()))} python"
# With -P, no file in the working directory can pass for a library.
PREFIX = 'set -euo pipefail; trunkline() { exec %s -P -m trunkline "$@"; }; ' % PYTHON
shell.prefix("{PREFIX}")


def site_of_profile():
    """A profile with a site.yaml beside it is a cluster's. Snakemake does not say which it loaded."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", action="append")
    named = parser.parse_known_args()[0].profile or [os.environ.get("SNAKEMAKE_PROFILE")]
    for name in filter(None, reversed(named)):
        # With --directory, we are no longer where the name was typed.
        found = get_profile_dir(name) or get_profile_dir(os.path.join(os.getenv("PWD", ""), name))
        if found and (found[0] / "site.yaml").exists():
            return load_site(found[0] / "site.yaml")


def start_launch():
    # Not `config`: Snakemake would merge a given study into the default one.
    given = workflow.config_settings
    plan = make_plan(*read_study(given.configfiles, given.config))
    # Cluster jobs would otherwise open the study again, in whatever state it is by then.
    given.configfiles, given.config_args = [], None
    site = site_of_profile()
    return ClusterLaunch(plan, site) if site else HeadLaunch(plan)


def quote_for_the_shell():
    """A cluster job's command has Python's path bare, and other paths in Python's own quotes."""
    sys.executable = shlex.quote(sys.executable)
    usual = job_arguments.format_cli_value

    def formatted(value, quote=False, base64_encode=False):
        if isinstance(value, str) and quote and not base64_encode:
            return value if job_arguments.is_quoted(value) else shlex.quote(value)
        return usual(value, quote, base64_encode)

    job_arguments.format_cli_value = formatted


with exit_on_error(), large_imports():
    launch = start_launch() if workflow.is_main_process else JobSide()

if workflow.is_main_process and not launch.plan.decided:
    logger.info(launch.outlook())

if type(launch) is not HeadLaunch:
    quote_for_the_shell()


wildcard_constraints:
    identity="[0-9a-f]{64}",
    launch="[0-9a-f-]+",
    stage="prepare|pilot|train",
    folder="results|results/published",
    figure="|".join(outputs.FIGURES),
    number=r"\d+",


def job_label(wildcards):
    return launch.jobs[wildcards.identity].label


@exit_on_error()
def job_threads(wildcards):
    if workflow.non_local_exec and not workflow.dryrun:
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
def settle():
    # Below an undecided checkpoint Snakemake compares nothing, and takes any old file for current.
    workflow.dag.forcerules.add(workflow.get_rule("prune"))
    launch.settle(lambda number: checkpoints.prune.get(launch=launch.folder.name, number=number))


def last_stage(wildcards):
    """These manifests list the sweep's runs, so they wait until pruning has chosen them all."""
    if wildcards.part in ("horizon", "summary"):
        settle()
    return []


def receipts(section):
    @exit_on_error()
    def of_section(wildcards):
        if section == "horizon":
            settle()
        return launch.receipts(section)

    return of_section


def section_tables(wildcards):
    return outputs.tables(Path(wildcards.folder), outputs.FIGURES[wildcards.figure])


def summary_tables(folder, sections):
    return [table for section in sections for table in outputs.tables(folder, section)]


def reported(section):
    tables = outputs.tables(outputs.RESULTS, section)
    return [report(str(path), category="Tables") for path in tables]


def category(name):
    return lambda wildcards: name if wildcards.folder == "results" else "Published results"


def study_figures(wildcards):
    figures = (path for path in launch.targets() if path.parent == outputs.RESULTS / "figures")
    return [path for path in figures if path.suffix == ".png"]
