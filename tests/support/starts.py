"""How the processes of a test start: warm by default, or cold, or cold and with a gate.

A warm process is a fork of a server that has imported the libraries (see `startup/`). It is not
its caller's child, and it has imported everything. So a test that kills processes, looks at their
tree, or is about what they import uses `cold`.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from trunkline.base.steering import PINNED_ALLOCATOR

STARTUP = Path(__file__).with_name("startup")
SOCKETS, GATE = "TEST_WARM_SOCKETS", "TEST_STEP_GATE"
COLD = {SOCKETS: ""}
# Importing a library can open a GPU, and CUDA does not survive a fork.
CAN_FORK = sys.platform == "linux" and not Path("/dev/nvidiactl").exists()


def pytest_configure(config):
    """Start the servers that all of pytest's workers share."""
    if hasattr(config, "workerinput"):
        return
    paths = [str(STARTUP), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # A job's watch would take that folder for code of the study's.
    os.environ["TRUNKLINE_IGNORE"] = str(STARTUP)
    stack = ExitStack()
    config.add_cleanup(stack.close)
    os.environ[SOCKETS] = stack.enter_context(tempfile.TemporaryDirectory(prefix="warm-"))
    stack.enter_context(warm_servers(sys.executable))


@contextmanager
def warm_servers(python):
    """Let an interpreter start warm: as usual, and with malloc set as for a pair's arms.

    A server imports nothing until a test first asks for it.
    """
    with ExitStack() as stack:
        if CAN_FORK:
            for variables in ({}, PINNED_ALLOCATOR):
                stack.enter_context(_server(python, variables))
        yield


@contextmanager
def _server(python, variables):
    # With pipes, since a fork's streams go on taking their files for what the server's were.
    server = subprocess.Popen(
        [python, STARTUP / "warm_server.py", os.environ[SOCKETS]],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert server.wait() == 0, server.stdout.read()
    try:
        yield
    finally:
        server.communicate()


def until(condition, seconds=240):
    end = time.monotonic() + seconds
    while True:
        found = condition()
        if found:
            return found
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(0.05)


@pytest.fixture
def cold(monkeypatch):
    """Every process of this test starts as it does for a user."""
    monkeypatch.setenv(SOCKETS, "")


class Gate:
    """Holds a run after chosen steps. The processes that heed it start cold."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = {GATE: str(folder)}
        self.processes = []

    def close_at(self, *steps):
        for step in steps:
            (self.folder / f"closed-{step}").touch()

    def open_at(self, step):
        (self.folder / f"closed-{step}").unlink()

    def wait_at(self, step, process, ranks=1):
        """Until this many ranks are held there. `process` is what started them."""

        def all_held():
            assert process.poll() is None, f"it ended before step {step}"
            return len(list(self.folder.glob(f"held-{step}-*"))) >= ranks

        until(all_held)

    def run_to(self, step, command, ranks=1):
        """Start a command, and return its process once it is held at the step."""
        self.close_at(step)
        process = subprocess.Popen(
            command,
            env=os.environ | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.processes.append(process)
        self.wait_at(step, process, ranks)
        return process


@pytest.fixture
def gate(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    yield gate
    for process in gate.processes:
        process.kill()
        process.wait()
