"""Tensors that FSDP2 may have sharded, and files of tensors.

`local` and `whole` let other code treat plain and sharded tensors alike. States and weights are
saved as safetensors, and `in_files` divides a large model among files of about a gigabyte.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from trunkline.store.entries import DamagedEntryError

# Saving a file takes two copies of it on the host.
FILE_BYTES = 2**30
ROW_ALIGNMENT = 16


def padded_width(vocab_size: int) -> int:
    """Round a row of logits up to the width at which a GPU reads rows at full speed."""
    return -(-vocab_size // ROW_ALIGNMENT) * ROW_ALIGNMENT


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


@torch.no_grad()
def local(tensor: Any) -> Tensor:
    """Return this rank's shard under FSDP2, and else the tensor itself."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gather a tensor from every rank's shard. All ranks must call this together."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Move named tensors to the host, in groups that each fill a file."""
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if group and size + tensor.nbytes > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = tensor.cpu()
        size += tensor.nbytes
    if group:
        yield group


def save_tensors(tensors: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    on_host, addresses = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        # Safetensors refuses tensors that share memory, as tied weights do.
        address = tensor.untyped_storage().data_ptr()
        on_host[name] = tensor.clone() if address in addresses else tensor
        addresses.add(address)
    # Written by Python, so that a full disk is an OSError with its usual cause.
    path.write_bytes(save(on_host, metadata or None))


def read_state(path: Path) -> dict[str, Tensor]:
    """Map the tensors of a saved state's file from the disk."""
    try:
        return load_file(path)
    except FileNotFoundError:
        raise DamagedEntryError(f"{path.parent} is damaged: {path} is missing") from None
    except SafetensorError:
        raise DamagedEntryError(f"{path} is damaged: it is no state") from None
