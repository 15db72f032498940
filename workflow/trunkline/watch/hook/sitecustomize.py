"""Each Python that finds this on its path tells the watch what only Python knows.

The kernel sees that a folder is listed, but not whether for an import or for which pattern, nor
whose code makes a connection. Where the kernel tells nothing, this reports opened files too. It
runs in users' interpreters, so it imports only the standard library, and suits Python 3.8.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import os
import sys
from importlib import machinery, util
from typing import Any

ADDRESS = os.environ.get("TRUNKLINE_WATCH_SOCKET", "")
REPORTS_FILES = bool(os.environ.get("TRUNKLINE_WATCH_FILES"))
STANDARD = os.path.dirname(os.__file__)
# These list a folder to find a module or the matches of a pattern, or to remove it.
SEARCHERS = {"importlib", "importlib_metadata", "pkgutil", "pkg_resources", "site", "glob"}
SEARCHING = {"_select_from", "_iterate_directories", "_rmtree_safe_fd", "_rmtree_safe_fd_step"}
# What these send and fetch decides no result, or is pinned, or stays among the job's processes.
TALKERS = {
    *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "swanlab", "trackio"),
    *("sentry_sdk", "tensorboard", "logging", "smtplib", "huggingface_hub", "transformers"),
    *("datasets", "tiktoken", "nltk", "torch", "ray", "vllm", "sglang", "deepspeed", "accelerate"),
    "multiprocessing",
}


def ask(kind: str, name: Any, flags: int = 0) -> None:
    """Tell the job of a call, and raise the error that it answers with."""
    path = os.fsencode(name)
    if kind not in ("connect", "talk"):
        path = os.path.join(os.getcwdb(), path)
    job = _socket.socket(_socket.AF_UNIX)
    try:
        job.connect(ADDRESS)
        job.sendall(b"%s %d %d %s" % (kind.encode(), _thread.get_native_id(), flags, path))
        job.shutdown(_socket.SHUT_WR)
        error = int(job.recv(16))
    except (OSError, ValueError):  # This process has outlived the job, or is on another node.
        return
    finally:
        job.close()
    if error:
        raise OSError(error, os.strerror(error), name)


def library_of(frame: Any) -> str:
    name = str(frame.f_globals.get("__name__")).partition(".")[0]
    return "importlib" if name.startswith("_frozen_importlib") else name


def is_the_users(frame: Any) -> bool:
    file = frame.f_code.co_filename
    is_installed = "-packages/" in file or file.startswith((STANDARD, sys.prefix + "/bin/"))
    is_ours = "/trunkline/" in file and library_of(frame) in ("trunkline", "__main__")
    return not (is_installed or is_ours or file.startswith("<frozen"))


def listing(name: Any, caller: Any) -> None:
    if isinstance(name, int):
        link = f"/proc/self/fd/{name}"
        name = os.readlink(link) if os.path.islink(link) else STANDARD
    name = os.fsdecode(name or ".")
    if "-packages" in name or name.startswith(STANDARD):
        return
    is_search = False
    # As far as the first frame outside the standard library.
    while caller and not is_search:
        is_search = library_of(caller) in SEARCHERS or caller.f_code.co_name in SEARCHING
        is_standard = caller.f_code.co_filename.startswith((STANDARD, "<frozen"))
        caller = is_standard and "-packages/" not in caller.f_code.co_filename and caller.f_back
    ask("search" if is_search else "list", name)


def connection(address: Any, frame: Any) -> None:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    # From the innermost frame of the user's. A library's trainer may have called that.
    own = next((at for at, each in enumerate(frames) if is_the_users(each)), None)
    libraries = set(map(library_of, frames[:own]))
    # A path that begins with hf:// is read at whichever commit the Hub has now.
    by_path = any("hf_file_system" in each.f_code.co_filename for each in frames[:own])
    is_users = TALKERS.isdisjoint(libraries) or (by_path and "datasets" not in libraries)
    ask("connect" if own is not None and is_users else "talk", f"{address[0]}:{address[1]}")


def report(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in EVENTS:
        return
    first = arguments[0]
    if event in ("os.listdir", "os.scandir"):
        listing(first, sys._getframe(1))
    elif event == "glob.glob/2" and arguments[2]:
        ask("glob", os.path.join(os.fsdecode(arguments[2]), os.fsdecode(first)))
    elif event.startswith("glob") and (event == "glob.glob/2" or sys.version_info < (3, 10)):
        ask("glob", first)
    elif event.startswith("pathlib"):
        ask("glob", os.path.join(first, "**" if event.endswith("rglob") else "", arguments[1]))
    elif event == "socket.connect":
        if first.type == _socket.SOCK_STREAM and isinstance(arguments[1], tuple):
            connection(arguments[1], sys._getframe(1))
    elif event == "open" and not isinstance(first, int):
        ask("open", first, arguments[2])
    elif event == "import" and arguments[1]:
        ask("open", arguments[1])


EVENTS = {
    *("os.listdir", "os.scandir", "socket.connect", "glob.glob", "glob.glob/2"),
    *("pathlib.Path.glob", "pathlib.Path.rglob"),
    *(("open", "import") if REPORTS_FILES else ()),
}


class LastFinder:
    """Looks for the file of a module that the user's code has not found, so the watch sees that."""

    @staticmethod
    def find_spec(name: str, path: Any = None, _: Any = None) -> None:
        frame: Any = sys._getframe(1)
        while frame and library_of(frame) == "importlib":
            frame = frame.f_back
        for folder in (path or sys.path) if frame and is_the_users(frame) else ():
            os.path.exists(os.path.join(folder, name.rpartition(".")[2] + ".py"))


def set_handler(number: int, handler: Any, set_plainly: Any = _signal.signal) -> Any:
    """A signal can cut short a call that waits for the watch, and Python tries only `open` again.

    So the kernel is to try it again, unless the signal is meant to end a wait.
    """
    before = set_plainly(number, handler)
    if number not in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGALRM):
        _signal.siginterrupt(number, False)
    return before


def run_the_next_one() -> None:
    """Run the sitecustomize that this one hides, if there is any."""
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))


if ADDRESS:
    sys.addaudithook(report)
    sys.meta_path.append(LastFinder)
    _signal.signal = set_handler
run_the_next_one()
