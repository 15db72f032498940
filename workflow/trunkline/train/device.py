"""Choosing the device, and computing on it at the recipe's precision."""

import os
import platform
from pathlib import Path

import torch

from trunkline.errors import InputError
from trunkline.spec.base import Device, Precision


def open_device(
    name: Device, threads: int, place: str, deterministic: bool = False
) -> torch.device:
    torch.set_num_threads(threads)
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this torch was built without CUDA"
        raise InputError(
            f'{place}: the study asks for "device: cuda", but on {platform.node()} {cause}. '
            'Run it where there is a GPU, or set "device: cpu".'
        )
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    return torch.device("cuda", torch.cuda.current_device())


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
