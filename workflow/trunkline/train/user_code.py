"""A user's model, optimizer and loss, imported from the snapshot of their code."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.base.errors import InputError, TrunklineError, first_line
from trunkline.spec.base import digest
from trunkline.spec.jobs import PretrainJob, ScoringJob
from trunkline.spec.recipes import Function, PretrainRecipe
from trunkline.store.entries import check_entry
from trunkline.store.provenance import check_versions, versions
from trunkline.train.loop import Batch, Trainer
from trunkline.train.optimizers.adapter import TorchOptimizers
from trunkline.watch.judge import Judge
from trunkline.watch.missing import missing_module


@contextmanager
def from_snapshot(job: PretrainJob | ScoringJob) -> Iterator[None]:
    """Import from the job's snapshot, and name the user's line for an error in their code.

    Nothing can be imported from the working directory, which may have changed since planning.
    """
    if not job.snapshot:
        yield
        return
    root, path = job.snapshot.path, list(sys.path)
    check_entry(root)
    check_versions(job.snapshot.libraries, versions(job.snapshot.libraries), job.place)
    sys.path[:] = [str(root), *(entry for entry in path if Path(entry).absolute() != Path.cwd())]
    try:
        yield
    except (TrunklineError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if Path(frame.filename).is_relative_to(root)]
        if not theirs:
            raise
        place = f"{Path(theirs[-1].filename).relative_to(root)}: line {theirs[-1].lineno}"
        left_out = missing_module(Judge(job.snapshot, job), str(error))
        raise left_out or InputError(
            f"{place}: {type(error).__name__}: {first_line(error)}."
        ) from None
    finally:
        sys.path[:] = path


def imported(job: PretrainJob | ScoringJob, named: Function) -> Callable[..., Any]:
    """A user's function from the job's snapshot, with the study's arguments given."""
    module_name, _, name = named.name.partition(":")
    assert job.snapshot
    module = importlib.import_module(module_name)
    if not Path(module.__file__ or "").is_relative_to(job.snapshot.path):
        raise InputError(
            f'{job.place}: a library has the name "{module_name}" too. Rename your file.'
        )
    return lambda *given: getattr(module, name)(*given, **named.arguments)


def function(job: PretrainJob, part: str) -> Callable[..., Any]:
    """The user's function for the model, optimizer or loss."""
    return imported(job, job.recipe.functions[part])


def make_model(job: PretrainJob | ScoringJob) -> nn.Module:
    assert isinstance(job.recipe, PretrainRecipe)
    named = job.recipe.functions["model"]
    torch.manual_seed(job.recipe.seed)
    model = imported(job, named)()
    if not isinstance(model, nn.Module):
        raise InputError(f"{job.place}: {named.name} returns no nn.Module")
    return model


def make_optimizer(job: PretrainJob, model: nn.Module) -> TorchOptimizers:
    made = function(job, "optimizer")(model)
    optimizers = list(made) if isinstance(made, list | tuple) else [made]
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        name = job.recipe.functions["optimizer"].name
        raise InputError(f"{job.place}: {name} must return a torch optimizer, or a list of them")
    _check_every_weight_is_trained(job, model, optimizers)
    return TorchOptimizers(optimizers, job.place)


def _check_every_weight_is_trained(
    job: PretrainJob, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    given = {id(weight) for group in groups for weight in group["params"]}
    left_out = [
        name
        for name, weight in model.named_parameters()
        if weight.requires_grad and id(weight) not in given
    ]
    if left_out:
        more = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
        raise InputError(
            f"{job.place}: {job.recipe.functions['optimizer'].name} leaves out the weight "
            f"{left_out[0]}{more}, which would never change. Give each to an optimizer, or "
            "freeze it with requires_grad_(False)."
        )


def logits_of(job: PretrainJob, output: Any, batch: Batch) -> Tensor:
    """The logits in what a user's model returned."""
    logits = getattr(output, "logits", output)
    shape = (*batch.inputs.shape, job.recipe.vocab_size)
    if not isinstance(logits, Tensor) or logits.shape != shape:
        raise InputError(f"{job.place}: the model must return logits, [rows, length, vocab_size]")
    return logits


def summed_loss(
    job: PretrainJob, loss: Callable[..., Any], logits: Tensor, targets: Tensor
) -> Tensor:
    """The sum of a user's loss. It must give each token's, as a sum and a mean would look alike."""
    losses = loss(logits.flatten(0, 1).float(), targets.flatten())
    if not isinstance(losses, Tensor) or losses.shape != (targets.numel(),):
        name = job.recipe.functions["loss"].name
        raise InputError(f'{job.place}: {name} must return a loss for each token: reduction="none"')
    return losses.sum()


class SeededTrainer(Trainer):
    """For code that may draw random numbers. They follow from the step, so no state holds them."""

    def __init__(self, seed: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.seed = seed

    def update(self, batches: Sequence[Batch], lr_factor: float = 1.0) -> None:
        torch.manual_seed(int(digest([self.seed, self.step, self.ranks.rank])[:8], 16))
        self.model.train()
        super().update(batches, lr_factor)
