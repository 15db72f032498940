"""`trunkline verify`, `gc` and `forget`: looking after a store.

`verify` checks every entry against its checksums. `gc` lists or deletes the states, data and
weights that no study's root wants, as `studies/garbage.py` finds them. `forget` drops stored runs
with their trunks' states and all that was made from them, unless a running job needs those.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import chdir, nullcontext, suppress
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
from trunkline.live.removal import remove_curves
from trunkline.spec.recipes import PretrainRecipe
from trunkline.store.attempts import running
from trunkline.store.entries import DamagedEntryError, remove_entry
from trunkline.store.graph import with_descendants
from trunkline.store.query import select
from trunkline.store.roots import EARLIER, Root, drop_root, launch_lock, read_roots, save_root
from trunkline.store.states import RunStates
from trunkline.store.store import Store
from trunkline.store.verify import check_store
from trunkline.studies.garbage import find_garbage, root_of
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
    """Plan another study on this store, with its paths, code and pins read where it runs.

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


def _described(name: str, root: Root) -> str:
    if name == EARLIER:
        return f"{name:12}  all that was stored before studies said what they want kept"
    files = root.study.removesuffix(" with --config").split(", ")
    is_seen = all(os.path.exists(Path(root.project, file)) for file in files)  # noqa: PTH110
    gone = "" if is_seen else " (not found from here)"
    return f"{name[:12]}  {root.study} in {root.project}, last started {root.day}{gone}"


def _print_roots(roots: dict[str, Root], as_json: bool) -> None:
    if as_json:
        shown = {"study", "project", "results", "day"}
        print_json({"roots": {name: r.model_dump(include=shown) for name, r in roots.items()}})
    else:
        print("\n".join(itertools.starmap(_described, roots.items())) or "no study has a root")


def _print_garbage(store: Store, items: list[dict[str, Any]], delete: bool, held: int) -> None:
    for item in items:
        name = Path(item["path"]).relative_to(store.root)
        print(f"{size(item['bytes']):>9}  {name}: {item['reason']}")
    total = size(sum(item["bytes"] for item in items))
    print(f"freed {total}" if delete else f"--delete would free {total}")
    if held:
        print(
            f"{size(held)} more stays for studies that ran with an earlier version. Start each "
            f"that is still wanted once, and then add `--drop-root {EARLIER}`."
        )


def _named_roots(roots: dict[str, Root], prefixes: list[str]) -> Iterator[str]:
    for prefix in prefixes:
        name = only_match(prefix, list(roots))
        if name is None:
            raise InputError(f'--drop-root: there is no root "{prefix}". `--roots` lists them.')
        yield name


