"""Failures that the user is told about in one message, with no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class TrunklineError(Exception):
    exit_code: int


class InputError(TrunklineError):
    """What the user gave cannot be used. The message says where, what, and what to do."""

    exit_code = 2


class InfrastructureError(TrunklineError):
    """The machine failed, not the recipe. Nothing is cached, and another attempt may succeed."""

    exit_code = 3


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except TrunklineError as error:
        print(error, file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"{place}{error.strerror or error}", file=sys.stderr, flush=True)
        sys.exit(InfrastructureError.exit_code)
