"""Counts a model for planning: `python -m trunkline.train.counting CODE < QUESTION`.

CODE is the folder of the user's snapshot. The model takes one pass, in which every matrix product
is seen. A product is with a weight if one side was made of weights alone, and is otherwise part of
attention. So an expert that gets an eighth of the tokens counts for an eighth of its size.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from trunkline.base.errors import InputError, first_line
from trunkline.plan.counts import Answer, Question
from trunkline.spec.recipes import Counts, Function
from trunkline.train.models.experts import stacks
from trunkline.train.models.llama import Llama
from trunkline.train.objectives.auxiliary import with_auxiliary

# For each product, the place of its first factor among its arguments. A bias comes before that.
PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
LOOKUPS = ("embedding", "index", "index_select", "gather")
# A model counts as dense unless more than this share of its matrices is idle.
DENSE_SHARE = 0.02
# The tokens of a pass, and the most parameters times tokens for which real numbers are cheap.
TOKENS, CHEAP = 512, 1e11


class Products(TorchDispatchMode):
    """Adds up the multiply-adds of a pass, and notes which weights have taken part."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.with_weights = self.attention = 0
        self.is_random = False
        # For each tensor that is made of weights alone, their names.
        self._made_of: Any = WeakIdKeyDictionary()
        self._made_of.update((weight, {name}) for name, weight in model.named_parameters())
        self.read, self.multiplied, self.looked_up = set[str](), set[str](), set[str]()

    def attend(self, query: Tensor, value: Tensor, keys: int) -> None:
        """Count attention as is usual: each query as if it saw the most keys that any does."""
        self.attention += query[..., 0].numel() * keys * (query.shape[-1] + value.shape[-1])

    def _product(self, factors: list[Tensor], bias: Any, output: Tensor, terms: int) -> None:
        first, second = (self._made_of.get(factor) for factor in factors)
        if not (first or second):
            self.attention += output.numel() * terms
        elif not (first and second):
            added = self._made_of.get(bias, set()) if isinstance(bias, Tensor) else set()
            self.with_weights += output.numel() * (terms + bool(added))
            self.multiplied |= (first or second) | added

    def __torch_dispatch__(self, operator: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        named = named or {}
        output, name = operator(*given, **named), operator.overloadpacket.__name__
        if name in PRODUCTS:
            factors = list(given[PRODUCTS[name] :][:2])
            self._product(factors, PRODUCTS[name] and given[0], output, factors[0].shape[-1])
        elif name == "convolution":
            self._product(list(given[:2]), given[2], output, given[1][0].numel())
        elif name == "_scaled_dot_product_flash_attention_for_cpu":
            mask, keys = named.get("attn_mask"), given[1].shape[-2]
            seen = keys if mask is None else int((mask > -1e4).sum(-1).max())
            self.attend(given[0], given[2], seen)
        elif torch.Tag.nondeterministic_seeded in operator.tags or "batch_norm" in name:
            self.is_random = True
        tensors = (leaf for leaf in tree_leaves([given, named]) if isinstance(leaf, Tensor))
        inputs = [self._made_of.get(tensor) for tensor in tensors if tensor.is_floating_point()]
        sources = set().union(*filter(None, inputs))
        self.read |= sources
        # A row of a table is a token's own. One of a stack is an expert's matrix.
        if name in LOOKUPS and given[0].dim() < 3:
            self.looked_up |= sources
        elif inputs and all(inputs):
            made = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
            self._made_of.update((tensor, sources) for tensor in made)
        return output


# Sends tokens through a model, and returns its auxiliary loss if it has one.
Forward = Callable[[Any, Tensor, Products], Tensor | None]


@torch.no_grad()
def count(model: nn.Module, forward: Forward, question: Question) -> Counts:
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    shape = (-(-TOKENS // question.context), question.context)
    device = next(model.parameters()).device
    tokens = torch.randint(question.vocab_size, shape).to(device)
    with Products(model) as seen, device:
        auxiliary = forward(model.train(), tokens, seen)
    used = round(seen.with_weights / tokens.numel())
    available = sum(sizes[name] for name in seen.multiplied | sizes.keys() - seen.read)
    # Such as those of a recurrent layer, which has an operator of its own.
    unseen = seen.read - seen.multiplied - seen.looked_up
    matrices = sum(sizes[name] for name in unseen if model.get_parameter(name).dim() > 1)
    return Counts(
        parameters=sum(sizes.values()),
        idle=available - used if abs(available - used) > DENSE_SHARE * available else 0,
        weight_products=used + matrices,
        attention_products=round(seen.attention / tokens.numel()),
        has_auxiliary_loss=auxiliary is not None,
        has_stacks=bool(stacks(model)),
        depends_on_the_split=seen.is_random or auxiliary is not None,
    )


def _models(build: Callable[[], nn.Module], context: int) -> Iterator[nn.Module]:
    """Build a model with real weights and with none, in the order in which they are tried.

    Without any it takes no memory, and cannot route a token or show what a mask hides.
    """
    try:
        with torch.device("meta"):
            empty = build()
    except (NotImplementedError, RuntimeError):
        # It looks at its own numbers as it is built.
        yield build()
        return
    is_cheap = sum(weight.numel() for weight in empty.parameters()) * max(context, TOKENS) <= CHEAP
    yield build() if is_cheap else empty
    yield empty if is_cheap else build()


def first_that_runs(build: Callable[[], nn.Module], forward: Forward, question: Question) -> Counts:
    torch.manual_seed(0)
    failures = []
    for model in _models(build, question.context):
        try:
            return count(model, forward, question)
        except Exception as error:  # A user's model can raise anything.
            size = sum(weight.numel() for weight in model.parameters())
            cause = f"{type(error).__name__}: {first_line(error)}"
            failures.append((next(model.parameters()).is_meta, cause, size))
    _, cause, size = min(failures)
    return Counts(parameters=size, failure=cause)


def _bound(function: Function) -> functools.partial[Any]:
    return functools.partial(pkgutil.resolve_name(function.name), **function.arguments)


def _through_a_llama(model: Llama, tokens: Tensor, _: Products) -> Tensor | None:
    hidden, auxiliary = model.states(tokens)
    model.head(hidden)
    return auxiliary


def _through_a_module(model: nn.Module, tokens: Tensor, _: Products) -> Tensor | None:
    return with_auxiliary(model(tokens), model)[1]


def answer(question: Question) -> Answer:
    if question.config:
        from trunkline.train.architectures import count_transformers_model

        return count_transformers_model(question, first_that_runs)
    functions, shape = {k: _bound(v) for k, v in question.functions.items()}, question.llama
    if shape is None:
        return Answer(counts=first_that_runs(functions["model"], _through_a_module, question))

    def build() -> Llama:
        return Llama(shape, question.vocab_size).initialize(0).with_parts(functions, 0)

    return Answer(counts=first_that_runs(build, _through_a_llama, question))


if __name__ == "__main__":
    sys.path[:0] = filter(None, sys.argv[1:])
    try:
        # On a line of its own, whatever the user's code has printed.
        print(f"\n{answer(Question.model_validate_json(sys.stdin.read())).model_dump_json()}")
    except InputError as _error:
        sys.exit(str(_error))
