"""Libraries that only some studies need."""

import importlib
import sys
from types import ModuleType

from trunkline.base.errors import AbsentError

# What to install for each extra. The packages are named, since Trunkline itself may have come from
# a wheel or a URL that is long gone.
EXTRAS = {
    "data": "datasets openpyxl pyarrow zstandard",
    "logs": "google-crc32c tensorboard",
    "optimizers": "pytorch-optimizer schedulefree",
    "trackio": "trackio",
}
if sys.version_info < (3, 14):
    EXTRAS["data"] += " backports.zstd"


def lacking(module: str, extra: str, place: object) -> AbsentError:
    return AbsentError(f"{place}: this needs {module}. Run: pip install {EXTRAS[extra]}")


def optional(module: str, extra: str, place: object) -> ModuleType:
    """Import a module of an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise lacking(module, extra, place) from None
