"""Keeping the start of a job short, and its garbage collector out of the way."""

import functools
import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def large_imports() -> Iterator[None]:
    """Hide imported objects from the garbage collector, which spends a second on torch's alone."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
def large_module(name: str) -> ModuleType:
    """Import a module that brings torch. Once only: what is alive then is never collected."""
    with large_imports():
        return importlib.import_module(name)


def release_memory() -> None:
    """Free the memory of a finished run in this process, for the next run or for a child."""
    torch = sys.modules.get("torch")
    if torch:
        # A run and its trainer hold each other, so only a collection frees them.
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would go through millions of rows again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
