"""From an optimizer's name and settings to its part of a recipe, for every kind of training.

A setting that the optimizer has no use for stays out of the recipe, so it neither splits nor
repeats a run. The version of the library that has the optimizer goes in.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from typing import Any

from trunkline.base.errors import InputError, lacking
from trunkline.inputs.known import key_of
from trunkline.plan.context import Context
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.spec.parts import SweepOptimizer
from trunkline.spec.settings import OWN_SETTINGS
from trunkline.store.installed import version_of

FIRST_TORCH_WITH_MUON = (2, 9)


@functools.cache
def unused_by(optimizer: str) -> frozenset[str]:
    """List the settings that an optimizer has no use for. It may be a user's function."""
    of_others = {setting.name for setting in OWN_SETTINGS if optimizer not in setting.only_for}
    return frozenset(of_others).union(
        OPTIMIZERS[optimizer].ignores if optimizer in OPTIMIZERS else ()
    )


def refuse_unused(written: Collection[str], optimizers: Iterable[str], place: str) -> None:
    """Refuse a setting of one optimizer if none of these has it."""
    unused = [setting for setting in OWN_SETTINGS if setting.name in written]
    names = set(optimizers) if unused else set()
    for setting in sorted(unused, key=lambda setting: setting.name):
        if names.isdisjoint(setting.only_for):
            owners = " or ".join(setting.only_for)
            raise InputError(
                f'{place}: "{setting.name}" is a setting of {owners}, which no run here has'
            )


@functools.cache
def _version(library: str) -> str | None:
    try:
        metadata.distribution(library)
    except metadata.PackageNotFoundError:
        return None
    return version_of(library)


def known_version(context: Context, library: str, extra: str, place: str, what: str = "") -> str:
    """Find the version of a library that an extra brings, or else take the store's note of it."""

    def installed() -> tuple[str, None]:
        version = _version(library)
        if not version:
            raise lacking(what or library, extra, place)
        return version, None

    key = key_of("version", library)
    return context.known.of_machine(key, installed, f"the version of {library}")[0]


def _check_torch(place: str) -> None:
    torch = _version("torch") or ""
    if torch and tuple(map(int, re.findall(r"\d+", torch)[:2])) < FIRST_TORCH_WITH_MUON:
        raise InputError(f"{place}: muon needs torch 2.9 or later, and this is {torch}")


def built_in_optimizer(
    context: Context, name: str, settings: Mapping[str, Any], place: str, version: str | None = None
) -> SweepOptimizer:
    """Make the recipe of one of `OPTIMIZERS`.

    `version` is that of its library, if the run has an interpreter of its own.
    """
    known = OPTIMIZERS[name]
    if known.averages and not settings["beta1"]:
        raise InputError(f"{place}: {name} needs a beta1 above zero")
    if name == "ademamix" and settings["slow_warmup_steps"] and not settings["beta1"]:
        raise InputError(f'{place}: "slow_warmup_steps" needs a beta1 above zero')
    if name == "muon":
        _check_torch(place)
    if known.library and not version:
        version = known_version(
            context, known.library, "optimizers", place, f"the library of {name}"
        )
    used = (SweepOptimizer.model_fields.keys() & settings.keys()) - unused_by(name)
    return SweepOptimizer(name=name, version=version, **{key: settings[key] for key in used})
