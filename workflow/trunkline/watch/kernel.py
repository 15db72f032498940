"""Hearing from Linux of every file and connection that a tree of processes opens, in any language.

A seccomp filter holds each such call until we have answered it; see seccomp_unotify(2). That takes
no privileges. It guards against slips, and not against code that means to get round it.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trunkline.watch.calls import GO_AHEAD, Answer, Call, Kind


class Machine(NamedTuple):
    """A processor's number for seccomp, and those of its system calls."""

    architecture: int
    seccomp: int
    calls: dict[int, str]


# Those that are younger than both processors have one number on both.
YOUNG_CALLS = {437: "openat2", 439: "faccessat"}
X86_CALLS = {
    2: "open",
    4: "stat",
    6: "stat",
    21: "access",
    42: "connect",
    59: "execve",
    80: "chdir",
    82: "rename",
    83: "mkdir",
    87: "unlink",
    89: "readlink",
    217: "getdents",
    257: "openat",
    258: "mkdirat",
    262: "fstatat",
    263: "unlinkat",
    264: "renameat",
    267: "readlinkat",
    269: "faccessat",
    316: "renameat",
    332: "statx",
}
ARM_CALLS = {
    34: "mkdirat",
    35: "unlinkat",
    38: "renameat",
    48: "faccessat",
    49: "chdir",
    56: "openat",
    61: "getdents",
    78: "readlinkat",
    79: "fstatat",
    203: "connect",
    221: "execve",
    276: "renameat",
    291: "statx",
}
MACHINES = {
    "x86_64": Machine(0xC000003E, 317, X86_CALLS | YOUNG_CALLS),
    "aarch64": Machine(0xC00000B7, 277, ARM_CALLS | YOUNG_CALLS),
}
# By a call's name without its "at". Any other only looks.
KINDS: dict[str, Kind] = {
    "open": "open",
    "execve": "run",
    "getdents": "list",
    "mkdir": "make",
    "rename": "change",
    "unlink": "change",
}
# The calls that first name a folder to start from.
FROM_A_FOLDER = re.compile(r"(?!stat$).*at2?|statx")
# For those that can also ask about a file that is open already, the argument that says so.
FLAGS_ARGUMENT, AT_EMPTY_PATH = {"fstatat": 3, "statx": 2}, 0x1000
# The first that can hand over a file as the answer, and the first whose calls outlast a signal.
OLDEST_KERNEL, PATIENT_KERNEL = (5, 14), (5, 19)

# From linux/seccomp.h, linux/filter.h and linux/prctl.h.
PR_SET_NO_NEW_PRIVS, SET_MODE_FILTER = 38, 1
SPEC_ALLOW, NEW_LISTENER, WAIT_KILLABLE_RECV = 4, 8, 32
LOAD, JUMP_IF_EQUAL, JUMP_IF_SET, RETURN = 0x20, 0x15, 0x45, 0x06
RET_ALLOW, RET_TRACE, RET_USER_NOTIF = 0x7FFF0000, 0x7FF00000, 0x7FC00000
NOTIF_RECV, NOTIF_SEND, NOTIF_ADDFD = 0xC0502100, 0xC0182101, 0x40182103
NOTIF_SET_FLAGS, SYNC_WAKE_UP = 0x40082104, 1
FLAG_CONTINUE, ADDFD_FLAG_SEND = 1, 2
NOTIFICATION = struct.Struct("QIIiIQ6Q")
AT_FDCWD, PATH_MAX = -100, 4096
# Under these, "self" would mean us.
NO_FILES = re.compile(r"/proc/|/dev/(?!shm/)")


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def is_new_enough() -> bool:
    is_known = sys.platform == "linux" and platform.machine() in MACHINES
    return is_known and _kernel() >= OLDEST_KERNEL


def _program(machine: Machine, action: int) -> list[tuple[int, int, int, int]]:
    """Write the filter in BPF: take the action for the machine's calls, and allow all others."""
    allow, act = (RETURN, 0, 0, RET_ALLOW), (RETURN, 0, 0, action)
    program = [(LOAD, 0, 0, 4), (JUMP_IF_EQUAL, 1, 0, machine.architecture), allow, (LOAD, 0, 0, 0)]
    for number, name in machine.calls.items():
        then = [act]
        if name in FLAGS_ARGUMENT:
            flags = (LOAD, 0, 0, 16 + 8 * FLAGS_ARGUMENT[name])
            then = [flags, (JUMP_IF_SET, 0, 1, AT_EMPTY_PATH), allow, act]
        program += [(JUMP_IF_EQUAL, 0, len(then), number), *then]
    return [*program, allow]


