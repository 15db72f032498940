"""Why a job has not started: what Slurm last did with it, as the head process has seen."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from trunkline.base.errors import TrunklineError
from trunkline.store.attempts import attempts
from trunkline.store.entries import parsed, write_json
from trunkline.store.store import Store

# A job that is "rejected" is not submitted again.
Reason = Literal["refused", "rejected", "preempted"]


class Wait(NamedTuple):
    reason: Reason
    cause: str
    # The job's attempts until then. The next one ends the wait.
    attempts: int


def _path(store: Store, identity: str) -> Path:
    return store.root / "attempts" / identity / "wait.json"


def _attempts(store: Store, identity: str) -> int:
    return len(attempts(store, identity))


def note_wait(store: Store, identity: str, reason: Reason, cause: str) -> None:
    # It is only for `status`, and must not cost the job its place.
    with suppress(TrunklineError):
        write_json(
            _path(store, identity), Wait(reason, cause, _attempts(store, identity))._asdict()
        )


def current_wait(store: Store, identity: str) -> Wait | None:
    with suppress(OSError, ValueError, TypeError):
        wait = parsed(Wait, _path(store, identity).read_bytes())
        return wait if wait.attempts == _attempts(store, identity) else None
    return None


def note_submitted(store: Store, identity: str) -> None:
    """End a refusal. A job that was preempted goes on waiting, in the queue."""
    wait = current_wait(store, identity)
    if wait and wait.reason != "preempted":
        with suppress(OSError):
            _path(store, identity).unlink()
