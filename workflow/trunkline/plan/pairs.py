"""What the variants and oom sections share: set-ups in layers, and a pair for each seed.

A set-up is a base with changes laid over it, and gives the two arms that are compared. Both arms
with one seed make a pair, which is one job and one entry in the store. A pair measures time and
memory, so its recipe also holds the hardware, the threads, the libraries' versions and the shell's
variables that steer kernels and allocators.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypedDict

from trunkline.base import steering
from trunkline.base.errors import InputError
from trunkline.inputs.known import key_of
from trunkline.plan.arms import PlannedArm, job_fields
from trunkline.plan.context import Context
from trunkline.plan.section import Run, Section
from trunkline.spec.base import unknown_key
from trunkline.spec.load import SpecT, overlay, validate
from trunkline.spec.recipes import (
    Boundary,
    Longest,
    Pair,
    Settings,
)
from trunkline.spec.training_jobs import PairJob
from trunkline.store.provenance import versions

MOST_PAIRS = 20_000
# The arms "a" and "b".
Arms = dict[str, PlannedArm]
# A run, with the study's names for it.
NamedRun = tuple[Run, dict[str, Any]]


class Conditions(TypedDict):
    """What a pair's memory and time depend on beside its arms."""

    hardware: str
    threads: int
    libraries: dict[str, str]
    variables: dict[str, str]


class PairedStudy(Protocol):
    """What every section of pairs says about how they are run."""

    seeds: list[int]
    threads: int


def chosen(context: Context, keys: str, names: list[str] | None, known: list[str]) -> list[str]:
    """Check and return the names of the set-ups to search. The default is the first set-up."""
    for name in names or ():
        if name not in known:
            raise InputError(f"{context.place(keys)}: {unknown_key(name, known)}")
    return names or known[:1]


def layered(context: Context, model: type[SpecT], layers: Mapping[str, Any]) -> SpecT:
    """Lay changes over a base, checking after each, so that an error names the right one."""
    content: dict[str, Any] = {}
    for keys, layer in layers.items():
        content = overlay(content, layer)
        setup = validate(model, content, context.origin, keys)
    return setup


def conditions_of(context: Context, study: PairedStudy, arms: Arms) -> Conditions:
    """Collect what a pair's memory and time depend on beside its arms."""
    installed = versions(sorted({name for arm in arms.values() for name in arm.libraries}))
    libraries = {
        name: context.known.value(key_of("version", name), version, f"the version of {name}")
        for name, version in installed.items()
    }
    hardware = context.study.hardware_label
    variables = _inherited_variables(context, arms)
    return Conditions(
        hardware=hardware, threads=study.threads, libraries=libraries, variables=variables
    )


def _inherited_variables(context: Context, arms: Arms) -> dict[str, str]:
    """Find the shell's steering variables that reach an arm, since it does not set them itself."""
    device = context.study.device
    environments = (arm.recipe.environment for arm in arms.values())
    replaced = set.intersection(*(set(e.variables if e else ()) for e in environments))
    if device == "cpu":
        replaced |= set(steering.PINNED_ALLOCATOR)
    found = context.inherited(steering.for_a_pair)
    return {name: value for name, value in found.items() if name not in replaced}


def check_size(context: Context, keys: str, setups: int, seeds: int) -> None:
    """Refuse more pairs than anyone could run, before planning them takes hours."""
    if setups * seeds > MOST_PAIRS:
        raise InputError(
            f"{context.place(keys)}: {setups:,} set-ups with {seeds:,} seeds make "
            f"{setups * seeds:,} pairs, and the limit is {MOST_PAIRS:,}"
        )


def arms_run(
    context: Context,
    recipe: Pair | Longest | Boundary | Settings,
    arms: Arms,
    label: str,
    keys: str,
    tokens: int,
) -> Run:
    """Plan the run of a pair, or of a search over its arms."""
    fields = job_fields(context, arms, recipe.threads)
    fields["commands"] = {name: arm.outside for name, arm in arms.items() if arm.outside}
    job = PairJob(**fields, label=label, place=context.place(keys), recipe=recipe)
    identity = recipe.identity
    return Run(identity, job, context.store.has(identity), tuple(job.uses), None, tokens, tokens)


def seed_pairs(
    context: Context,
    study: PairedStudy,
    keys: str,
    name: str,
    arms: Arms,
    names: dict[str, Any],
) -> Iterator[NamedRun]:
    """Plan a set-up's pair for each seed. Odd seeds run arm b first."""
    conditions = conditions_of(context, study, arms)
    for seed in sorted(study.seeds):
        a, b = (arm.recipe.model_copy(update={"seed": seed}) for arm in arms.values())
        pair = Pair(a=a, b=b, first="b" if seed % 2 else "a", **conditions)
        tokens = sum(arm.tokens for arm in arms.values())
        yield arms_run(context, pair, arms, f"{name} seed={seed}", keys, tokens), names


def section_of(runs: list[NamedRun], arms: list[PlannedArm], name_column: str) -> Section:
    """Make the section of these pairs and searches. `name_column` names their set-ups."""
    rows: dict[str, dict[str, Any]] = {}
    for run, names in runs:
        if run.identity in rows:
            # Two names for one recipe would count a single observation twice.
            twin = rows[run.identity][name_column]
            raise InputError(f'{run.job.place}: this is the same recipe as "{twin}". Keep one.')
        rows[run.identity] = names
    # Reversed, so that the first set-up to read some data names its job.
    data = {arm.data.identity: arm.data for arm in reversed(arms) if arm.data}
    named = [replace(run, line=str(names[name_column])) for run, names in runs]
    return Section(named, data, list(rows.items()))
