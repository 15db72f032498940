"""A job's child processes: they end with it, and hand it the cause when they fail."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trunkline import deadline, errors

PR_SET_PDEATHSIG = 1
PARENT_VARIABLE = "TRUNKLINE_PARENT"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
POLL_SECONDS = 0.05
# How long the others get to notice and leave, once one process has failed.
GRACE_SECONDS = 3.0


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(threads))


@contextmanager
def child_process(mailbox: Path) -> Iterator[None]:
    """The body of a child. If it fails, the cause goes into `mailbox` for `supervise`."""
    # An orphan would go on using the cores or the GPU that the next attempt needs.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.environ.get(PARENT_VARIABLE, "") not in ("", str(os.getppid())):
        sys.exit(1)
    deadline.heed_warnings()
    try:
        with errors.naming_os_errors():
            yield
    except Exception as error:
        ours = isinstance(error, errors.TrunklineError)
        if not ours:
            traceback.print_exc()
        message = str(error) if ours else f"{type(error).__name__}: {error}".splitlines()[0]
        letter = {"kind": type(error).__name__ if ours else None, "message": message}
        try:
            (mailbox / f"failure-{time.time_ns()}.json").write_text(json.dumps(letter))
        except OSError:
            print(message, file=sys.stderr)
        # At once: a rank that shuts down in order waits for the others, which wait for it.
        sys.stdout.flush()
        os._exit(1)


def _cause(mailbox: Path) -> errors.TrunklineError | None:
    """The first that we raised ourselves. Any other may only be the echo of a peer's end."""
    letters = []
    for path in sorted(mailbox.glob("failure-*.json")):
        with suppress(ValueError):
            letters.append(json.loads(path.read_text()))
    for letter in sorted(letters, key=lambda letter: not letter["kind"]):
        kind = getattr(errors, letter["kind"] or "", errors.InfrastructureError)
        return kind(letter["message"])
    return None


def supervise(
    children: Mapping[str, tuple[Sequence[str], Mapping[str, str]]], mailbox: Path, place: str
) -> None:
    """Run named (command, variables) side by side. If one fails, end all and raise its cause."""
    running: dict[str, subprocess.Popen[bytes]] = {}
    try:
        for name, (command, variables) in children.items():
            environment = {**os.environ, PARENT_VARIABLE: str(os.getpid()), **variables}
            running[name] = subprocess.Popen(command, env=environment)
        give_up, warned = float("inf"), False
        while None in (codes := [child.poll() for child in running.values()]):
            if any(codes):
                give_up = min(give_up, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() > give_up:
                break
            if deadline.time_is_up() and not warned:
                warned = True
                for child in running.values():
                    child.send_signal(signal.SIGURG)
            time.sleep(POLL_SECONDS)
    finally:
        for child in running.values():
            child.kill()
            child.wait()
    failed = [(code, name) for name, code in zip(running, codes, strict=True) if code]
    if not failed:
        return
    code, name = min(failed)
    if code > 0 and (cause := _cause(mailbox)):
        raise cause
    how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
    raise errors.InfrastructureError(f"{place}: {name} {how}. That is no result.")
