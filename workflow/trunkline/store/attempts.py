"""Every attempt at a job, failed ones too: where it ran, for how long, and how it ended.

Unlike an entry, an attempt's file is rewritten while the job runs, so that a job that is killed
without a word has still left its device time behind. An attempt that ends well becomes a line
of a journal and its folder goes, since clusters have quotas on the number of files.
"""

import functools
import json
import os
import platform
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trunkline.base import progress
from trunkline.base.errors import OutOfTimeError, StoppedError, TrunklineError, naming_os_errors
from trunkline.base.progress import Report
from trunkline.store.entries import parsed, paths_in, stamp, write_json
from trunkline.store.provenance import ATTEMPT_VARIABLE
from trunkline.store.store import Store

HEARTBEAT_SECONDS = 5.0
JOURNAL = "finished.jsonl"


@dataclass
class Attempt:
    identity: str
    label: str
    device: str
    devices: int
    log: str | None
    # The states and data that it needs while it runs.
    uses: list[str]
    # The runs whose weights it reads or writes.
    holds: list[str] = field(default_factory=list)
    # The root of its study, and the section there.
    root: str = ""
    section: str = ""
    host: str = field(default_factory=platform.node)
    job_id: str | None = field(default_factory=lambda: os.environ.get("SLURM_JOB_ID"))
    started: float = field(default_factory=time.time)
    seconds: float = 0.0
    # Or "finished", "paused" (out of time or stopped, and saved), "failed" or "killed".
    state: str = "running"
    cause: str | None = None
    progress: Report | None = None

    @property
    def device_hours(self) -> float:
        return self.devices * self.seconds / 3600


@contextmanager
def recording(store: Store, attempt: Attempt) -> Iterator[Path]:
    """Record what happens inside. Yields a folder that the job's processes can share."""
    name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
    folder = store.root / "attempts" / attempt.identity / name
    ended = threading.Event()

    def write() -> None:
        attempt.seconds = time.time() - attempt.started
        write_json(folder / "attempt.json", vars(attempt))

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with suppress(TrunklineError):
                write()

    write()
    own = {progress.FILE_VARIABLE: str(folder / "progress.json"), ATTEMPT_VARIABLE: str(folder)}
    # One attempt can hold another.
    outer = {name: os.environ[name] for name in own if name in os.environ}
    os.environ.update(own)
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        with naming_os_errors():
            yield folder
        attempt.state = "finished"
    except BaseException as error:
        attempt.state = "paused" if type(error) in (OutOfTimeError, StoppedError) else "failed"
        attempt.cause = str(error) if isinstance(error, TrunklineError) else repr(error)
        raise
    finally:
        del os.environ[progress.FILE_VARIABLE], os.environ[ATTEMPT_VARIABLE]
        os.environ.update(outer)
        ended.set()
        heart.join()
        # On a full disk, the job's own error is the one to report.
        with suppress(TrunklineError):
            write()
    # Without the journal, the folder tells the same.
    with suppress(TrunklineError, OSError):
        with store.lock("attempts"), (folder.parents[1] / JOURNAL).open("a") as journal:
            # On a line of its own, even after one that a kill has cut short.
            journal.write(f"\n{json.dumps(vars(attempt))}")
        shutil.rmtree(folder)
        folder.parent.rmdir()


@functools.lru_cache(1)
def _read_journal(path: Path, *_stamp: int) -> dict[str, list[Attempt]]:
    found: dict[str, list[Attempt]] = {}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, TypeError):
            attempt = parsed(Attempt, line)
            found.setdefault(attempt.identity, []).append(attempt)
    return found


def _journal(store: Store) -> dict[str, list[Attempt]]:
    """Read the attempts that ended well, by their jobs' identities."""
    path = store.root / "attempts" / JOURNAL
    return _read_journal(path, *stamp(path)) if path.is_file() else {}


def attempts(store: Store, identity: str) -> list[Attempt]:
    """List the attempts at one job, oldest first.

    An attempt that says that it runs, while nobody holds its lock, is reported as killed.
    """
    by_start = {}
    for path in paths_in(store.root / "attempts" / identity, "*/attempt.json"):
        with suppress(OSError, ValueError, TypeError):
            attempt = parsed(Attempt, path.read_bytes())
            by_start[attempt.started] = attempt
            attempt.progress = parsed(Report, path.with_name("progress.json").read_bytes())
    by_start |= {attempt.started: attempt for attempt in _journal(store).get(identity, ())}
    found = [by_start[start] for start in sorted(by_start)]
    for attempt in found:
        if attempt.state == "running" and not (attempt is found[-1] and store.is_locked(identity)):
            attempt.state = "killed"
            attempt.cause = "killed from outside: cancelled, or past a limit on time or memory"
    return found


def all_attempts(store: Store) -> list[Attempt]:
    names = {*store.names("attempts"), *_journal(store)}
    return [attempt for name in sorted(names) for attempt in attempts(store, name)]


def running(store: Store) -> list[Attempt]:
    tried = (each for path in store.root.glob("attempts/*/") for each in attempts(store, path.name))
    return [attempt for attempt in tried if attempt.state == "running"]
