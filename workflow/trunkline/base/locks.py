"""Locks that the system frees when their holder dies."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trunkline.base.errors import InputError

NO_FLOCK = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK)


@contextmanager
def flock(path: Path, seconds: float = -1) -> Iterator[None]:
    """Hold a lock. Raises filelock's `Timeout` after waiting this long, or by default waits on.

    There is no falling back to a marker file, which a killed job would leave behind for good.
    """
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds, poll_interval=0.2)
    except OSError as error:
        if isinstance(error, Timeout) or error.errno not in NO_FLOCK:
            raise
        raise InputError(
            f"{path.parent}: this file system has no flock ({error.strerror}), so two jobs could "
            "train one run. Use NFS 4, a local disk, or Lustre that is mounted with flock."
        ) from None
    try:
        yield
    finally:
        lock.release()
