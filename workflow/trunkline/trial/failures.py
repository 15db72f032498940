"""Reading why another program ended. Only a device that ran out of memory is a result.

`Diagnosis` matches each line of output against the messages of torch, CUDA, vLLM and Slurm, and
then weighs what it saw against the exit code. A host that ran out, a kill or any other error is a
failure of the trial, and is not stored.
"""

import re
import signal
from dataclasses import dataclass

from trunkline.spec.cases import POOL_TOO_SMALL

COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What torchrun, Ray and srun put before a rank's lines.
PREFIXES = re.compile(
    r"^(?:\s*(?:\[(?:rank|default)\s?\d+\]:?|\([^()]*pid=\d+[^()]*\)|\d+:(?= )) ?)+"
)
GPU_OOM = re.compile(
    r"(?:CUDA|HIP|XPU) out of memory|(?i:(?:CUDA|HIP) error: out of memory)"
    r"|Triton Error \[(?:CUDA|HIP)\]:.*out of memory|CUDA driver error: out of memory"
    r"|CUDA_ERROR_OUT_OF_MEMORY|CUDNN_STATUS_(?:INTERNAL_ERROR_DEVICE_)?ALLOC(?:ATION)?_FAILED"
    r"|CUBLAS_STATUS_ALLOC_FAILED|Cuda failure (?:2 )?'out of memory'"
)
CPU_OOM = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|std::bad_alloc"
    r"|^(?:[\w.]+\._Array)?MemoryError\b|^OSError: \[Errno 12\]"
)
ENGINE_START = re.compile(
    "is less than desired GPU memory utilization|No available memory for the cache blocks"
    "|larger than the available KV cache memory|can be stored in KV cache"
)
HOST_RAM = re.compile(r"oom[_-]kill event|Out Of Memory|\bOUT_OF_MEMORY|node running low on memory")
BAD_IMPORT = re.compile(r"^(?:ImportError|ModuleNotFoundError)\b")
# A launcher's word that the first of its ranks to end was killed.
RANK_KILLED = re.compile(r"failed \(exitcode: -9\)")
RAISED = re.compile(r"^[\w.]*(?:Error|Exception)\b")
LONGEST_EVIDENCE = 300


def plain(line: str) -> str:
    return PREFIXES.sub("", COLOURS.sub("", line)).strip()


@dataclass(frozen=True)
class Ending:
    # Nothing, for a failure that is no result.
    status: str | None
    evidence: str


class Diagnosis:
    """Follows a log. A program that goes on to another phase has got over what it reported."""

    def __init__(self, device: str) -> None:
        # On a GPU, the host's own allocator running out is the machine's fault.
        self.device_oom = GPU_OOM if device == "cuda" else CPU_OOM
        self.host_oom = CPU_OOM if device == "cuda" else None
        self.ran_out: Ending | None = None
        self.fault = self.last_line = self.last_error = ""
        # Whether running out ended a process, whose peers may now wait for ever.
        self.fatal = self.declared = False

    def moved_on(self) -> None:
        self.ran_out, self.fault, self.last_error, self.fatal = None, "", "", False

    def declare(self, phase: str, evidence: str) -> None:
        """Take it as known that the program ran out, whatever its exit code will be."""
        self.ran_out, self.fatal, self.declared = Ending(f"{phase}_oom", evidence), True, True

    def read(self, line: str, phase: str) -> None:
        evidence, raised = line[:LONGEST_EVIDENCE], bool(RAISED.match(line))
        self.last_line = evidence or self.last_line
        self.last_error = evidence if raised else self.last_error
        if HOST_RAM.search(line) or (self.host_oom and raised and self.host_oom.search(line)):
            self.fault = f"the host ran out of memory ({evidence})"
        elif BAD_IMPORT.match(line) and self.ran_out:
            self.fault = f"an import failed ({evidence})"
        elif RANK_KILLED.search(line):
            self.fault = f"a rank was killed ({evidence})"
        elif ENGINE_START.search(line):
            self.ran_out = self.ran_out or Ending(POOL_TOO_SMALL, evidence)
        elif self.device_oom.search(line):
            if BAD_IMPORT.match(line):
                return
            self.ran_out = self.ran_out or Ending(f"{phase}_oom", evidence)
        else:
            return
        self.fatal |= raised

    def ending(self, code: int | None) -> Ending:
        """Judge the trial by its exit code, which is None if it hung after running out."""
        if code == 0 and not self.declared:
            return Ending("completed", "")
        if self.fault:
            return Ending(None, self.fault)
        if code in (-signal.SIGKILL, 128 + signal.SIGKILL):
            return Ending(None, "it was killed by signal 9")
        if code in (-signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGINT):
            return Ending(None, "it was told to stop")
        words = self.last_error or self.last_line or "it printed nothing"
        return self.ran_out or Ending(None, f"it ended with exit code {code} ({words})")
