"""A job's child processes: they end with it, and hand it the cause when they fail.

`supervise` starts the children and waits for them. Each runs inside `child_process`, which writes
any exception as JSON into a shared folder, the `mailbox`. When one child fails, its peers usually
fail too, so the parent kills them all and raises only the error that was the cause.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trunkline.base import deadline, errors, progress

PR_SET_PDEATHSIG = 1
PARENT_VARIABLE = "TRUNKLINE_PARENT"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
POLL_SECONDS = 0.05
# How long the others get to notice and leave, once one process has failed.
GRACE_SECONDS = 3.0

# A command with its variables, or a function to fork for.
Child = tuple[Sequence[str], Mapping[str, str]] | Callable[[], None]


def module_command(module: str, *arguments: object) -> list[str]:
    # With -P, no file in the working directory can pass for a library.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(threads))


def end_with_parent(by: int = signal.SIGKILL) -> None:
    """Have the system send this process a signal when its parent dies.

    An orphan would go on using the cores or the GPU that the next attempt needs.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, by)


def silence() -> None:
    """Drop this rank's output and progress reports, since the first rank speaks for all."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    os.environ.pop(progress.FILE_VARIABLE, None)


def post(error: Exception, mailbox: Path) -> None:
    """Write an error into the mailbox folder. Only a `TrunklineError` keeps its class."""
    kind = type(error).__name__
    letter = {"kind": kind, "message": str(error)}
    if not isinstance(error, errors.TrunklineError):
        letter = {"kind": "", "message": f"{kind}: {error}".splitlines()[0]}
    try:
        (mailbox / f"failure-{time.time_ns()}.json").write_text(json.dumps(letter))
    except OSError:
        print(letter["message"], file=sys.stderr)


@contextmanager
def child_process(mailbox: Path) -> Iterator[None]:
    """Run the body of a child, and write any failure into `mailbox` for `supervise`."""
    end_with_parent()
    if os.environ.get(PARENT_VARIABLE, "") not in ("", str(os.getppid())):
        sys.exit(1)
    deadline.heed_warnings()
    try:
        with errors.naming_os_errors():
            yield
    except Exception as error:
        # A peer's end is an error here too, and its traceback would only bury the cause.
        if not (isinstance(error, errors.TrunklineError) or _cause(mailbox)):
            traceback.print_exc()
        post(error, mailbox)
        # At once: a rank that shuts down in order waits for the others, which wait for it.
        sys.stdout.flush()
        os._exit(1)


def empty_mailbox(mailbox: Path) -> None:
    for path in mailbox.glob("failure-*.json"):
        path.unlink()


def _cause(mailbox: Path) -> errors.TrunklineError | None:
    """Find the error in the mailbox that explains a failure, if any was written.

    That is the first that we raised ourselves. Any other may only follow from a peer's exit.
    """
    letters = []
    for path in sorted(mailbox.glob("failure-*.json")):
        with suppress(ValueError):
            letters.append(json.loads(path.read_text()))
    if not letters:
        return None
    first = next((letter for letter in letters if letter["kind"]), letters[0])
    kind = getattr(errors, first["kind"], errors.InfrastructureError)
    return kind(first["message"])


def failure(codes: Mapping[str, int], mailbox: Path, place: str) -> errors.TrunklineError:
    """Make the error for children that ended with these exit codes, by their names."""
    # NCCL aborts a rank whose peer has gone. Any other signal came from outside.
    cause = _cause(mailbox)
    echoes = (-signal.SIGABRT,) if isinstance(cause, errors.RanOutError) else ()
    code, name = min((1 if code in echoes else code, name) for name, code in codes.items())
    if code > 0 and cause:
        return cause
    how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
    return errors.InfrastructureError(f"{place}: {name} {how}. That is no result.")


class _Fork:
    """A forked child, with those methods of a Popen that `supervise` uses."""

    def __init__(self, body: Callable[[], None]) -> None:
        parent = str(os.getpid())

        def run() -> None:
            os.environ[PARENT_VARIABLE] = parent
            body()

        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        self.kill, self.wait = self._process.kill, self._process.join

    def poll(self) -> int | None:
        return self._process.exitcode

    def send_signal(self, number: int) -> None:
        if self._process.pid and self.poll() is None:
            os.kill(self._process.pid, number)


Running = subprocess.Popen[bytes] | _Fork


def _start(child: Child, before_exec: Callable[[], None] | None) -> Running:
    if callable(child):
        return _Fork(child)
    command, variables = child
    environment = {**os.environ, PARENT_VARIABLE: str(os.getpid()), **variables}
    defers = deadline.defers_ctrl_c()

    def prepare() -> None:
        # Ctrl-C reaches a terminal's whole group, and this child is to save when we tell it to.
        if defers:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        if before_exec:
            before_exec()

    return subprocess.Popen(command, env=environment, preexec_fn=prepare)


def _watch(running: Mapping[str, Running]) -> dict[str, int]:
    """Wait until all have ended, or one has failed and the others have had their grace.

    Returns the exit codes of those that failed. The warning that time is up is passed on again
    and again, since a child that is still starting does not hear it.
    """
    give_up = float("inf")
    while True:
        codes = {name: child.poll() for name, child in running.items()}
        failed = {name: code for name, code in codes.items() if code}
        if failed:
            give_up = min(give_up, time.monotonic() + GRACE_SECONDS)
        if None not in codes.values() or time.monotonic() > give_up:
            return failed
        if deadline.time_is_up():
            for child in running.values():
                child.send_signal(signal.SIGURG)
        time.sleep(POLL_SECONDS)


def supervise(
    children: Mapping[str, Child],
    mailbox: Path,
    place: str,
    before_exec: Callable[[], None] | None = None,
) -> None:
    """Run named children side by side. If one fails, end all and raise its cause."""
    running: dict[str, Running] = {}
    try:
        for name, child in children.items():
            running[name] = _start(child, before_exec)
        failed = _watch(running)
    finally:
        for process in running.values():
            process.kill()
            process.wait()
    if failed:
        raise failure(failed, mailbox, place)
