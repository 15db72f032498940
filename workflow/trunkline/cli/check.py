"""`trunkline check`: try whether the code that trains a sweep really chains.

It takes one planned run for each trainer or set of functions, and gives that to
`worker/chain_check.py`. Whatever training prints goes to stderr, so that stdout has only the
verdicts.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from trunkline.base.errors import InputError
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.training_jobs import PretrainJob
from trunkline.studies.planner import Plan, make_plan


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Send what is printed to stderr, also by a trainer's own processes."""
    sys.stdout.flush()
    usual = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(usual, 1)
        os.close(usual)


def _code_of(job: PretrainJob) -> str:
    """Name the code that trains a run."""
    names = [function.name for function in job.recipe.functions.values()]
    if job.recipe.trainer:
        names.append(" ".join(job.recipe.trainer.command))
    return ", ".join(names) or f"the built-in trainer, {job.recipe.method}"


def _one_run_for_each_code(plan: Plan) -> dict[str, tuple[PretrainJob, list[DataJob]]]:
    found: dict[str, tuple[PretrainJob, list[DataJob]]] = {}
    for section in plan.sections.values():
        for run in [*section.runs, *(pending.run for pending in section.pending)]:
            # Its temporary stores would lack an earlier stage's weights.
            if isinstance(run.job, PretrainJob) and not run.job.recipe.made_from:
                corpora = [section.data[identity] for identity in run.data]
                found.setdefault(_code_of(run.job), (run.job, corpora))
    return found


def check(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Try on a few steps whether your trainer or functions really chain. Exits with 1 if not."""
    from trunkline.worker.chain_check import chain_checks

    plan = make_plan(*chosen_study(configfile, config))
    plan.require_inputs()
    runs = _one_run_for_each_code(plan)
    if not runs:
        raise InputError(f'{plan.origin}: there is no "horizon" section to check')
    with _logging_to_stderr():
        found = [
            (code, result)
            for code, (job, data) in runs.items()
            for result in chain_checks(job, data)
        ]
    chains = all(result.passed for _, result in found)
    if as_json:
        checks = [{"code": code} | result._asdict() for code, result in found]
        print_json({"chains": chains, "checks": checks})
    else:
        for code, result in found:
            print(f"{'ok' if result.passed else 'FAILED':8}{code}: {result.message}")
    if not chains:
        raise typer.Exit(1)
