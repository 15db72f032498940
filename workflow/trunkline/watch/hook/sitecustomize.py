"""Where the kernel cannot tell, each Python that finds this on its path reports what it opens.

It runs in users' interpreters, so it imports only the standard library, and suits Python 3.8.
"""

from __future__ import annotations

import os
import socket
import sys
from importlib import machinery, util
from typing import Any

ADDRESS = os.environ.get("TRUNKLINE_WATCH_SOCKET")


def report(event: str, arguments: tuple[Any, ...]) -> None:
    """Ask the job whether a file may be opened, and raise the error that it answers with."""
    if event == "open" and not isinstance(arguments[0], int):
        name, flags = arguments[0], arguments[2]
    elif event == "import" and arguments[1]:
        name, flags = arguments[1], os.O_RDONLY
    else:
        return
    path = os.path.join(os.getcwdb(), os.fsencode(name))
    with socket.socket(socket.AF_UNIX) as job:
        job.connect(ADDRESS or "")
        job.sendall(b"%d %d %s" % (os.getpid(), flags, path))
        job.shutdown(socket.SHUT_WR)
        error = int(job.recv(16))
    if error:
        raise OSError(error, os.strerror(error), name)


def run_the_next_one() -> None:
    """Run the sitecustomize that this one hides, if there is any."""
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))


if ADDRESS:
    sys.addaudithook(report)
run_the_next_one()
