"""The environment variables that steer allocators and kernels.

A job inherits the shell's. Those that decide its result are in its recipe, and the job sets them as
they were planned. All are named in its record.
"""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

# These change the precision of a GPU's products, and with it any loss.
PRECISION = "NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
# These change memory or time, which are a pair's result.
ON_A_CPU = (
    r"PYTORCH_(\w+_)?ALLOC_CONF|PYTORCH_NO_\w+_CACHING|MALLOC_\w+|MIMALLOC_\w+|TCMALLOC_\w+"
    r"|PYTHONMALLOC|THP_MEM_ALLOC_ENABLE|MKL_(DISABLE_FAST_MM|ENABLE_INSTRUCTIONS|CBWR)"
    r"|ATEN_CPU_CAPABILITY|(ONEDNN|DNNL)_(MAX_CPU_ISA|DEFAULT_FPMATH_MODE)"
    r"|TORCH(DYNAMO|_COMPILE)_DISABLE|TORCHINDUCTOR_(?!CACHE_DIR|COMPILE_THREADS)\w+"
)
ON_A_GPU = (
    rf"{ON_A_CPU}|{PRECISION}|CUBLAS(LT)?_WORKSPACE_\w+|CUDA_(LAUNCH_BLOCKING|MODULE_LOADING)"
    r"|CUDA_DEVICE_MAX_CONNECTIONS|TORCH_(CUDNN|BLAS)_\w+|TORCH_NCCL_AVOID_RECORD_STREAMS"
    r"|NCCL_(ALGO|PROTO|BUFFSIZE|CUMEM_ENABLE|NVLS_ENABLE|P2P_DISABLE|M(IN|AX)_NCHANNELS)"
    r"|VLLM_(USE_\w+|ATTENTION_BACKEND)"
)
# Sites preload their own tools too, so it counts only where it names an allocator.
PRELOAD = "LD_PRELOAD"
# For every arm on a CPU: freed blocks go back to the system at once. Otherwise what malloc happens
# to keep decides the peak, and one cap gives both outcomes.
PINNED_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_ARENA_MAX": "1",
    "MKL_DISABLE_FAST_MM": "1",
}


class Steering(NamedTuple):
    """Which variables decide a job's result, as a pattern, and the values of those that are set."""

    names: str
    values: Mapping[str, str]


def inherited(names: str) -> dict[str, str]:
    """Collect this process's environment variables whose names match the pattern `names`."""
    found = {name: value for name, value in os.environ.items() if re.fullmatch(names, name)}
    if names not in ("", PRECISION) and "malloc" in os.getenv(PRELOAD, ""):
        found[PRELOAD] = os.environ[PRELOAD]
    return dict(sorted(found.items()))


def for_a_loss(device: str) -> str:
    """Return the pattern of the variables that can change a loss on this device."""
    return PRECISION if device == "cuda" else ""


def for_a_pair(device: str) -> str:
    """Return the pattern of the variables that can change a pair's memory or time."""
    return ON_A_GPU if device == "cuda" else ON_A_CPU


def apply(planned: Steering) -> None:
    """Give this process and its children the planned values, whatever the node has set."""
    for name in inherited(planned.names):
        del os.environ[name]
    os.environ.update(planned.values)
