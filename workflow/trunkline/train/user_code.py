"""A user's model, optimizer and loss, imported from the snapshot of their code.

A job runs the copy that planning made, so later edits cannot reach it. What each function returns
is checked here, and an exception in the user's code becomes a message with their file and line.
"""

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from trunkline.base.errors import InputError, TrunklineError, first_line
from trunkline.spec.base import digest
from trunkline.spec.functions import LLAMA_PARTS
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import Function, PretrainRecipe
from trunkline.spec.scoring_jobs import ScoringJob
from trunkline.spec.settings import BY_NAME
from trunkline.spec.training_jobs import FinetuneJob, PretrainJob
from trunkline.store.entries import check_entry, read_json
from trunkline.store.provenance import check_versions, versions
from trunkline.store.store import Store
from trunkline.train.loop import Batch, Trainer
from trunkline.train.models import llama
from trunkline.train.models.llama import Llama
from trunkline.train.objectives.auxiliary import Output, with_auxiliary
from trunkline.train.optimizers.adapter import TorchOptimizers
from trunkline.train.optimizers.roles import roles_of, with_mup
from trunkline.watch.judge import Judge
from trunkline.watch.missing import missing_module

JobWithCode = PretrainJob | FinetuneJob | ScoringJob
PROBED_TOKENS = 8


def _lies_in(folder: Path, module: object) -> bool:
    spec = inspect.getattr_static(module, "__spec__", None)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(str(place).startswith(str(folder)) for place in places)


@contextmanager
def from_snapshot(job: JobWithCode) -> Iterator[None]:
    """Import from the job's snapshot, and name the user's line for an error in their code.

    Nothing can be imported from the working directory, which may have changed since planning.
    """
    if not job.snapshot:
        yield
        return
    root, path, before = job.snapshot.path, list(sys.path), set(sys.modules)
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
        # The error may be an import of a file that the snapshot left out.
        left_out = missing_module(Judge(job.snapshot, job), str(error))
        raise left_out or InputError(
            f"{place}: {type(error).__name__}: {first_line(error)}."
        ) from None
    finally:
        # Another snapshot may have modules of the same names.
        own = [name for name in sys.modules.keys() - before if _lies_in(root, sys.modules[name])]
        for name in own:
            del sys.modules[name]
        sys.path[:] = path


def imported(job: JobWithCode, named: Function) -> functools.partial[Any]:
    """Import a user's function from the job's snapshot, and bind the study's arguments."""
    module_name, _, name = named.name.partition(":")
    assert job.snapshot
    module = importlib.import_module(module_name)
    if not Path(module.__file__ or "").is_relative_to(job.snapshot.path):
        raise InputError(
            f'{job.place}: a library has the name "{module_name}" too. Rename your file.'
        )
    return functools.partial(getattr(module, name), **named.arguments)


def function(job: PretrainJob, part: str) -> Callable[..., Any]:
    """Import the user's function for the model, optimizer or loss."""
    return imported(job, job.recipe.functions[part])


def plain_llama(store: Store, recipe: PretrainRecipe) -> Llama:
    """Build our Llama with its first weights, and with all its own parts."""
    assert isinstance(recipe.model, PretrainModel)
    eos = None
    if recipe.model.document_mask and recipe.tokenizer:
        eos = read_json(store.tokenizer_path(recipe.tokenizer.identity), "meta.json")["eos"]
    return Llama(recipe.model, recipe.vocab_size, eos).initialize(recipe.seed)


def make_llama(job: PretrainJob | ScoringJob) -> Llama:
    recipe = job.recipe
    assert isinstance(recipe, PretrainRecipe)
    model = plain_llama(Store(job.store), recipe)
    parts = {k: imported(job, recipe.functions[k]) for k in LLAMA_PARTS if k in recipe.functions}
    return model.with_parts(parts, recipe.seed) if parts else model


