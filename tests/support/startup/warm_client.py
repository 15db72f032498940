"""Hand `python -m trunkline...` or `python -m snakemake` over to a fork of `warm_server`.

The fork gets this process's arguments, variables, folder and open files. This process stays in its
place, passes signals on, and ends as the fork does. It imports little, since it starts so often.
"""

import marshal
import os
import signal
import socket
import sys
import zlib
from importlib.machinery import PathFinder

PACKAGES = ("trunkline", "snakemake")
SCRIPTS = ("hf_trainer.py", "trl_check.py")
# Python, malloc or a library reads these once, so a fork could not heed other values.
READ_AT_START = ("PYTHON", "LANG", "LC_", "MALLOC_", "MKL_DISABLE_", "HF_", "TRITON_")
# The server sets these anew in each fork.
RENEWED = ("PYTHONPATH", "PYTHONSAFEPATH", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
RENEWED += ("HF_XET_HIGH_PERFORMANCE",)
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGURG)


def socket_path(folder):
    """The address of a server that started as this process did, and from the same code."""
    names = sorted(name for name in os.environ if name.startswith(READ_AT_START))
    variables = [(name, os.environ[name]) for name in names if name not in RENEWED]
    package = PathFinder.find_spec("trunkline")
    start = (sys.prefix, package and os.path.realpath(package.origin), variables)
    return f"{folder}/{zlib.crc32(ascii(start).encode())}"


def inherited_files():
    numbers = map(int, os.listdir("/proc/self/fd"))
    # The listing's own number is closed by now.
    return [number for number in numbers if os.path.lexists(f"/proc/self/fd/{number}")]


def what_to_run():
    """What the command line asks for, if that is one of our modules or a listed script."""
    words = sys.orig_argv[1:]
    if words[:1] == ["-P"]:
        words = words[1:]
    match words:
        case ["-m", module, *arguments] if module.partition(".")[0] in PACKAGES:
            path = sys.path if sys.flags.safe_path else [os.getcwd(), *sys.path]
            return {"module": module, "arguments": arguments, "path": path}
        case [script, *arguments] if os.path.basename(script) in SCRIPTS:
            own = [] if sys.flags.safe_path else [os.path.dirname(os.path.realpath(script))]
            path = [*own, *sys.path]
            return {"module": None, "script": script, "arguments": arguments, "path": path}
    return None


def hand_over(folder):
    """Returns only if no server fits, and Python then starts as usual."""
    request = what_to_run()
    if not request:
        return
    address = socket_path(folder)
    if not os.path.exists(address):
        return
    files = inherited_files()
    request |= {"variables": dict(os.environ), "directory": os.getcwd(), "files": files}
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [marshal.dumps(request)], files)
    fork = int(server.recv(32))
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(fork, number))
    end_with(int(server.recv(32)))


def end_with(code):
    """A negative code is a signal's number."""
    if code < 0:
        for number in PASSED_ON:
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
