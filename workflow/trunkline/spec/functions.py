"""How a study names its user's own functions, and the options that they take.

A model, a part of one, an optimizer or a loss is a built-in name or `module:function`. An option
has no declared type, so its value is given one spelling before it enters an identity.
"""

import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from trunkline.spec.base import Quoted
from trunkline.spec.optimizers import OPTIMIZERS, optimizer_named

FUNCTION = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
# Each part of a run that a function can replace: its setting, and what Trunkline itself has.
BUILT_IN = {
    "model": ("model_function", ("llama",)),
    "optimizer": ("optimizer_function", tuple(OPTIMIZERS)),
    "loss": ("loss", ("nll", "chunked_nll")),
    "mlp": ("mlp", ("llama",)),
    "attention": ("attention", ("llama",)),
}
# Those that are parts of our Llama, and all without whose code a run's model cannot be built.
LLAMA_PARTS = ("mlp", "attention")
MODEL_PARTS = ("model", *LLAMA_PARTS)
# Before an option's name, among a line's settings and in a table.
OPTION = "option_"


def _function_or(part: str) -> AfterValidator:
    """Make a check that a name is built in for this part, or is a `module:function`."""
    _, built_in = BUILT_IN[part]

    def check(name: str) -> str:
        if part == "optimizer":
            name = optimizer_named(name) or name
        if name in built_in or FUNCTION.fullmatch(name):
            return name
        listed = ", ".join(f'"{word}"' for word in built_in)
        raise ValueError(f'expected {listed} or your own "module:function", not "{name}"')

    return AfterValidator(check)


def _typed(value: Any) -> Any:
    """Give an option's value one spelling, so that 1e-3 equals 0.001, and 20 equals 20.0.

    Quoted text stays as it is.
    """
    if isinstance(value, dict | list) or value is None:
        raise ValueError("expected a number, true, false or a word")
    if isinstance(value, Quoted):
        return str(value)
    word = str(value).lower()
    if word in ("true", "false"):
        return word == "true"
    try:
        number = float(value)
    except (ValueError, TypeError):
        return str(value)
    if not math.isfinite(number) or abs(number) >= 2**53:
        return str(value)
    return int(number) if number.is_integer() else number


def _nested(value: Any) -> Any:
    """Do the same for a value that may be null, or a list or a mapping of such values."""
    if isinstance(value, dict):
        return {str(key): _nested(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_nested, value))
    return None if value is None else _typed(value)


def _function(name: str) -> str:
    if not FUNCTION.fullmatch(name):
        raise ValueError(f'expected your own "module:function", not "{name}"')
    return name


FunctionName = Annotated[str, AfterValidator(_function)]
ModelName = Annotated[str, _function_or("model")]
OptimizerName = Annotated[str, _function_or("optimizer")]
AnyLoss = Annotated[str, _function_or("loss")]
MlpName = Annotated[str, _function_or("mlp")]
AttentionName = Annotated[str, _function_or("attention")]
OptionName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Option = Annotated[bool | int | float | str, BeforeValidator(_typed)]
NestedOption = Annotated[Any, BeforeValidator(_nested)]
