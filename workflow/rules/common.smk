import shlex
import sys

from trunkline.errors import exit_on_error
from trunkline.plan import outputs
from trunkline.plan.launch import LAUNCHES, HeadLaunch, Launch
from trunkline.plan.manifests import current_path
from trunkline.plan.planner import make_plan, read_study

# Snakemake's own interpreter, so that its environment need not be activated.
TRUNKLINE = f"{shlex.quote(sys.executable)} -m trunkline"


if workflow.is_main_process:
    # Not `config`: Snakemake would merge a given study into the default one.
    with exit_on_error():
        given = workflow.config_settings
        launch = HeadLaunch(make_plan(*read_study(given.configfiles, given.config)))
else:
    launch = Launch()


wildcard_constraints:
    identity="[0-9a-f]{64}",
    launch="[0-9a-f-]+",
    folder="results|results/published",
    section="|".join(outputs.SECTIONS),


def job_label(wildcards):
    return launch.job(wildcards.launch, wildcards.identity).label


def job_threads(wildcards):
    local = workflow.is_main_process and workflow.local_exec
    return launch.threads(wildcards.launch, wildcards.identity, workflow.cores if local else None)


def proposed_manifest(wildcards):
    with exit_on_error():
        path = str(launch.proposal(wildcards.part))
    return path if wildcards.part in launch.outdated else ancient(path)


def receipts(section):
    return exit_on_error()(lambda wildcards: launch.receipts(section))


def section_tables(wildcards):
    return outputs.tables(Path(wildcards.folder), wildcards.section)


def summary_manifest(wildcards):
    return current_path("summary" if wildcards.folder == "results" else "published")


def summary_tables(wildcards):
    folder = Path(wildcards.folder)
    sections = launch.plan.sections if folder == outputs.RESULTS else outputs.SECTIONS
    return [table for section in sections for table in outputs.tables(folder, section)]
