"""Libraries that only some studies need."""

import importlib
from types import ModuleType

from trunkline.errors import InputError


def optional(module: str, extra: str, place: object) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise InputError(
            f"{place}: this needs {module}. In Trunkline's folder, run: pip install -e '.[{extra}]'"
        ) from None
