"""Capping and metering memory: the process's own on a Linux CPU, the allocator's on CUDA.

On a CPU the cap is RLIMIT_DATA, and the peak is the kernel's high-water mark of resident memory. On
CUDA both go through torch's caching allocator. Figures count from a baseline, which `settle` takes
after imports and a warm-up.
"""

import ctypes
import errno
import gc
import re
import resource
from pathlib import Path

import torch

from trunkline.base.errors import InfrastructureError, InputError
from trunkline.train.device import M_MMAP_THRESHOLD, M_TRIM_THRESHOLD

MIB = 2**20
LARGEST_MMAP_THRESHOLD = 32 * MIB
# The most that the driver, the kernels and NCCL take on a GPU, outside the allocator.
CONTEXT_BYTES = 3072 * MIB
CLEAR_REFS = Path("/proc/self/clear_refs")
CPU_EXHAUSTED = re.compile(r"DefaultCPUAllocator|std::bad_alloc")
CUDA_EXHAUSTED = re.compile(r"CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED", re.I)


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found, field
    return int(found[1]) * 1024


class _Meter:
    def peak_mib(self) -> float:
        raise NotImplementedError

    def reset_peak(self) -> None:
        raise NotImplementedError

    def take_peak(self) -> float:
        peak = self.peak_mib()
        self.reset_peak()
        return peak


class CpuMemory(_Meter):
    """This process's own memory. It repeats only under `steering.PINNED_ALLOCATOR`."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.libc = ctypes.CDLL(None)
        if not (CLEAR_REFS.exists() and hasattr(self.libc, "malloc_trim")):
            raise InputError(
                f"{place}: on a CPU, memory can be capped and metered only on Linux with glibc. "
                'Leave "variants" and "oom" out of the study on this machine.'
            )
        self.limits = resource.getrlimit(resource.RLIMIT_DATA)
        self.baseline = self.reserved = 0

    def _tidy(self) -> None:
        gc.collect()
        self.libc.malloc_trim(0)

    def settle(self) -> None:
        self._tidy()
        self.baseline, self.reserved = _status_bytes("RssAnon"), _status_bytes("VmData")
        self.reset_peak()

    def reset_peak(self) -> None:
        CLEAR_REFS.write_text("5")

    def peak_mib(self) -> float:
        # Pages of mapped files, such as library code, come and go as the system likes.
        mapped = _status_bytes("RssFile") + _status_bytes("RssShmem")
        return (_status_bytes("VmHWM") - mapped - self.baseline) / MIB

    def cap(self, mib: int) -> None:
        """Allow this much beyond the baseline, with what has been taken since."""
        self._tidy()
        limit, hard = self.reserved + mib * MIB, self.limits[1]
        total = resource.getpagesize() * self.libc.get_phys_pages()
        if mib * MIB > total or (hard != resource.RLIM_INFINITY and limit > hard):
            raise InputError(f"{self.place}: cap_mib {mib} is more than this machine allows")
        if _status_bytes("VmData") > limit:
            raise MemoryError
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        try:
            torch.empty((mib + 16) * MIB, dtype=torch.uint8)
        except RuntimeError:
            return
        raise InputError(f"{self.place}: this system does not enforce a memory cap (RLIMIT_DATA)")

    def lift(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self.limits)

    def unpin(self) -> None:
        """Let malloc reuse freed blocks again, up to the largest that it would keep by itself."""
        self.libc.mallopt(M_MMAP_THRESHOLD, LARGEST_MMAP_THRESHOLD)
        self.libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_MMAP_THRESHOLD)

    def ran_out(self, error: BaseException, cap: int | None) -> bool:
        if isinstance(error, OSError):
            return error.errno == errno.ENOMEM
        return isinstance(error, MemoryError) or bool(CPU_EXHAUSTED.search(str(error)))


class CudaMemory(_Meter):
    def __init__(self, device: torch.device, place: str) -> None:
        self.device, self.place = device, place
        self.baseline = self.reserved = 0

    def settle(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        self.baseline = torch.cuda.memory_allocated(self.device)
        self.reserved = torch.cuda.memory_reserved(self.device)
        self.reset_peak()

    def reset_peak(self) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)

    def peak_mib(self) -> float:
        return (torch.cuda.max_memory_allocated(self.device) - self.baseline) / MIB

    def reserved_peak_mib(self) -> float:
        """Read the peak with the allocator's cache, which is what the cap limits."""
        return (torch.cuda.max_memory_reserved(self.device) - self.reserved) / MIB

    def _room(self) -> tuple[int, int]:
        """Return the bytes that this process could have, and those that the card has."""
        free, total = torch.cuda.mem_get_info(self.device)
        return free + torch.cuda.memory_reserved(self.device), total

    def _crowded(self, within_reach: int) -> InfrastructureError:
        return InfrastructureError(
            f"{self.place}: only {within_reach // MIB:,} MiB of this GPU are within reach, so "
            "another process holds the rest. That is no result."
        )

    def cap(self, mib: int) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        limit, (within_reach, total) = self.reserved + mib * MIB, self._room()
        if limit > total - CONTEXT_BYTES // 4:
            raise InputError(f"{self.place}: cap_mib {mib} is more than this GPU can give")
        if limit > within_reach:
            raise self._crowded(within_reach)
        if torch.cuda.memory_reserved(self.device) > limit:
            raise torch.OutOfMemoryError("CUDA out of memory: the weights alone are over the cap")
        torch.cuda.set_per_process_memory_fraction(limit / total, self.device)

    def lift(self) -> None:
        torch.cuda.set_per_process_memory_fraction(1.0, self.device)

    def unpin(self) -> None:
        """CUDA's allocator is metered as it is, so there is nothing to undo."""

    def ran_out(self, error: BaseException, cap: int | None) -> bool:
        """Say whether the card ran out of memory. Raise if another process is the cause."""
        if not CUDA_EXHAUSTED.search(str(error)):
            return False
        within_reach, total = self._room()
        if within_reach < (self.reserved + cap * MIB if cap else total - CONTEXT_BYTES):
            raise self._crowded(within_reach)
        return True


Memory = CpuMemory | CudaMemory


def open_memory(device: torch.device, place: str) -> Memory:
    return CudaMemory(device, place) if device.type == "cuda" else CpuMemory(place)
