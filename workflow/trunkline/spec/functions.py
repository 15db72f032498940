"""How a study names its user's own functions, and the options that they take."""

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
}
# Before an option's name, among a line's settings and in a table.
OPTION = "option_"


def _function_or(part: str) -> AfterValidator:
    """A check that a name is one of Trunkline's own for this part, or a `module:function`."""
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
    except ValueError:
        return value
    if not math.isfinite(number) or abs(number) >= 2**53:
        return str(value)
    return int(number) if number.is_integer() else number


def _function(name: str) -> str:
    if not FUNCTION.fullmatch(name):
        raise ValueError(f'expected your own "module:function", not "{name}"')
    return name


FunctionName = Annotated[str, AfterValidator(_function)]
ModelName = Annotated[str, _function_or("model")]
OptimizerName = Annotated[str, _function_or("optimizer")]
AnyLoss = Annotated[str, _function_or("loss")]
OptionName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Option = Annotated[bool | int | float | str, BeforeValidator(_typed)]
