"""`trunkline samples`: the answers that a stored run wrote for the study's evaluations."""

from typing import Annotated, Any

import typer

from trunkline.base.errors import InputError
from trunkline.cli.options import (
    AsJson,
    ConfigFiles,
    Overrides,
    chosen_study,
    only_match,
    print_json,
    print_safely,
)
from trunkline.cli.records import Identity
from trunkline.spec.base import unknown_name
from trunkline.store.entries import read_json
from trunkline.store.evaluations import SAMPLES_FILE, evaluation_path
from trunkline.studies.planner import make_plan

MARKS = {True: ": right", False: ": wrong", None: ""}


def _print(name: str, found: list[dict[str, Any]], count: int, only_wrong: bool) -> None:
    shown = [pair for pair in enumerate(found, 1) if not (only_wrong and pair[1]["correct"])]
    for number, each in shown[:count]:
        print_safely(f"--- {name}, item {number}{MARKS[each['correct']]}")
        print_safely(f"prompt:    {each['prompt']}\ngenerated: {each['generated']}")
        if each["extracted"] != each["generated"].strip():
            print_safely(
                f"extracted: {'nothing' if each['extracted'] is None else each['extracted']}"
            )
        print_safely(f"answer:    {each['answer']}")
    right = sum(bool(each["correct"]) for each in found)
    more = " Add --count for more of them." if len(shown) > count else ""
    print_safely(f"\n{name}: {right:,} of {len(found):,} answers are right.{more}\n")


def samples(
    identity: Identity,
    evaluation: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one.")] = None,
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="The answers to show.")] = 20,
    wrong: Annotated[bool, typer.Option("--wrong", help="Show only wrong answers.")] = False,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show the answers that a run has generated, beside the right ones. The JSON has all."""
    plan = make_plan(*chosen_study(configfile, config))
    names = plan.study.named_evaluations
    if evaluation and evaluation not in names:
        raise InputError(f"--evaluation: {unknown_name('evaluation', evaluation, names)}")
    scores = {owner: own for run in plan.runs for owner, own in run.scores.items()}
    run = only_match(identity, list(scores))
    if not run:
        raise InputError(
            f'no run "{identity}" in {plan.origin}. `trunkline plan --runs` lists them.'
        )
    paths = {name: evaluation_path(plan.store, run, key) for name, key in scores[run].items()}
    found = {
        name: read_json(path, SAMPLES_FILE)
        for name, path in paths.items()
        if evaluation in (None, name) and (path / SAMPLES_FILE).is_file()
    }
    if not found:
        raise InputError(
            f"the store has no answers of {run[:12]}. They come from an evaluation with "
            '"metric: generate" or from the harness, once it is scored, and a bundle has none.'
        )
    if as_json:
        print_json({"identity": run, "samples": found})
        return
    for name, answers in found.items():
        _print(name, answers, count, wrong)
