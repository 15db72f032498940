"""This machine's GPUs, known without torch: which there are, and how fast they could be."""

import os
import re

VISIBLE = "CUDA_VISIBLE_DEVICES"
# Dense TFLOP/s in bf16 and in fp32, from NVIDIA's data sheets. The first name that matches counts.
PEAK_TERAFLOPS = {
    "H100 PCIe": (756, 51),
    "H100 NVL": (835, 60),
    "H200 NVL": (835, 60),
    "H100": (989, 67),
    "H200": (989, 67),
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
}


def visible_cards() -> list[str]:
    """The GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    if VISIBLE in os.environ:
        names = (name.strip() for name in os.environ[VISIBLE].split(","))
        return [name for name in names if name not in ("", "-1")]
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return [str(number) for number in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def peak_flops(device_name: str, precision: str) -> float | None:
    """A card's FLOP/s by its data sheet, if we know it. A slice of a card has no such figure."""
    for name, (bf16, fp32) in PEAK_TERAFLOPS.items():
        # So that an RTX A1000 is no A100.
        if re.search(rf"{name}\b", device_name) and "MIG" not in device_name:
            return 1e12 * (bf16 if precision == "bf16" else fp32)
    return None
