"""Moving tensors off the device between the phases that need them.

A GPU's go to the host. Where the CPU is the device, a temporary file stands in for the host. Only
their storage is emptied, so whoever holds a tensor, FSDP2 included, finds it whole afterwards.
"""

import ctypes
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage


def _bytes(storage: UntypedStorage) -> Any:
    """A storage's memory as a buffer. After a view from NumPy it could never be resized."""
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


class Offload:
    def __init__(self, tensors: Callable[[], Iterable[Tensor]], enabled: bool) -> None:
        self.tensors, self.enabled = tensors, enabled
        # Each storage with its size, and for a GPU's its copy on the host.
        self._parked: list[tuple[UntypedStorage, int, UntypedStorage | None]] = []
        self._file: Any = None

    def park(self) -> None:
        if not self.enabled:
            return
        for tensor in self.tensors():
            storage = tensor.untyped_storage()
            size = storage.nbytes()
            if not size:
                continue
            copy = None
            if tensor.is_cuda:
                copy = torch.empty(size, dtype=torch.uint8, pin_memory=True).untyped_storage()
                copy.copy_(storage)
            else:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(_bytes(storage))
            self._parked.append((storage, size, copy))
            storage.resize_(0)

    def fetch(self) -> None:
        if self._file:
            self._file.seek(0)
        for storage, size, copy in self._parked:
            storage.resize_(size)
            if copy is None:
                self._file.readinto(_bytes(storage))
            else:
                storage.copy_(copy)
        if self._file:
            self._file.close()
        self._parked, self._file = [], None

    @contextmanager
    def on_device(self) -> Iterator[None]:
        self.fetch()
        yield
        self.park()
