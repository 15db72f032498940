"""A count sketch: a few signed sums of a vector, whose distances are those of the whole vectors.

It lets two processes compare their gradients, to about 10% of the gap, at any model size. The
signs and places come from a hash of each element's index, so they are computed on the vector's
own device and are the same under every version of torch.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

SIZE = 256
ELEMENTS_AT_A_TIME = 2**21
# The multipliers of SplitMix64, as signed integers, with the shift that follows each.
MIXING = (
    (0x9E3779B97F4A7C15 - 2**64, 30),
    (0xBF58476D1CE4E5B9 - 2**64, 27),
    (0x94D049BB133111EB - 2**64, 31),
)


def _hashed(indices: Tensor) -> Tensor:
    for multiplier, shift in MIXING:
        indices = indices * multiplier
        indices ^= indices >> shift
    return indices


def _sketch_part(part: Tensor, start: int) -> Tensor:
    """Sketch one part of the vector, whose first element has the index `start`."""
    rows = functional.pad(part, (0, -len(part) % SIZE)).view(-1, SIZE)
    draws = _hashed(torch.arange(start, start + rows.numel(), device=part.device)).view(-1, SIZE)
    # Each row is turned by its own amount, or one column of a matrix would fall into one sum.
    places = (torch.arange(SIZE, device=part.device) + (draws[:, :1] >> 1)) % SIZE
    signs = 1 - 2 * (draws & 1)
    return (rows.gather(1, places).double() * signs).sum(0)


def sketch(tensors: Iterable[Tensor]) -> list[float]:
    """Compute the count sketch of all the tensors' elements, taken as one vector."""
    sums, start = torch.zeros(SIZE, dtype=torch.float64), 1
    for tensor in tensors:
        of_parts = []
        for part in tensor.detach().flatten().split(ELEMENTS_AT_A_TIME):
            of_parts.append(_sketch_part(part, start))
            start += len(part) + SIZE
        sums += torch.stack(of_parts).sum(0).cpu()
    return sums.tolist()
