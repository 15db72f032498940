"""GPUs, known without torch: which this machine has, and what the data sheets say of each.

Planning and reports need a card's peak speed and memory, and may run where there is no GPU. So a
name that torch or the user gives is matched, word by word, against the table `CARDS`.
"""

import os
import re
from typing import NamedTuple

VISIBLE = "CUDA_VISIBLE_DEVICES"
GIB = 2**30
# What is left for tensors beside the driver's context and the error-correcting codes.
USABLE_SHARE = 0.94


class Card(NamedTuple):
    name: str
    # Dense TFLOP/s, with sums in fp32. A card that has no bf16 computes that as it does fp32.
    bf16: float
    fp32: float
    # For a card that is sold in several sizes, the largest.
    gib: int

    def flops(self, precision: str) -> float:
        return 1e12 * (self.bf16 if precision == "bf16" else self.fp32)

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_SHARE * self.gib * GIB)


# From NVIDIA's data sheets. The first name that matches counts.
CARDS = (
    Card("B200", 2250, 75, 180),
    Card("GH200", 989, 67, 96),
    Card("H200 NVL", 835, 60, 141),
    Card("H200", 989, 67, 141),
    Card("H100 PCIe", 756, 51, 80),
    Card("H100 NVL", 835, 60, 94),
    Card("H100", 989, 67, 80),
    Card("A100", 312, 19.5, 80),
    Card("L40S", 362, 91.6, 48),
    Card("L40", 181, 90.5, 48),
    Card("L4", 121, 30.3, 24),
    Card("A40", 150, 37.4, 48),
    Card("A30", 165, 10.3, 24),
    Card("A10", 125, 31.2, 24),
    Card("A6000", 155, 38.7, 48),
    Card("5090", 209, 104.8, 32),
    Card("4090", 165, 82.6, 24),
    Card("3090", 71, 35.6, 24),
    Card("V100", 15.7, 15.7, 32),
    Card("T4", 8.1, 8.1, 16),
)


def visible_cards() -> list[str]:
    """List the GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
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


def named_gib(text: str) -> int | None:
    """Read the memory size from a name such as `a100-40gb`, if it has one."""
    found = re.search(r"(?<![a-z\d])(\d{1,4}) ?gi?b?(?![a-z\d.])", text.lower())
    return int(found[1]) or None if found else None


def card_named(text: str) -> Card | None:
    """Find the known card in a name that torch or a user gives. A MIG slice gives None."""
    words = set(re.split(r"[^a-z\d]+|(?<=rtx)|(?<=\dx)", text.lower()))
    if "mig" in words or re.search(r"\dg\.\d+gb", text.lower()):
        return None
    for card in CARDS:
        if words.issuperset(card.name.lower().split()):
            return card._replace(gib=named_gib(text) or card.gib)
    return None


def peak_flops(device_name: str, precision: str) -> float | None:
    """Look up a card's peak FLOP/s at this precision, or None for an unknown card."""
    card = card_named(device_name)
    return card.flops(precision) if card else None
