"""Choosing the device, and computing on it at the recipe's precision.

These helpers hide the differences between a CPU and CUDA: in setting up, copying, waiting, and
reading memory and power. A study that asks for CUDA never falls back to the CPU.
"""

import ctypes
import functools
import math
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trunkline.base import deadline
from trunkline.base.errors import InputError
from trunkline.spec.base import Device, Precision
from trunkline.store.provenance import cpu_name
from trunkline.train.ranks import Ranks

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def open_device(
    name: Device, threads: int, place: str, deterministic: bool = False, index: int = 0
) -> torch.device:
    """Set up this process for its device, and return that device."""
    torch.set_num_threads(threads)
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = (
            "no GPU is visible, or its driver is too old"
            if torch.version.cuda
            else "this torch was built without CUDA"
        )
        raise InputError(
            f'{place}: the study asks for "device: cuda", but on {platform.node()} {cause}. '
            'Run it where there is a GPU, or set "device: cpu".'
        )
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(f"{place}.ranks: {platform.node()} has only {count} GPU(s) for the ranks")
    torch.cuda.set_device(index)
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    return torch.device("cuda", index)


def keep_freed_memory() -> None:
    """Have glibc keep the pages of large tensors, which each step would else fault in again."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()


def free_bytes(device: torch.device, ranks: Ranks) -> float:
    """Find the free memory on the fullest of the ranks' cards. A CPU has no limit."""
    if device.type != "cuda":
        return math.inf
    return float(ranks.gathered([torch.cuda.mem_get_info(device)[0]]).min())


def host_peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def step_peak_mib(device: torch.device) -> float:
    """Read a GPU's peak memory since the last call, or on a CPU the process's peak so far."""
    if device.type == "cpu":
        return host_peak_mb()
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak / 2**20


@functools.cache
def _has_nvml(device: torch.device) -> bool:
    try:
        return device.type == "cuda" and torch.cuda.power_draw(device) > 0
    except Exception:  # NVML is not there, or this card does not report it.
        return False


def power_watts(device: torch.device) -> float:
    return torch.cuda.power_draw(device) / 1000 if _has_nvml(device) else math.nan


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def expect_many_shapes() -> None:
    """Keep attention away from cuDNN, which spends many steps' time to plan each shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the host through pinned memory, since a copy from any other makes the host wait."""
    if device.type != "cuda":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Take back the settings of torch, and the variables, that a user's function has changed."""
    dtype, precision = torch.get_default_dtype(), torch.get_float32_matmul_precision()
    threads, variables = torch.get_num_threads(), dict(os.environ)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(precision)
        torch.set_num_threads(threads)
        for name in os.environ.keys() - variables.keys() - {deadline.VARIABLE}:
            del os.environ[name]