def make_model(job: PretrainJob | ScoringJob) -> nn.Module:
    """Build a run's model, unless that is one of Transformers'."""
    assert isinstance(job.recipe, PretrainRecipe)
    if isinstance(job.recipe.model, PretrainModel):
        return make_llama(job)
    named = job.recipe.functions["model"]
    torch.manual_seed(job.recipe.seed)
    model = imported(job, named)()
    if not isinstance(model, nn.Module):
        raise InputError(f"{job.place}: {named.name} returns no nn.Module")
    return model


@torch.no_grad()
def check_parts(job: PretrainJob, model: Llama) -> None:
    """Refuse a user's part that sees what it must not, or that leaves an option without effect."""
    shape, device = model.shape, model.head.weight.device
    names = " or ".join(function.name for function in job.recipe.model_functions)
    half = min(shape.context // 2, PROBED_TOKENS)
    tokens = [n for n in range(min(job.recipe.vocab_size, 3 * PROBED_TOKENS)) if n != model.eos]
    a, b, c = ([tokens[(n + shift) % len(tokens)] for n in range(half)] for shift in (0, 1, 2))

    def differ(first: list[int], second: list[int], at: slice) -> bool:
        one, other = (model(torch.tensor([row], device=device))[0, at] for row in (first, second))
        return bool((one - other).norm() > 1e-4 * one.norm())

    model.eval()
    with mock.patch.object(llama, "attend", wraps=llama.attend) as attend:
        if half and differ(a + b, a + c, slice(half)):
            raise InputError(f"{job.place}: {names} looks at later tokens, so its loss is too low")
    own = job.recipe.functions.get("attention")
    unheeded = {"window", "rope_base"} - (own.arguments.keys() if own else set())
    for key in sorted(unheeded) if half and not attend.called else ():
        if getattr(shape, key) != BY_NAME[key].default:
            raise InputError(f'{job.place}: {names} never calls "attend", which applies "{key}"')
    second = [] if model.eos is None else [model.eos, *c[1:]]
    if half and second and differ(a + second, b + second, slice(half, None)):
        raise InputError(f'{job.place}: {names} sees the document before, despite "document_mask"')


def make_optimizer(job: PretrainJob, model: nn.Module) -> TorchOptimizers:
    made = function(job, "optimizer")(model)
    optimizers = list(made) if isinstance(made, list | tuple) else [made]
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        name = job.recipe.functions["optimizer"].name
        raise InputError(f"{job.place}: {name} must return a torch optimizer, or a list of them")
    _check_every_weight_is_trained(job, model, optimizers)
    if getattr(job.recipe.model, "parametrization", None) == "mup":
        with_mup(optimizers, roles_of(model, job.recipe.vocab_size), job.place)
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


def logits_of(job: PretrainJob, model: nn.Module, output: Any, batch: Batch) -> Output:
    """Take the logits and any auxiliary loss from what a user's model returned, and check them."""
    logits, auxiliary = with_auxiliary(output, model)
    shape = (*batch.inputs.shape, job.recipe.vocab_size)
    if not isinstance(logits, Tensor) or logits.shape != shape:
        raise InputError(
            f"{job.place}: the model must return logits, [rows, length, vocab_size], alone or "
            "with one number that is its auxiliary loss"
        )
    return logits, auxiliary


def summed_loss(
    job: PretrainJob, loss: Callable[..., Any], logits: Tensor, targets: Tensor
) -> Tensor:
    """Sum a user's per-token losses. One number is refused, since it may be a sum or a mean."""
    losses = loss(logits.flatten(0, 1).float(), targets.flatten())
    if not isinstance(losses, Tensor) or losses.shape != (targets.numel(),):
        name = job.recipe.functions["loss"].name
        raise InputError(f'{job.place}: {name} must return a loss for each token: reduction="none"')
    return losses.sum()


class SeededTrainer(Trainer):
    """Reseeds every step, so that a model can draw random numbers and still resume."""

    def __init__(self, seed: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.seed = seed

    def update(self, batches: Sequence[Batch], lr_factor: float = 1.0) -> None:
        torch.manual_seed(int(digest([self.seed, self.step, self.ranks.rank])[:8], 16))
        self.model.train()
        super().update(batches, lr_factor)