def gc(
    configfile: ConfigFiles = None,
    config: Overrides = None,
    also: Annotated[
        list[Path] | None,
        typer.Option(help="A study that has not started yet, to keep things for."),
    ] = None,
    list_roots: Annotated[
        bool, typer.Option("--roots", help="List the studies that things are kept for.")
    ] = False,
    dropped: Annotated[
        list[str] | None,
        typer.Option("--drop-root", metavar="ID", help="Keep nothing for this study any more."),
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete what is listed.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what no study on the store can use any more. Results are never among it."""
    study, origin = chosen_study(configfile, config)
    store = _existing_store(study)
    if list_roots:
        _print_roots(read_roots(store), as_json)
        return
    plan = make_plan(study, origin)
    others = [other for path in also or [] for other in _other_plans(path, store)]
    unpinned = {name for each in (plan, *others) for name in each.unpinned}
    if unpinned:
        raise InputError(f"{origin}: what is in use is not known until {min(unpinned)} is pinned")
    own, name = root_of(plan), plan.context.root
    with store.lock("roots") if delete else nullcontext():
        roots = read_roots(store)
        gone = set(_named_roots(roots, dropped or []))
        # The study as it is now counts in place of its root, unless it is running as it was.
        if not store.is_locked(launch_lock(name)):
            roots[name] = own
            if delete:
                save_root(store, name, own)
        kept = {key: root for key, root in roots.items() if key not in gone}
        in_hand = [own, *map(root_of, others)]
        found = find_garbage(store, [*kept.values(), *in_hand])
        items = [{"path": str(g.path), "bytes": g.bytes, "reason": g.reason} for g in found]
        total, held = sum(garbage.bytes for garbage in found), 0
        if kept.pop(EARLIER, None):
            held = sum(g.bytes for g in find_garbage(store, [*kept.values(), *in_hand])) - total
        if delete:
            for key in gone:
                drop_root(store, key)
            for garbage in found:
                remove_entry(garbage.path)
    if as_json:
        print_json({"deleted": delete, "bytes": total, "items": items, "bytes_of_earlier": held})
    else:
        _print_garbage(store, items, delete, held)


def _matching(store: Store, study: tuple[Study, str], where: list[str], whole: bool) -> list[str]:
    """Find the stored runs that meet the conditions: the study's, or with `whole` any."""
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
    """List the states of a stored run's trunk, except the checkpoints of a longer run."""
    recipe: dict[str, Any] = {}
    with suppress(DamagedEntryError):
        recipe = store.read(identity).recipe
    if recipe.get("kind") != "pretrain":
        return []
    run = RunStates(store, PretrainRecipe.model_validate(recipe))
    return [state.path for state in run.on_trunk() if state.is_fork or state.step <= run.fork]


def _check_not_in_use(store: Store, names: set[str]) -> None:
    for attempt in running(store):
        if names.intersection((attempt.identity, *attempt.uses, *attempt.holds)):
            raise InputError(
                f'forget: "{attempt.label}" is running on {attempt.host}, and needs the same run '
                "or the states of the same trunk. Nothing was dropped. Wait for it, or stop it."
            )


def _chosen(
    store: Store, study: tuple[Study, str], identity: str | None, where: list[str], whole: bool
) -> list[str]:
    if identity is None:
        found = _matching(store, study, where, whole)
    else:
        found = list(filter(None, [only_match(identity, store.identities())]))
    if not found:
        raise InputError(f'no run "{identity or " and ".join(where)}" in {store.root}')
    return found


def _forget_curves(store: Store, study: Study, identities: list[str]) -> None:
    """Remove these runs from the dashboards of all studies, which would go on showing them."""
    roots = list(read_roots(store).values())
    folders = {study.tensorboard_path, *(Path(r.tensorboard) for r in roots if r.tensorboard)}
    projects = {study.trackio, *(root.trackio for root in roots)}
    remove_curves(identities, filter(None, folders), filter(None, projects))


def forget(
    identity: Annotated[str | None, typer.Argument(metavar="[ID]", show_default=False)] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="The study's runs that have all of these."),
    ] = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="All that the study is refused for, as no longer true.")
    ] = False,
    whole_store: Annotated[
        bool, typer.Option("--whole-store", help="Let --where match other studies' runs too.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only list them.")] = False,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Drop stored runs with all that was made from them, so that the next start trains anew."""
    if (identity is not None) + bool(where) + stale != 1:
        raise InputError("forget: give either an ID or --where KEY=VALUE, or else --stale")
    study = chosen_study(configfile, config)
    store, parts = Store(study[0].store_path), list[Path]()
    if stale:
        entries = [each.path for part in make_plan(*study).parts.values() for each in part.stale]
        named = [path.name for path in entries if path == store.run_path(path.name)]
        parts = [path for path in entries if path != store.run_path(path.name)]
    else:
        named = _chosen(store, study, identity, where or [], whole_store)
    every = with_descendants(store, named)
    found = list(filter(store.has, every))
    parts += (state for match in found for state in _trunk_states(store, match))
    unfinished = set(every) - set(found)
    owned = (
        path(name) for name in unfinished for path in (store.states_path, store.evaluations_path)
    )
    parts = sorted({*parts, *filter(Path.is_dir, owned)})
    _check_not_in_use(store, {*every, *(path.parent.name for path in parts)})
    forgot, removed = ("would forget", "would remove") if dry_run else ("forgot", "removed")
    if not as_json:
        for match in found:
            print(f"{forgot} {match}{'' if match in named else ', which was made from that'}")
        print("".join(f"{removed} {path.relative_to(store.root)}\n" for path in parts), end="")
    if not dry_run:
        _forget_curves(store, study[0], every)
        store.create()
        store.remove_parts(parts)
        # What was made from a run goes before it, so that a kill leaves nothing without its source.
        for match in reversed(found):
            store.drop(match)
    if as_json:
        print_json({"would_forget" if dry_run else "forgotten": found})
