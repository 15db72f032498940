"""Failures that the user is told about in one message, with no traceback.

An error's class gives the exit code, and says whether a retry could help. Commands run inside
`exit_on_error`, which prints the message. Libraries that only some studies need are imported
through `optional`, so that a missing one gives an error that says what to install.
"""

import errno
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class TrunklineError(Exception):
    exit_code = 3
    # Whether running the same job again could end otherwise.
    worth_a_retry = True


class InputError(TrunklineError):
    """What the user gave cannot be used. The message says where, what, and what to do."""

    exit_code = 2
    worth_a_retry = False


class AbsentError(InputError):
    """A file, folder, program or library that the study names is not on this machine."""


class InfrastructureError(TrunklineError):
    """The machine failed, not the recipe. Nothing is cached, and another attempt may succeed."""


class DiskFullError(TrunklineError):
    worth_a_retry = False


class RanOutError(TrunklineError):
    """A rank ran out of memory. The message is JSON: a pair's result, or the `most_rows` to try."""


class OutOfTimeError(TrunklineError):
    """The job's time is nearly up. Its work is saved, and the next job carries on."""


class StalledError(OutOfTimeError):
    """Time ran out with nothing gained, so a job of the same length would not help."""


class StoppedError(TrunklineError):
    """The user has stopped the job. What it could save is saved."""

    exit_code = 130


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def naming_os_errors(writing: Path | None = None) -> Iterator[None]:
    """Turn an OSError into one of ours that names the file.

    A failed write does not know its file, so `writing` says what was being made.
    """
    try:
        yield
    except OSError as error:
        path = writing or error.filename
        place = f"{path}: " if path else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(
                f"{place}the disk is full, or its quota is used up. What was stored before is "
                "whole. Free some space (see `trunkline gc`) and start again."
            ) from None
        raise InfrastructureError(f"{place}{error.strerror or error}") from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print one of our errors with no traceback, and exit with its code."""
    try:
        with naming_os_errors():
            yield
    except TrunklineError as error:
        print(error, file=sys.stderr, flush=True)
        sys.exit(error.exit_code)


# What to install for each extra. The packages are named, since Trunkline itself may have come from
# a wheel or a URL that is long gone.
EXTRAS = {
    "data": "datasets openpyxl pyarrow zstandard",
    "harness": "lm-eval accelerate",
    "logs": "google-crc32c tensorboard",
    "optimizers": "pytorch-optimizer schedulefree",
    "trackio": "trackio",
    "trl": "trl",
    "vllm": "'trl[vllm]'",
}
if sys.version_info < (3, 14):
    EXTRAS["data"] += " backports.zstd"


def lacking(module: str, extra: str, place: object) -> AbsentError:
    """Make the error for a missing module, with the command that installs its extra."""
    return AbsentError(f"{place}: this needs {module}. Run: pip install {EXTRAS[extra]}")


def optional(module: str, extra: str, place: object) -> ModuleType:
    """Import a module of an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise lacking(module, extra, place) from None
