"""`trunkline show` and `diff`: one run's record, and the fields in which two recipes differ.

A run is named by the start of its identity. It is looked for in the store and then in the study's
plan, so a run that has not been trained yet can be shown too.
"""

import json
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
)
from trunkline.spec.base import leaves
from trunkline.store.store import Store
from trunkline.studies.planner import make_plan
from trunkline.studies.study import Study

Identity = Annotated[str, typer.Argument(metavar="ID", help="An identity, or the start of one.")]
LONGEST_LIST_SHOWN = 6


def _find(prefix: str, study: Study, origin: str) -> dict[str, Any]:
    """Find a stored run, or else one that the study plans."""
    store = Store(study.store_path)
    identity = only_match(prefix, store.identities())
    if identity:
        return {**vars(store.read(identity)), "path": str(store.run_path(identity))}
    planned = {run.identity: run.job.recipe for run in make_plan(study, origin).runs}
    identity = only_match(prefix, list(planned))
    if identity:
        return {"identity": identity, "recipe": planned[identity].plain(), "result": None}
    raise InputError(
        f'no run "{prefix}" in {store.root} or in {origin}. `trunkline plan --runs` lists them.'
    )


def _brief(value: Any) -> str:
    if isinstance(value, list) and len(value) > LONGEST_LIST_SHOWN:
        return f"[{value[0]}, ..., {value[-1]}] ({len(value)} values)"
    return value if isinstance(value, str) else json.dumps(value)


def show(
    identity: Identity,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show one run: its recipe, its result, and where it was made."""
    run = _find(identity, *chosen_study(configfile, config))
    if as_json:
        print_json(run)
        return
    fields = leaves(run | {"result": run["result"] or "not run yet"})
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {_brief(value)}")


def diff(
    first: Identity,
    second: Identity,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show why two identities differ."""
    study = chosen_study(configfile, config)
    runs = [_find(prefix, *study) for prefix in (first, second)]
    a, b = (leaves(run["recipe"]) for run in runs)
    differences = [
        {"field": field, "a": a.get(field), "b": b.get(field)}
        for field in a | b
        if a.get(field) != b.get(field)
    ]
    if as_json:
        print_json({"a": runs[0]["identity"], "b": runs[1]["identity"], "differences": differences})
        return
    for row in differences:
        print(f"{row['field']}: {_brief(row['a'])} -> {_brief(row['b'])}")
    if not differences:
        print("These are the same recipe.")
