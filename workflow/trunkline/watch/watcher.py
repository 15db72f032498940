"""Starting a user's code so that each of its calls about a file comes before a judge.

A `Watcher` is a thread in the job. It hears of calls from the kernel's filter, from the tracer on
an older kernel, and from Python's hook, and holds each caller until the judge has answered.
"""

import errno
import functools
import os
import select
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal, Self, cast

from trunkline.base.errors import InputError
from trunkline.base.processes import end_with_parent, module_command
from trunkline.watch import kernel, tracer
from trunkline.watch.calls import GO_AHEAD, Answer, Call, Kind
from trunkline.watch.observed import UNVERIFIED, WATCH_VARIABLE, note

SOCKET_VARIABLE, FILES_VARIABLE = "TRUNKLINE_WATCH_SOCKET", "TRUNKLINE_WATCH_FILES"
HOOK = Path(__file__).with_name("hook")
PYTHON_ONLY = (
    "this system does not report the files that C or Rust opens, so a result of your own code "
    'could rest on one that is not in its identity. List all that it reads under "sources", and '
    f"then set {WATCH_VARIABLE}={UNVERIFIED}"
)
Way = Literal["kernel", "tracer", "hook"]


@functools.cache
def _works(way: Way) -> bool:
    """Whether we hear of a program's files when we try. A container or a policy can prevent it."""
    heard: list[Call] = []

    def hear(call: Call) -> Answer:
        heard.append(call)
        return GO_AHEAD

    with suppress(subprocess.SubprocessError), Watcher(hear, way) as watcher:
        subprocess.run(["true"], preexec_fn=watcher.enter_child, check=False)
    return bool(heard)


def best_way() -> Way | None:
    """Pick how this machine watches. The hook alone is not enough, unless the user has said so."""
    asked = os.environ.get(WATCH_VARIABLE)
    if asked == UNVERIFIED:
        return "hook"
    if asked != "python" and kernel.is_new_enough() and _works("kernel"):
        return "kernel"
    return "tracer" if tracer.is_possible() and _works("tracer") else None


class Watcher:
    """Answers for the child that calls `enter_child` and has its `variables`, and all it starts.

    Once `answer` has raised, every child that opens a file is killed, so nothing more is stored.
    `check` raises that error, and so does leaving the block.
    """

    def __init__(self, answer: Callable[[Call], Answer], way: Way | None = None) -> None:
        self._answer, self.way = answer, way or best_way()
        if self.way is None:
            raise InputError(f"{PYTHON_ONLY}.")
        self._refusal: Exception | None = None
        self._stack = ExitStack()
        # The child sends the file of its filter through these. No file at all ends the thread.
        self._ours, self._theirs = map(self._stack.enter_context, socket.socketpair())
        self._askers = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self.tracer = 0

    def __enter__(self) -> Self:
        # A socket's name must be short, and a job's TMPDIR can be long.
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        self._askers.bind(f"{folder}/watch")
        self._askers.listen(socket.SOMAXCONN)
        if self.way == "tracer":
            self._start_tracer()
        elif self.way == "hook":
            note(WATCH_VARIABLE, UNVERIFIED)
        self._thread.start()
        return self

    def _start_tracer(self) -> None:
        self._line, its = socket.socketpair()
        self._stack.enter_context(self._line)
        command = module_command(tracer.__name__, self._askers.getsockname())
        with its:
            process = subprocess.Popen(
                command, stdin=its.fileno(), start_new_session=True, preexec_fn=end_with_parent
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self.tracer = process.pid

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._theirs.send(b"x")
            self._thread.join()
        self.check()

    def check(self) -> None:
        if self._refusal:
            raise self._refusal from None

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """Add the variables that the watch needs to those of a child."""
        paths = [str(HOOK), given.get("PYTHONPATH", os.getenv("PYTHONPATH"))]
        return {
            **given,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            SOCKET_VARIABLE: self._askers.getsockname(),
            FILES_VARIABLE: "1" if self.way == "hook" else "",
        }

    def enter_child(self) -> None:
        """Call this in the child, between fork and exec."""
        if self.way == "kernel":
            listener = kernel.install_filter()
            socket.send_fds(self._theirs, [b"x"], [listener])
            os.close(listener)
        elif self.way == "tracer":
            tracer.be_traced(self.tracer, self._line)

    def start(
        self,
        words: Sequence[str],
        variables: Mapping[str, str],
        place: str,
        before_exec: Callable[[], None] | None = None,
        **options: Any,
    ) -> subprocess.Popen[bytes]:
        """Start a user's command under the watch, in a session of its own that ends with us."""

        def prepare() -> None:
            end_with_parent()
            self.enter_child()
            if before_exec:
                before_exec()

        try:
            return subprocess.Popen(
                words,
                env=os.environ | self.variables(variables),
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=prepare,
                **options,
            )
        except OSError as error:
            raise InputError(f'{place}: cannot run "{words[0]}": {error.strerror}') from None

    def _decide(self, call: Call) -> Answer:
        if not self._refusal:
            try:
                return self._answer(call)
            except (OSError, RuntimeError):
                # The path is too long, goes round in links, or is closed to us both.
                return GO_AHEAD
            except Exception as error:
                self._refusal = error
        with suppress(ProcessLookupError):
            os.kill(call.pid, signal.SIGKILL)
        return Answer(errno.EACCES)

    def _answer_asker(self) -> None:
        connection, _ = self._askers.accept()
        with suppress(OSError, ValueError), connection, connection.makefile("rb") as file:
            kind, pid, flags, path = os.fsdecode(file.read()).split(" ", 3)
            call = Call(cast(Kind, kind), int(pid), Path(path), int(flags))
            connection.sendall(b"%d" % self._decide(call).error)

    def _serve(self) -> None:
        waiting = select.poll()
        waiting.register(self._ours, select.POLLIN)
        waiting.register(self._askers, select.POLLIN)
        while True:
            for file, event in waiting.poll():
                if file == self._ours.fileno():
                    _, listeners, _, _ = socket.recv_fds(self._ours, 1, 1)
                    if not listeners:
                        return
                    self._stack.callback(os.close, listeners[0])
                    waiting.register(listeners[0], select.POLLIN)
                elif file == self._askers.fileno():
                    self._answer_asker()
                elif event & select.POLLIN:
                    kernel.answer_one(file, self._decide)
                else:
                    # All the processes under that filter have ended.
                    waiting.unregister(file)
