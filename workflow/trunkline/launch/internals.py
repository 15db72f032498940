"""All that the rules do to Snakemake's internals, or read from them.

None of this is Snakemake's public interface, so each function has a test that fails when Snakemake
changes under it. Only the rules import this module, so the package works without Snakemake.
"""

import argparse
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from snakemake.cli import get_profile_dir
from snakemake_interface_executor_plugins import utils as job_arguments

from trunkline.spec.load import parse_overrides


def is_head(workflow: Any) -> bool:
    """Say whether this is the process that the user started, and not one in a cluster job."""
    return bool(workflow.is_main_process)


def uses_conda(workflow: Any) -> bool:
    """Say whether jobs run under `--sdm conda`."""
    return "conda" in {str(method) for method in workflow.deployment_settings.deployment_method}


def submits_jobs(workflow: Any) -> bool:
    """Say whether jobs are really about to go to an executor other than this machine."""
    return bool(workflow.non_local_exec and not workflow.dryrun)


def take_config(workflow: Any) -> tuple[list[Path], dict[str, Any]]:
    """Return what `--configfile` and `--config` gave, and keep both from cluster jobs.

    Snakemake's own `config` would merge a given study into the default one. And a cluster job would
    open the study again, in whatever state it is by then.
    """
    settings = workflow.config_settings
    files = list(settings.configfiles)
    # As they were typed, since Snakemake's own reading drops quotes. Its API gives only values.
    typed = any(word.startswith(("--config", "-C")) for word in sys.argv)
    overrides = parse_overrides(settings.config_args or ()) if typed else dict(settings.config)
    settings.configfiles = []
    settings.config_args = None
    return files, overrides


def profile_folders() -> Iterator[Path]:
    """Find the folders of the profiles in use, the last named first. Snakemake does not tell."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", action="append")
    names = parser.parse_known_args()[0].profile or [os.environ.get("SNAKEMAKE_PROFILE")]
    # With --directory, we are no longer where the name was typed.
    typed_in = Path(os.environ.get("PWD", ""))
    for name in filter(None, reversed(names)):
        found = get_profile_dir(name) or get_profile_dir(str(typed_in / name))
        if found:
            yield found[0]


def force_rule(workflow: Any, name: str) -> None:
    """Run a rule's jobs even if their outputs look current, as `--forcerun` would.

    Below an undecided checkpoint Snakemake compares nothing, and takes any old file for current.
    """
    workflow.dag.forcerules.add(workflow.get_rule(name))


def force_files(workflow: Any, paths: Iterable[Path]) -> None:
    """Make these files again wherever they are needed, whatever their times and inputs are."""
    workflow.dag.forcefiles.update(map(str, paths))


def quote_for_the_shell() -> None:
    """Make a cluster job's command safe for paths with spaces, quotes and dollar signs.

    Snakemake leaves Python's path bare in it, and puts other paths in Python's own quotes.
    """
    sys.executable = shlex.quote(sys.executable)
    usual = job_arguments.format_cli_value

    def formatted(value: Any, quote: bool = False, base64_encode: bool = False) -> str:
        if isinstance(value, str) and quote and not base64_encode:
            return value if job_arguments.is_quoted(value) else shlex.quote(value)
        return usual(value, quote, base64_encode)

    job_arguments.format_cli_value = formatted


def files_to_write(workflow: Any) -> list[Path]:
    """List the outputs and logs of the jobs that are to run."""
    jobs = workflow.dag.needrun_jobs()
    return [Path(file) for job in jobs for file in (*job.output, *job.log)]
