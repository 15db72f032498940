"""Any optimizers with torch's interface as one of the loop's: torch's, a library's or a user's.

`TorchOptimizers` scales each group's learning rate by the schedule, and swaps in the averaged
weights of schedule-free optimizers. It saves their state as tensors and JSON, never as a pickle.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trunkline.base.errors import InputError

# The tensor of a state that holds, as the bytes of JSON, all that is not a tensor.
LAYOUT = "optimizer.layout"


class TorchOptimizers:
    """The lr that each group of parameters begins with is its peak."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], place: str) -> None:
        self.optimizers, self.place = optimizers, place
        self._peaks = [
            [float(group["lr"]) for group in optimizer.param_groups] for optimizer in optimizers
        ]
        # Schedule-free optimizers, which train on other weights than those that they end with.
        self.averaging: list[Any] = [
            each for each in optimizers if hasattr(each, "train") and hasattr(each, "eval")
        ]
        for optimizer in self.averaging:
            optimizer.train()

    def swap_in_averages(self) -> None:
        """Give the model its final weights. Training cannot go on exactly from those."""
        for optimizer in self.averaging:
            optimizer.eval()

    @contextmanager
    def averages_swapped_in(self) -> Iterator[None]:
        """Give the model its averaged weights for a while, and then exactly those that it had."""
        groups = (group for optimizer in self.averaging for group in optimizer.param_groups)
        before = [(w, w.detach().to("cpu", copy=True)) for group in groups for w in group["params"]]
        self.swap_in_averages()
        yield
        for optimizer in self.averaging:
            optimizer.train()
        for weight, value in before:
            weight.detach().copy_(value)

    def step(self, lr_factor: float) -> None:
        for optimizer, peaks in zip(self.optimizers, self._peaks, strict=True):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * lr_factor
            optimizer.step()

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        layout = json.dumps(_as_json(states, tensors, self.place))
        return tensors | {LAYOUT: torch.tensor(list(layout.encode()), dtype=torch.uint8)}

    def load(self, state: Mapping[str, Tensor], steps: int) -> None:
        layout = json.loads(bytes(state[LAYOUT].tolist()))
        for optimizer, saved in zip(self.optimizers, _from_json(layout, state), strict=True):
            optimizer.load_state_dict(saved)


def _as_json(value: Any, tensors: dict[str, Tensor], place: str) -> Any:
    """Convert a state to JSON, and move its tensors to `tensors`, so as to need no pickle."""
    if isinstance(value, Tensor):
        name = f"optimizer.{len(tensors)}"
        tensors[name] = value
        # A file holds it row by row, and a product with another layout rounds otherwise.
        is_transposed = value.dim() == 2 and value.mT.is_contiguous() and not value.is_contiguous()
        return {"tensor": name, "transposed": is_transposed}
    if isinstance(value, dict):
        return {"dict": [_as_json(list(item), tensors, place) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_as_json(item, tensors, place) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(
        f"{place}: the optimizer's state holds a {type(value).__name__}, which cannot be saved"
    )


def _from_json(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_from_json(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        tensor = tensors[value["tensor"]]
        return tensor.mT.contiguous().mT if value.get("transposed") else tensor.clone()
    if "dict" in value:
        return dict(_from_json(value["dict"], tensors))
    return tuple(_from_json(value["tuple"], tensors))
