"""From a line's settings to the optimizer of its recipes, refusing one that cannot train it."""

import functools
import re
from collections.abc import Mapping
from importlib import metadata

from trunkline.base.errors import InputError
from trunkline.base.extras import lacking
from trunkline.inputs.known import key_of
from trunkline.plan.context import Context
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.spec.parts import SweepOptimizer
from trunkline.spec.recipes import Function
from trunkline.spec.settings import settings_of
from trunkline.store.installed import version_of
from trunkline.studies.horizon.lines import Values
from trunkline.studies.horizon.used_settings import ignored_by

FIRST_TORCH_WITH_MUON = (2, 9)


@functools.cache
def _version(library: str) -> str | None:
    try:
        metadata.distribution(library)
    except metadata.PackageNotFoundError:
        return None
    return version_of(library)


def _known_version(context: Context, library: str, optimizer: str, place: str) -> str:
    def installed() -> tuple[str, None]:
        version = _version(library)
        if not version:
            raise lacking(f"the library of {optimizer}", "optimizers", place)
        return version, None

    key, what = key_of("version", library), f"the version of {library}"
    return context.known.of_machine(key, installed, what)[0]


def _check_torch(place: str) -> None:
    torch = _version("torch") or ""
    if torch and tuple(map(int, re.findall(r"\d+", torch)[:2])) < FIRST_TORCH_WITH_MUON:
        raise InputError(f"{place}: muon needs torch 2.9 or later, and this is {torch}")


def _check_fit(name: str, settings: Values, has_trainer: bool, place: str) -> None:
    known = OPTIMIZERS.get(name)
    if has_trainer and name != "adamw":
        raise InputError(f'{place}: a "trainer" brings its own optimizer: do not name {name}')
    has_mup = has_trainer or (settings["model_function"] == "llama" and known and known.has_mup)
    if settings["parametrization"] == "mup" and not has_mup:
        raise InputError(f"{place}: mup needs our own model, with adamw or muon")
    if known and known.averages and settings["schedule"] != "wsd":
        raise InputError(
            f"{place}: {name} trains at a constant rate, so it takes no cosine schedule"
        )
    if known and known.averages and not settings["beta1"]:
        raise InputError(f"{place}: {name} needs a beta1 above zero")
    if name == "ademamix" and settings["slow_warmup_steps"] and not settings["beta1"]:
        raise InputError(f'{place}: "slow_warmup_steps" needs a beta1 above zero')
    if name == "muon":
        _check_torch(place)


def optimizer_recipe(
    context: Context,
    settings: Values,
    functions: Mapping[str, Function],
    has_trainer: bool,
    place: str,
) -> SweepOptimizer:
    """The settings that an optimizer has no use for stay out of the identity."""
    name, ignored = settings["optimizer_function"], ignored_by(settings)
    _check_fit(name, settings, has_trainer, place)
    values = {s.key: settings[s.name] for s in settings_of("optimizer") if s.name not in ignored}
    del values["function"]
    if "optimizer" in functions:
        used = {"lr", "clip", *functions["optimizer"].arguments}
        return SweepOptimizer(**{key: value for key, value in values.items() if key in used})
    library = OPTIMIZERS[name].library
    version = _known_version(context, library, name, place) if library else None
    return SweepOptimizer(name=name, version=version, **values)
