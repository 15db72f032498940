"""Which settings a configuration has no use for, so that they neither split nor repeat its runs.

A setting of another schedule, optimizer or parametrization, such as muP's base width without muP,
stays out of a recipe. A setting of an optimizer or of muP that no configuration uses is refused.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.optimizers import refuse_unused, unused_by
from trunkline.spec.base import Spec
from trunkline.spec.parts import Cosine, Wsd
from trunkline.spec.settings import OWN_SETTINGS, settings_of

# The part of a recipe that each kind of schedule has.
SCHEDULES: dict[str, type[Spec]] = {"wsd": Wsd, "cosine": Cosine}
MUP_SETTINGS = ("base_width", "base_layers")


@functools.cache
def _ignored(schedule: str, decays: bool, optimizer: str, parametrization: str) -> frozenset[str]:
    used = {"kind", *SCHEDULES[schedule].model_fields}
    ignored = {setting.name for setting in settings_of("schedule") if setting.key not in used}
    ignored |= unused_by(optimizer)
    if not decays:
        ignored.add("decay_shape")
    if parametrization != "mup":
        ignored.update(MUP_SETTINGS)
    return frozenset(ignored)


def ignored_by(settings: Mapping[str, Any]) -> frozenset[str]:
    """List the settings of other schedules, optimizers and parametrizations than these name."""
    choices = (settings["optimizer_function"], settings["parametrization"])
    return _ignored(settings["schedule"], bool(settings["decay_percent"]), *choices)


def check_all_are_used(
    written: Collection[str], configs: Iterable[Mapping[str, Any]], place: str
) -> None:
    """Refuse a setting of one optimizer or of muP that none of these configurations has."""
    if {*MUP_SETTINGS, *(setting.name for setting in OWN_SETTINGS)}.isdisjoint(written):
        return
    choices = {(each["optimizer_function"], each["parametrization"]) for each in configs}
    refuse_unused(written, (optimizer for optimizer, _ in choices), place)
    of_mup = sorted(set(MUP_SETTINGS).intersection(written))
    if of_mup and all(parametrization != "mup" for _, parametrization in choices):
        raise InputError(
            f'{place}: "{of_mup[0]}" is a setting of "parametrization: mup", which no run here has'
        )
