"""`trunkline verify`, `gc` and `forget`: looking after a store."""

import os
from contextlib import chdir, suppress
from pathlib import Path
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
    size,
)
from trunkline.spec.recipes import PretrainRecipe
from trunkline.store.attempts import running_uses
from trunkline.store.entries import DamagedEntryError, remove_entry
from trunkline.store.query import select
from trunkline.store.states import RunStates
from trunkline.store.store import Store
from trunkline.store.verify import check_store
from trunkline.studies.garbage import contenders, find_garbage
from trunkline.studies.planner import Plan, make_plan
from trunkline.studies.study import Study


def _existing_store(study: Study) -> Store:
    store = Store(study.store_path)
    if store.header() is None and not store.identities():
        raise InputError(f"{store.root}: no store is there")
    return store


def verify(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Check every file of the store against its checksum. Exits with 1 if any is damaged."""
    checked = list(check_store(_existing_store(chosen_study(configfile, config)[0])))
    damaged = [{"path": str(path), "message": message} for path, message in checked if message]
    if as_json:
        print_json({"entries": len(checked), "damaged": damaged})
    else:
        lines = [entry["message"] for entry in damaged]
        print(*lines, f"{len(checked):,} entries checked, {len(damaged):,} damaged", sep="\n")
    if damaged:
        raise typer.Exit(1)


def _other_plans(study_file: Path, store: Store) -> list[Plan]:
    """The plans of another study on this store, with its paths, code and pins read where it runs.

    That is the nearest folder above it with a Snakefile. Without one, it is planned from here and
    from beside its file, and all those plans count.
    """
    path = Path(os.path.abspath(study_file))  # noqa: PTH100
    study, origin = chosen_study([path], None)
    projects = [folder for folder in path.parents if (folder / "Snakefile").is_file()]
    plans, errors = [], []
    for folder in dict.fromkeys(projects[:1] or [Path.cwd(), *path.parents[:2]]):
        try:
            with chdir(folder):
                plans.append(make_plan(study.model_copy(update={"store": str(store.root)}), origin))
        except InputError as error:
            errors.append(error)
    if not plans:
        raise errors[0]
    return plans


def gc(
    configfile: ConfigFiles = None,
    config: Overrides = None,
    also: Annotated[
        list[Path] | None, typer.Option(help="Another study on this store, whose needs count too.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete what is listed.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what the study can no longer use. Results are never among it."""
    study, origin = chosen_study(configfile, config)
    store = _existing_store(study)
    plans = [make_plan(study, origin)]
    for path in also or []:
        plans += _other_plans(path, store)
    unpinned = {name for plan in plans for name in plan.unpinned}
    if unpinned:
        raise InputError(f"{origin}: what is in use is not known until {min(unpinned)} is pinned")
    found = list(find_garbage(plans, {run for plan in plans for run in contenders(plan)}))
    items = [{"path": str(g.path), "bytes": g.bytes, "reason": g.reason} for g in found]
    total = sum(garbage.bytes for garbage in found)
    if delete:
        for garbage in found:
            remove_entry(garbage.path)
    if as_json:
        print_json({"deleted": delete, "bytes": total, "items": items})
        return
    for garbage, item in zip(found, items, strict=True):
        print(f"{size(item['bytes']):>9}  {garbage.path.relative_to(store.root)}: {garbage.reason}")
    print(f"freed {size(total)}" if delete else f"--delete would free {size(total)}")


def _matching(store: Store, study: tuple[Study, str], where: list[str], whole: bool) -> list[str]:
    """The stored runs that meet the conditions: the study's, or with `whole` any."""
    found = select(store, where)
    if whole or not found:
        return found
    planned = {run.identity for run in make_plan(*study).runs}
    if not planned.intersection(found):
        raise InputError(
            f"{study[1]}: no run of this study matches, but {len(found)} in the store do. "
            "Add --whole-store to drop those."
        )
    return [identity for identity in found if identity in planned]


def _trunk_states(store: Store, identity: str) -> list[Path]:
    """The states of a stored run's trunk, but for the checkpoints that a longer run has got to."""
    recipe: dict[str, Any] = {}
    with suppress(DamagedEntryError):
        recipe = store.read(identity).recipe
    if recipe.get("kind") != "pretrain":
        return []
    run = RunStates(store, PretrainRecipe.model_validate(recipe))
    return [state.path for state in run.on_trunk() if state.is_fork or state.step <= run.fork]


def _check_not_in_use(store: Store, states: list[Path]) -> None:
    in_use = running_uses(store)
    for state in states:
        attempt = in_use.get(state.parent.name)
        if attempt:
            raise InputError(
                f'forget: "{attempt.label}" is running on {attempt.host}, and needs the states of '
                "the same trunk. Nothing was dropped. Wait for it, or stop it."
            )


def forget(
    identity: Annotated[str | None, typer.Argument(metavar="[ID]", show_default=False)] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="The study's runs that have all of these."),
    ] = None,
    whole_store: Annotated[
        bool, typer.Option("--whole-store", help="Let --where match other studies' runs too.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only list them.")] = False,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Drop stored runs and their trunks' states, so that the next start trains them anew."""
    if (identity is None) == (not where):
        raise InputError("forget: give either an ID or --where KEY=VALUE")
    study = chosen_study(configfile, config)
    store = Store(study[0].store_path)
    if identity is None:
        found = _matching(store, study, where or [], whole_store)
    else:
        found = list(filter(None, [only_match(identity, store.identities())]))
    if not found:
        raise InputError(f'no run "{identity or " and ".join(where or [])}" in {store.root}')
    states = sorted({state for match in found for state in _trunk_states(store, match)})
    _check_not_in_use(store, states)
    if not dry_run:
        for match in found:
            store.drop(match)
        for state in states:
            remove_entry(state)
            with suppress(OSError):
                state.parent.rmdir()
    if as_json:
        print_json({"would_forget" if dry_run else "forgotten": found})
        return
    print(*(f"{'would forget' if dry_run else 'forgot'} {match}" for match in found), sep="\n")
    for state in states:
        print(f"{'would remove' if dry_run else 'removed'} {state.relative_to(store.root)}")
