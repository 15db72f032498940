"""Compiling a model, in a process that may train many."""

import os
from collections.abc import Callable
from typing import Any

import torch

from trunkline.base.folders import COMPILED

# What the graphs that torch now holds were compiled for.
_compiled_for: str | None = None


def share_kernels() -> None:
    """Let the study's jobs share their compiled kernels.

    Call it before anything that imports the compiler, which would choose a folder for itself.
    """
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(COMPILED.absolute()))


def compiled(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    """Compile `function` as one graph. A run with the last run's `key` reuses its graphs.

    Any other run drops them, since torch keeps only eight for a function and then fails.
    """
    global _compiled_for
    if key != _compiled_for:
        torch.compiler.reset()
        _compiled_for = key
    return torch.compile(function, dynamic=False, fullgraph=True)
