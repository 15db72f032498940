"""A user's function that looks inside a pretraining run every so often, and cannot change it.

It gets copies of the model and of the optimizer, and all generators are put back after it. The
steps at which it is called do not depend on the horizon, and its values travel with the run's
states. So a run that continues a trunk has those of a run from scratch.
"""

import copy
import inspect
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trunkline.base.errors import InputError, first_line, warn
from trunkline.spec.training_jobs import PretrainJob
from trunkline.store.entries import read_json, write_json
from trunkline.store.store import METRICS_FILE
from trunkline.train import user_code
from trunkline.train.device import leaving_no_trace
from trunkline.train.loop import Trainer, finite
from trunkline.train.optimizers.adamw import AdamW
from trunkline.train.optimizers.adapter import TorchOptimizers

MOST_METRICS = 1000


def is_due(step: int, last: int) -> bool:
    """Pick the first step, the last, and eight whenever the number of steps doubles."""
    return step in (1, last) or step % max(4, 2 ** (step.bit_length() - 4)) == 0


def _copies(trainer: Trainer) -> tuple[Any, SimpleNamespace]:
    """Copy the model with its gradients, and the groups and states of all its optimizers."""
    own = trainer.optimizer
    assert isinstance(own, AdamW | TorchOptimizers)
    optimizers = [own.as_torch()] if isinstance(own, AdamW) else own.optimizers
    groups = [group for each in optimizers for group in each.param_groups]
    states = [item for each in optimizers for item in each.state.items()]
    model, groups, states = copy.deepcopy((trainer.model, groups, states))
    for weight, twin in zip(trainer.model.parameters(), model.parameters(), strict=True):
        twin.grad = None if weight.grad is None else weight.grad.clone()
    return model.eval(), SimpleNamespace(param_groups=groups, state=defaultdict(dict, states))


def _numbers(returned: Any) -> dict[str, float]:
    """Flatten what a function returns. The items of a list get its name with their number."""
    if not isinstance(returned, Mapping):
        raise InputError("it must return a mapping from names to numbers")
    found: dict[str, float] = {}
    for name, given in returned.items():
        value = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(value, list | tuple):
            found |= {f"{name}/{number}": float(item) for number, item in enumerate(value)}
        else:
            found[str(name)] = float(value)
    if len(found) > MOST_METRICS:
        raise InputError(f"it returns {len(found):,} numbers, and the limit is {MOST_METRICS:,}")
    return found


class Metrics:
    def __init__(self, job: PretrainJob, trainer: Trainer, tokens: Callable[[int], Tensor]) -> None:
        """`tokens` gives a micro-batch of a step. Only the first rank calls the function."""
        self.job, self.trainer, self._tokens = job, trainer, tokens
        self._function = job.metrics if trainer.ranks.first else None
        self._imported: Callable[..., Any] | None = None
        self.values: dict[int, dict[str, float | None]] = {}

    def read(self, folder: Path) -> dict[int, dict[str, float | None]]:
        """Read the values in a state, if this very function has logged them."""
        is_there = self.job.metrics and (folder / METRICS_FILE).is_file()
        saved = read_json(folder, METRICS_FILE) if is_there else {}
        is_ours = self.job.metrics and saved.get("function") == self.job.metrics.identity
        return {int(step): each for step, each in saved["values"].items()} if is_ours else {}

    def write(self, folder: Path) -> None:
        if self.job.metrics:
            content = {"function": self.job.metrics.identity, "values": self.values}
            write_json(folder / METRICS_FILE, content)

    @contextmanager
    def _apart(self) -> Iterator[Callable[..., Any]]:
        """Yield the function, and take back whatever it does to the process."""
        assert self.job.metrics
        device, drawn = self.trainer.device, (random.getstate(), np.random.get_state())
        # Where it shares a file with the code that trains, that one has been imported already.
        is_shared = self.job.snapshot and self.job.metrics.name.partition(":")[0] in sys.modules
        snapshot = self.job.snapshot if is_shared else self.job.metrics_snapshot
        own = self.job.model_copy(update={"snapshot": snapshot})
        with ExitStack() as stack:
            stack.callback(random.setstate, drawn[0])
            stack.callback(np.random.set_state, drawn[1])
            stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            for manager in (leaving_no_trace(), torch.no_grad(), user_code.from_snapshot(own)):
                stack.enter_context(manager)
            self._imported = self._imported or user_code.imported(own, self.job.metrics)
            yield self._imported

    def _call(self, step: int, previous: dict[str, Tensor]) -> None:
        with self._apart() as function:
            offered = {"step": step, "tokens": self._tokens(step).clone(), "previous": previous}
            taken = inspect.signature(function).parameters
            found = _numbers(
                function(*_copies(self.trainer), **{k: v for k, v in offered.items() if k in taken})
            )
        self.values[step] = dict(zip(found, finite(found.values()), strict=True))

    @contextmanager
    def around_descent(self) -> Iterator[None]:
        step, weights = self.trainer.step, self.trainer.weights
        if not (self._function and is_due(step, self.job.last_step)):
            yield
            return
        previous = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
        yield
        try:
            self._call(step, {k: v.to(self.trainer.device) for k, v in previous.items()})
        except Exception as error:  # Whatever goes wrong in it, the run goes on.
            warn(f"training goes on without {self._function.name}: {first_line(error)}")
            self._function = None
