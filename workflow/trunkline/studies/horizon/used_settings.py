"""Which settings a configuration has no use for, so that they neither split nor repeat its runs."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from trunkline.base.errors import InputError
from trunkline.spec.base import Spec
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.spec.parts import Cosine, Wsd
from trunkline.spec.settings import OWN_SETTINGS, settings_of

# The part of a recipe that each kind of schedule has.
SCHEDULES: dict[str, type[Spec]] = {"wsd": Wsd, "cosine": Cosine}
MUP_SETTINGS = ("base_width", "base_layers")


@functools.cache
def _ignored(schedule: str, decays: bool, optimizer: str, parametrization: str) -> frozenset[str]:
    used = {"kind", *SCHEDULES[schedule].model_fields}
    ignored = {setting.name for setting in settings_of("schedule") if setting.key not in used}
    ignored |= {setting.name for setting in OWN_SETTINGS if optimizer not in setting.only_for}
    if optimizer in OPTIMIZERS:
        ignored.update(OPTIMIZERS[optimizer].ignores)
    if not decays:
        ignored.add("decay_shape")
    if parametrization != "mup":
        ignored.update(MUP_SETTINGS)
    return frozenset(ignored)


def ignored_by(settings: Mapping[str, Any]) -> frozenset[str]:
    """The settings of other schedules, optimizers and parametrizations than these settings name."""
    choices = (settings["optimizer_function"], settings["parametrization"])
    return _ignored(settings["schedule"], bool(settings["decay_percent"]), *choices)


def refuse_unused(
    written: Collection[str], configs: Iterable[Mapping[str, Any]], place: str
) -> None:
    """Refuse a setting of one optimizer or of muP that none of these configurations has."""
    owners = {setting.name: " or ".join(setting.only_for) for setting in OWN_SETTINGS}
    owners |= dict.fromkeys(MUP_SETTINGS, '"parametrization: mup"')
    unused = owners.keys() & written
    if not unused:
        return
    for settings in configs:
        unused &= ignored_by(settings)
    if unused:
        name = min(unused)
        raise InputError(f'{place}: "{name}" is a setting of {owners[name]}, which no run here has')
