"""Hearing of the same calls as `kernel` does, on a Linux before 5.14, such as RHEL 8's.

There the filter can only stop a call for a debugger; see ptrace(2). A debugger takes its children's
news from whoever else in its process waits for them, so it is a process of its own:
`python -m trunkline.watch.tracer ADDRESS`. It reads from its input which process to follow.
"""

import ctypes
import os
import platform
import signal
import socket
import sys
from contextlib import suppress

from trunkline.watch import kernel

# From linux/ptrace.h and linux/prctl.h.
CONTINUE, GET_REGISTERS, SET_REGISTERS, SEIZE, LISTEN = 7, 12, 13, 0x4206, 0x4208
# Follow every new thread and process, stop where the filter says, and kill them all if we die.
OPTIONS = 0x2 | 0x4 | 0x8 | 0x80 | 0x100000
EVENT_SECCOMP, EVENT_STOP, ALL_CHILDREN, PR_SET_PTRACER = 7, 128, 0x40000000, 0x59616D61
# Places in x86_64's user_regs_struct.
REGISTERS, RESULT, NUMBER, ARGUMENTS = 27, 10, 15, (14, 13, 12, 7, 9, 8)
system = ctypes.CDLL(None, use_errno=True)


def is_possible() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64"


def be_traced(tracer: int, line: socket.socket) -> None:
    """Call this in a child, between fork and exec."""
    system.prctl(PR_SET_PTRACER, tracer, 0, 0, 0)
    line.send(b"%d" % os.getpid())
    if not line.recv(1):
        raise OSError("this process may not be traced")
    kernel.install_filter(for_a_tracer=True)


def _ptrace(request: int, pid: int, data: int = 0) -> bool:
    return bool(system.ptrace(request, pid, None, ctypes.c_void_p(data)) == 0)


def _answer(pid: int, address: str) -> None:
    registers = (ctypes.c_ulong * REGISTERS)()
    if not _ptrace(GET_REGISTERS, pid, ctypes.addressof(registers)):
        return
    for call in kernel.calls_of(pid, registers[NUMBER], [registers[at] for at in ARGUMENTS]):
        if error := call.ask(address):
            # There is no call of this number, so the kernel returns what we put there.
            registers[NUMBER], registers[RESULT] = -1, -error
            _ptrace(SET_REGISTERS, pid, ctypes.addressof(registers))


def main(address: str) -> None:
    if not _ptrace(SEIZE, int(os.read(0, 32) or sys.exit()), OPTIONS):
        return
    os.write(0, b"x")
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, ALL_CHILDREN)
            if not os.WIFSTOPPED(status):
                continue
            event, number = status >> 16, os.WSTOPSIG(status)
            if event == EVENT_SECCOMP:
                _answer(pid, address)
            is_suspended = event == EVENT_STOP and number != signal.SIGTRAP
            _ptrace(LISTEN if is_suspended else CONTINUE, pid, 0 if event else number)


if __name__ == "__main__":
    main(sys.argv[1])
