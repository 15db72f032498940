"""The number of parameters of a user's model, which a child process builds once to count them."""

import subprocess
from contextlib import suppress

from trunkline.base.errors import InputError, TrunklineError
from trunkline.base.folders import WORK
from trunkline.base.processes import module_command
from trunkline.spec.base import digest
from trunkline.spec.files import Snapshot
from trunkline.spec.recipes import Function
from trunkline.store.entries import parsed, write_json

MOST_SECONDS = 300


def counted_parameters(function: Function, snapshot: Snapshot, place: str) -> int:
    """The count is remembered under the function's identity, and every job checks it."""
    path = WORK / "parameters" / f"{digest(function.plain())}.json"
    with suppress(OSError, ValueError):
        return parsed(int, path.read_bytes())
    module = "trunkline.train.count_parameters"
    command = module_command(module, snapshot.path, function.model_dump_json())
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        cause = f"it took over {MOST_SECONDS} seconds"
    else:
        if not done.returncode:
            count = int(done.stdout.split()[-1])
            with suppress(TrunklineError):
                write_json(path, count)
            return count
        cause = (done.stderr.strip() or f"exit code {done.returncode}").splitlines()[-1]
    raise InputError(
        f'{place}: "{function.name}" cannot be built here to be counted ({cause}), '
        'so give the model\'s "parameters"'
    )
