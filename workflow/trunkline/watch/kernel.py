"""Hearing from Linux of every file that a tree of processes opens, in whatever language.

A seccomp filter holds each such call until we have answered it; see seccomp_unotify(2). That takes
no privileges. It guards against slips, and not against code that means to get round it.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trunkline.watch.judge import GO_AHEAD, Answer, Opening


class Machine(NamedTuple):
    """A processor's number for seccomp, and those of its system calls."""

    architecture: int
    seccomp: int
    calls: dict[int, str]


MACHINES = {
    "x86_64": Machine(0xC000003E, 317, {2: "open", 59: "execve", 257: "openat", 437: "openat2"}),
    "aarch64": Machine(0xC00000B7, 277, {56: "openat", 221: "execve", 437: "openat2"}),
}
# The first that can hand over a file as the answer, and the first whose calls outlast a signal.
OLDEST_KERNEL, PATIENT_KERNEL = (5, 14), (5, 19)

# From linux/seccomp.h, linux/filter.h and linux/prctl.h.
PR_SET_NO_NEW_PRIVS, SET_MODE_FILTER = 38, 1
SPEC_ALLOW, NEW_LISTENER, WAIT_KILLABLE_RECV = 4, 8, 32
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
RET_ALLOW, RET_USER_NOTIF = 0x7FFF0000, 0x7FC00000
NOTIF_RECV, NOTIF_SEND, NOTIF_ADDFD = 0xC0502100, 0xC0182101, 0x40182103
FLAG_CONTINUE, ADDFD_FLAG_SEND = 1, 2
NOTIFICATION = struct.Struct("QIIiIQ6Q")
AT_FDCWD, PATH_MAX = -100, 4096


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def is_new_enough() -> bool:
    is_known = sys.platform == "linux" and platform.machine() in MACHINES
    return is_known and _kernel() >= OLDEST_KERNEL


def _program(machine: Machine) -> list[tuple[int, int, int, int]]:
    """The filter, in BPF: report the calls that open or run a file, and allow all others."""
    count = len(machine.calls)
    program = [(LOAD, 0, 0, 4), (JUMP_IF_EQUAL, 0, count + 1, machine.architecture)]
    program.append((LOAD, 0, 0, 0))
    program += [(JUMP_IF_EQUAL, count - at, 0, call) for at, call in enumerate(machine.calls)]
    return [*program, (RETURN, 0, 0, RET_ALLOW), (RETURN, 0, 0, RET_USER_NOTIF)]


def install_filter() -> int:
    """Put this process and all that it starts under the filter, and return the file to hear on."""
    machine = MACHINES[platform.machine()]
    program = _program(machine)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    flags = SPEC_ALLOW | NEW_LISTENER | (WAIT_KILLABLE_RECV if _kernel() >= PATIENT_KERNEL else 0)
    system = ctypes.CDLL(None, use_errno=True)
    system.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    listener = int(system.syscall(machine.seccomp, SET_MODE_FILTER, flags, header))
    if listener < 0:
        raise OSError(ctypes.get_errno(), "seccomp")
    return listener


def _read(pid: int, address: int, size: int) -> bytes:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)


def _opening(pid: int, call: str, arguments: list[int]) -> Opening | None:
    """What a call opens, unless that is a folder."""
    folder = AT_FDCWD
    if call.startswith("openat"):
        folder = ctypes.c_int(arguments.pop(0)).value
    name = os.fsdecode(_read(pid, arguments[0], PATH_MAX).partition(b"\0")[0])
    flags = os.O_RDONLY if call == "execve" else arguments[1]
    if call == "openat2":
        flags = int.from_bytes(_read(pid, flags, 8), sys.byteorder)
    # Under /proc and /dev, "self" would mean us.
    if flags & (os.O_DIRECTORY | os.O_PATH) or name.startswith(("/proc/", "/dev/")):
        return None
    path = Path(name)
    if not path.is_absolute():
        start = "cwd" if folder == AT_FDCWD else f"fd/{folder}"
        path = Path(f"/proc/{pid}/{start}").readlink() / path
    return Opening(path, flags, can_swap=call != "execve")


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


def answer_one(listener: int, decide: Callable[[int, Opening], Answer]) -> None:
    """Take one call, and answer it as `decide` says for its process and its file."""
    received = bytearray(NOTIFICATION.size)
    # The caller may have been interrupted or killed meanwhile.
    with suppress(FileNotFoundError, InterruptedError):
        fcntl.ioctl(listener, NOTIF_RECV, received)
        request, pid, _, number, _, _, *arguments = NOTIFICATION.unpack(received)
        opening = None
        # A process can hide its memory, as ssh does.
        with suppress(OSError, OverflowError):
            opening = _opening(pid, MACHINES[platform.machine()].calls[number], arguments)
        answer = decide(pid, opening) if opening else GO_AHEAD
        with suppress(ProcessLookupError):
            _send(listener, request, answer, opening.flags if opening else 0)
