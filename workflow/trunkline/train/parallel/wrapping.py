"""Spreading a model over ranks, with torch's DDP or FSDP2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trunkline.spec.base import Precision
from trunkline.train.ranks import Ranks

# Takes a module, and whether to shard it again after its forward pass.
Sharder = Callable[[nn.Module, bool], Any]


def replicated(module: nn.Module) -> nn.parallel.DistributedDataParallel:
    """Wrap a module in DDP. Every rank must have built it alike."""
    # Looking for unused weights also keeps DDP from regrouping its buckets after the first step,
    # which would make a resumed run round differently.
    return nn.parallel.DistributedDataParallel(
        module,
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
        broadcast_buffers=False,
        init_sync=False,
    )


def leave_whole(module: nn.Module, reshard: bool) -> None:
    """Shard nothing. This is the `Sharder` of a run without FSDP2."""


def sharder(device: torch.device, ranks: Ranks, precision: Precision) -> Sharder:
    """Set up FSDP2: fp32 master weights, compute in `precision`, gradients reduced in fp32.

    It reduces after every micro-batch, or each rank would hold whole gradients in between.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (ranks.count,))
    compute = torch.bfloat16 if precision == "bf16" else None
    policy = MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False)

    def shard(module: nn.Module, reshard: bool) -> Any:
        return fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)

    return shard


def reshard(root: nn.Module) -> None:
    for module in root.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]
