"""Starting a user's code so that each file that it opens comes before a judge."""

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
from typing import Any, Self

from trunkline.base.errors import InputError, warn
from trunkline.base.processes import end_with_parent
from trunkline.watch import kernel
from trunkline.watch.judge import GO_AHEAD, Answer, Opening

# Set to "python" where the kernel's filter is in the way: under it, setuid programs gain nothing.
WATCH_VARIABLE = "TRUNKLINE_WATCH"
SOCKET_VARIABLE = "TRUNKLINE_WATCH_SOCKET"
HOOK = Path(__file__).with_name("hook")
PYTHON_ONLY = (
    "the kernel does not report files here, so only those are checked that Python itself opens "
    "while it keeps PYTHONPATH"
)


@functools.cache
def _kernel_reports() -> bool:
    """Whether we hear of a program's files when we try. A container or a policy can prevent it."""
    heard: list[Opening] = []

    def note(opening: Opening) -> Answer:
        heard.append(opening)
        return GO_AHEAD

    with suppress(subprocess.SubprocessError), Watcher(note, by_kernel=True) as watcher:
        subprocess.run(["true"], preexec_fn=watcher.enter_child, check=False)
    return bool(heard)


def kernel_watches() -> bool:
    is_wanted = os.environ.get(WATCH_VARIABLE) != "python"
    return is_wanted and kernel.is_new_enough() and _kernel_reports()


def _is_git(pid: int) -> bool:
    """Whether a process is git, which loggers call and which reads every file that has changed."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/exe").readlink().name == "git"
    return False


class Watcher:
    """Answers for the children that call `enter_child` and have its `variables`.

    Once `answer` has raised, every child that opens a file is killed, so nothing more is stored.
    `check` raises that error, and so does leaving the block.
    """

    def __init__(self, answer: Callable[[Opening], Answer], by_kernel: bool | None = None) -> None:
        self._answer = answer
        self._by_kernel = kernel_watches() if by_kernel is None else by_kernel
        self._refusal: Exception | None = None
        self._stack = ExitStack()
        # Each child sends the file of its filter through these. No file at all ends the thread.
        self._ours, self._theirs = map(self._stack.enter_context, socket.socketpair())
        self._pythons = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> Self:
        if not self._by_kernel:
            warn(PYTHON_ONLY)
            # A socket's name must be short, and a job's TMPDIR can be long.
            folder = self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
            self._pythons.bind(f"{folder}/watch")
            self._pythons.listen(socket.SOMAXCONN)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._theirs.send(b"x")
            self._thread.join()
        self.check()

    def check(self) -> None:
        if self._refusal:
            raise self._refusal from None

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """A child's variables: those given, with any that the watch needs."""
        if self._by_kernel:
            return dict(given)
        paths = [str(HOOK), given.get("PYTHONPATH", os.getenv("PYTHONPATH"))]
        hooked = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        return {**given, **hooked, SOCKET_VARIABLE: self._pythons.getsockname()}

    def enter_child(self) -> None:
        """Call this in a child, between fork and exec."""
        if self._by_kernel:
            listener = kernel.install_filter()
            socket.send_fds(self._theirs, [b"x"], [listener])
            os.close(listener)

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

    def _decide(self, pid: int, opening: Opening) -> Answer:
        if not self._refusal:
            try:
                return self._answer(opening)
            except OSError:
                # The path is too long, or leads through a folder that is closed to us both.
                return GO_AHEAD
            except Exception as error:
                if _is_git(pid):
                    return GO_AHEAD
                self._refusal = error
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        return Answer(errno.EACCES)

    def _answer_python(self) -> None:
        connection, _ = self._pythons.accept()
        with suppress(OSError, ValueError), connection, connection.makefile("rb") as file:
            pid, flags, path = file.read().split(b" ", 2)
            opening = Opening(Path(os.fsdecode(path)), int(flags), can_swap=False)
            connection.sendall(b"%d" % self._decide(int(pid), opening).error)

    def _serve(self) -> None:
        waiting = select.poll()
        waiting.register(self._ours, select.POLLIN)
        if not self._by_kernel:
            waiting.register(self._pythons, select.POLLIN)
        while True:
            for file, event in waiting.poll():
                if file == self._ours.fileno():
                    _, listeners, _, _ = socket.recv_fds(self._ours, 1, 1)
                    if not listeners:
                        return
                    self._stack.callback(os.close, listeners[0])
                    waiting.register(listeners[0], select.POLLIN)
                elif file == self._pythons.fileno():
                    self._answer_python()
                elif event & select.POLLIN:
                    kernel.answer_one(file, self._decide)
                else:
                    # All the processes under that filter have ended.
                    waiting.unregister(file)
