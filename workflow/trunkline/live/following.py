"""Forwarding a run's logged values to its dashboards while it trains.

The run appends them to a file (`points.py`), and `following` starts a separate process
(`forward.py`) that reads it. So no dashboard can slow a run, add to its memory or end it, and an
arm's interpreter need not have either library.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trunkline.base.errors import warn
from trunkline.base.processes import module_command
from trunkline.spec.base import Spec
from trunkline.spec.jobs import Job

# How long a finished run waits for its last points to be forwarded.
CLOSING_SECONDS = 120
LONGEST_LABEL_BYTES = 200


class Followed(Spec):
    """A run to show, and where."""

    name: str
    config: dict[str, Any]
    # The file in which its points appear.
    source: Path
    tensorboard: Path | None
    trackio: str | None


def _name(label: str, identity: str) -> str:
    """Name a run by its label and the start of its identity, in a form fit for a folder."""
    plain = "".join(letter if letter.isprintable() and letter != "/" else "_" for letter in label)
    short = plain.encode()[:LONGEST_LABEL_BYTES].decode(errors="ignore")
    return f"{short} {identity[:8]}"


def _start(followed: Followed) -> "subprocess.Popen[bytes]":
    command = module_command("trunkline.live.forward")
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
    assert process.stdin
    process.stdin.write(followed.model_dump_json().encode() + b"\n")
    return process


def _finish(process: "subprocess.Popen[bytes]") -> None:
    try:
        process.communicate(timeout=CLOSING_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    if process.returncode:
        warn(f"some steps may not be shown: the process for that ended with {process.returncode}")


@contextmanager
def following(
    job: Job, label: str, identity: str, config: dict[str, Any], source: Path
) -> Iterator[None]:
    """Forward the points of `source`, if the study asks for that."""
    process = None
    if job.is_shown_live:
        followed = Followed(
            name=_name(label, identity),
            config=config,
            source=source,
            tensorboard=job.tensorboard,
            trackio=job.trackio,
        )
        try:
            process = _start(followed)
        except OSError as error:
            warn(f"the run is not shown while it trains: {error.strerror}")
    try:
        yield
    finally:
        if process:
            with suppress(OSError):
                _finish(process)
