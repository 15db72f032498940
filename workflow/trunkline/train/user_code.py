"""A user's own model, optimizer and loss, imported from the snapshot of their code."""

import importlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from trunkline.base.errors import InputError, TrunklineError, first_line
from trunkline.spec.base import digest
from trunkline.spec.jobs import PretrainJob
from trunkline.store.entries import check_entry
from trunkline.store.provenance import check_versions, versions
from trunkline.train.loop import Batch, Trainer

LAYOUT = "optimizer.layout"


@contextmanager
def from_snapshot(job: PretrainJob) -> Iterator[None]:
    """Nothing can be imported from the working directory, which may have changed since planning."""
    if not job.snapshot:
        yield
        return
    root, path, loaded = job.snapshot.path, list(sys.path), set(sys.modules)
    check_entry(root)
    check_versions(job.snapshot.libraries, versions(job.snapshot.libraries), job.place)
    sys.path[:] = [str(root), *(entry for entry in path if Path(entry).absolute() != Path.cwd())]
    try:
        yield
    except (TrunklineError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not (own := [frame for frame in frames if Path(frame.filename).is_relative_to(root)]):
            raise
        place = f"{Path(own[-1].filename).relative_to(root)}: line {own[-1].lineno}"
        hint = ' If it is your own, list it under "sources".' * isinstance(error, ImportError)
        raise InputError(f"{place}: {type(error).__name__}: {first_line(error)}.{hint}") from None
    finally:
        sys.path[:] = path
        # The next run of this job may have another snapshot.
        tops = {path.name.removesuffix(".py") for path in root.iterdir()} - loaded
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            del sys.modules[name]


def own_function(job: PretrainJob, part: str) -> Callable[..., Any]:
    function = job.recipe.functions[part]
    module, _, name = function.name.partition(":")
    assert job.snapshot
    imported = importlib.import_module(module)
    if not Path(imported.__file__ or "").is_relative_to(job.snapshot.path):
        raise InputError(f'{job.place}: a library has the name "{module}" too. Rename your file.')
    return lambda *given: getattr(imported, name)(*given, **function.arguments)


def own_model(job: PretrainJob) -> nn.Module:
    torch.manual_seed(job.recipe.seed)
    if not isinstance(model := own_function(job, "model")(), nn.Module):
        raise InputError(f"{job.place}: {job.recipe.functions['model'].name} returns no nn.Module")
    return model


def logits_of(job: PretrainJob, output: Any, batch: Batch) -> Tensor:
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape != (
        *batch.inputs.shape,
        job.recipe.vocab_size,
    ):
        raise InputError(f"{job.place}: the model must return logits, [rows, length, vocab_size]")
    return logits


def summed_own_loss(
    job: PretrainJob, loss: Callable[..., Any], logits: Tensor, targets: Tensor
) -> Tensor:
    """A sum and a mean would look alike, so the function gives each token's loss."""
    losses = loss(logits.flatten(0, 1).float(), targets.flatten())
    if not isinstance(losses, Tensor) or losses.shape != (targets.numel(),):
        name = job.recipe.functions["loss"].name
        raise InputError(f'{job.place}: {name} must return a loss for each token: reduction="none"')
    return losses.sum()


def _packed(value: Any, tensors: dict[str, Tensor], place: str) -> Any:
    """As JSON, with its tensors set aside, since no state of ours is a pickle."""
    if isinstance(value, Tensor):
        tensors[name := f"optimizer.{len(tensors)}"] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [_packed(list(item), tensors, place) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_packed(item, tensors, place) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(
        f"{place}: the optimizer's state holds a {type(value).__name__}, which cannot be saved"
    )


def _unpacked(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_unpacked(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content].clone()
    return (dict if kind == "dict" else tuple)(_unpacked(content, tensors))


class OwnTrainer(Trainer):
    def __init__(self, job: PretrainJob, *parts: Any) -> None:
        super().__init__(*parts)
        self.job, self.optimizers = job, list[torch.optim.Optimizer]()
        if "optimizer" in job.recipe.functions:
            made = own_function(job, "optimizer")(self.model)
            self.optimizers = list(made) if isinstance(made, list | tuple) else [made]
            if not (
                self.optimizers and all(hasattr(own, "param_groups") for own in self.optimizers)
            ):
                name = job.recipe.functions["optimizer"].name
                raise InputError(
                    f"{job.place}: {name} must return a torch optimizer, or a list of them"
                )
        self._peaks = [
            [float(group["lr"]) for group in own.param_groups] for own in self.optimizers
        ]

    def update(self, batches: Sequence[Batch], rate_factor: float = 1.0) -> None:
        # Random numbers follow from the step, so no state needs to hold them.
        torch.manual_seed(int(digest([self.job.recipe.seed, self.step, self.ranks.rank])[:8], 16))
        self._factor = rate_factor
        self.model.train()
        super().update(batches, rate_factor)

    def descend(self, lr: float) -> None:
        if not self.optimizers:
            super().descend(lr)
        for optimizer, peaks in zip(self.optimizers, self._peaks, strict=True):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * self._factor
            optimizer.step()

    def state(self) -> dict[str, Tensor]:
        # Copies, since tied weights cannot be saved as they are.
        tensors = {name: value.detach().cpu().clone() for name, value in super().state().items()}
        own: dict[str, Tensor] = {}
        layout = _packed([each.state_dict() for each in self.optimizers], own, self.job.place)
        text = torch.tensor(list(json.dumps(layout).encode()), dtype=torch.uint8)
        return tensors | {name: value.cpu().clone() for name, value in own.items()} | {LAYOUT: text}

    def load(self, path: Path) -> None:
        saved = load_file(path)
        self.step = len(saved["history"])
        if not self.optimizers:
            self.optimizer.allocate()
        for name, tensor in super().state().items():
            tensor.copy_(saved[name])
        states = _unpacked(json.loads(bytes(saved[LAYOUT].tolist())), saved)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