def install_filter(for_a_tracer: bool = False) -> int:
    """Put this process and all that it starts under the filter, and return the file to hear on."""
    machine = MACHINES[platform.machine()]
    program = _program(machine, RET_TRACE if for_a_tracer else RET_USER_NOTIF)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    flags = SPEC_ALLOW | NEW_LISTENER | (WAIT_KILLABLE_RECV if _kernel() >= PATIENT_KERNEL else 0)
    system = ctypes.CDLL(None, use_errno=True)
    system.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = 0 if for_a_tracer else flags
    listener = int(system.syscall(machine.seccomp, SET_MODE_FILTER, flags, header))
    if listener < 0:
        raise OSError(ctypes.get_errno(), "seccomp")
    # Since Linux 6.6, the caller and we can take turns on one core, which halves the wait.
    with suppress(OSError):
        if not for_a_tracer:
            fcntl.ioctl(listener, NOTIF_SET_FLAGS, SYNC_WAKE_UP)
    return listener


def _read(pid: int, address: int, size: int) -> bytes:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)


def _path(pid: int, name: str, arguments: list[int]) -> str:
    """Take the next path from a call's arguments."""
    if name == "getdents":
        return os.readlink(f"/proc/{pid}/fd/{arguments[0]}")  # noqa: PTH115
    has_folder = FROM_A_FOLDER.fullmatch(name)
    folder = ctypes.c_int(arguments.pop(0)).value if has_folder else AT_FDCWD
    path = os.fsdecode(_read(pid, arguments.pop(0), PATH_MAX).partition(b"\0")[0])
    if path.startswith("/"):
        return path
    start = Path(f"/proc/{pid}/{'cwd' if folder == AT_FDCWD else f'fd/{folder}'}").readlink()
    return str(start / path)


def _connection(pid: int, file: int, address: int) -> Iterator[Call]:
    """Report a connection over TCP. One over UDP only asks for a name or a route."""
    start = _read(pid, address, 8)
    family, port = int.from_bytes(start[:2], sys.byteorder), int.from_bytes(start[2:4], "big")
    if family not in (socket.AF_INET, socket.AF_INET6):
        return
    if os.getxattr(f"/proc/{pid}/fd/{file}", "system.sockprotoname").startswith(b"TCP"):
        host = start[4:] if family == socket.AF_INET else _read(pid, address + 8, 16)
        words = socket.inet_ntop(family, host).removeprefix("::ffff:")
        yield Call("dial", pid, Path(f"{words}:{port}"))


def _calls(pid: int, name: str, arguments: list[int]) -> Iterator[Call]:
    if name == "connect":
        yield from _connection(pid, *arguments[:2])
        return
    path = _path(pid, name, arguments)
    kind = KINDS.get(name.removesuffix("2").removesuffix("at"), "look")
    # Most calls of all are an import's looks at libraries.
    if NO_FILES.match(path) or (kind in ("look", "list") and "/site-packages/" in path):
        return
    flags = arguments[0] if kind == "open" else os.O_DIRECTORY if kind == "list" else os.O_RDONLY
    if name == "openat2":
        flags = int.from_bytes(_read(pid, flags, 8), sys.byteorder)
    yield Call("look" if flags & os.O_PATH else kind, pid, Path(path), flags, kind == "open")
    if name.startswith("rename"):
        yield Call(kind, pid, Path(_path(pid, name, arguments)))


def calls_of(pid: int, number: int, arguments: list[int]) -> list[Call]:
    """Translate a system call. A renaming gives two calls, one for each name."""
    try:
        return list(_calls(pid, MACHINES[platform.machine()].calls[number], arguments))
    except (OSError, OverflowError):  # A process can hide its memory, as ssh does.
        return []


def _send(listener: int, request: int, answer: Answer, flags: int) -> None:
    if answer.instead:
        with suppress(OSError), answer.instead.open("rb") as file:
            handed = (request, ADDFD_FLAG_SEND, file.fileno(), 0, flags & os.O_CLOEXEC)
            fcntl.ioctl(listener, NOTIF_ADDFD, struct.pack("QIIII", *handed))
            return
        # With no answer at all, the caller would wait for ever.
        answer = Answer(errno.EIO)
    reply = struct.pack("QqiI", request, 0, -answer.error, 0 if answer.error else FLAG_CONTINUE)
    fcntl.ioctl(listener, NOTIF_SEND, reply)


def answer_one(listener: int, decide: Callable[[Call], Answer]) -> None:
    """Take one call, and answer it as `decide` says."""
    received = bytearray(NOTIFICATION.size)
    # The caller may have been interrupted or killed meanwhile.
    with suppress(FileNotFoundError, InterruptedError):
        fcntl.ioctl(listener, NOTIF_RECV, received)
        request, pid, _, number, _, _, *arguments = NOTIFICATION.unpack(received)
        answer, flags = GO_AHEAD, 0
        for call in calls_of(pid, number, arguments):
            answer, flags = decide(call), call.flags
        with suppress(ProcessLookupError):
            _send(listener, request, answer, flags)
