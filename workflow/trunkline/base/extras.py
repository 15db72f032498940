"""Libraries that only some studies need."""

import importlib
import sys
from types import ModuleType

from trunkline.base.errors import InputError

# By their packages, since Trunkline may have come from a wheel or a URL that is long gone.
EXTRAS = {
    "data": "datasets openpyxl pyarrow zstandard"
    + " backports.zstd" * (sys.version_info < (3, 14)),
    "logs": "google-crc32c tensorboard",
    "trackio": "trackio",
}


def lacking(module: str, extra: str, place: object) -> InputError:
    return InputError(f"{place}: this needs {module}. Run: pip install {EXTRAS[extra]}")


def optional(module: str, extra: str, place: object) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise lacking(module, extra, place) from None
