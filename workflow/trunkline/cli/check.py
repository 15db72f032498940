"""`trunkline check`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from trunkline.base.errors import InputError
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.spec.jobs import PretrainJob
from trunkline.studies.planner import make_plan


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """With whatever a trainer's own processes print."""
    sys.stdout.flush()
    usual = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(usual, 1)
        os.close(usual)


def check(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Try on a few steps whether your trainer or functions really chain. Exits with 1 if not."""
    from trunkline.worker.chain_check import chain_checks

    plan = make_plan(*chosen_study(configfile, config))
    if not (sweep := plan.sections.get("horizon")):
        raise InputError(f'{plan.origin}: there is no "horizon" section to check')
    # One run for each combination of code.
    jobs: dict[tuple[str, ...], PretrainJob] = {}
    for job in (run.job for run, _ in [(run, 1) for run in sweep.runs] + sweep.pending):
        assert isinstance(job, PretrainJob)
        names = [own.name for own in job.recipe.functions.values()]
        names += [" ".join(job.recipe.trainer.command)] if job.recipe.trainer else []
        jobs.setdefault(tuple(names) or (f"the built-in trainer, {job.recipe.method}",), job)
    (data,) = sweep.data.values()
    with _logging_to_stderr():
        found = [
            {"code": ", ".join(names)} | result._asdict()
            for names, job in jobs.items()
            for result in chain_checks(job, data)
        ]
    chains = all(result["passed"] for result in found)
    if as_json:
        print_json({"chains": chains, "checks": found})
    for result in () if as_json else found:
        print(f"{'ok' if result['passed'] else 'FAILED':8}{result['code']}: {result['message']}")
    if not chains:
        raise typer.Exit(1)
