"""The weights of a mix as a study writes them, and as the whole numbers that a recipe holds."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated

from pydantic import AfterValidator

from trunkline.spec.base import NonNegative, Text

# A mix repeats after as many samples as its whole weights add up to, and each job spells those out.
LONGEST_PERIOD = 1_000_000


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """The least whole numbers in exactly these proportions. A weight of zero is left out."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
    total = sum(exact.values())
    period = math.lcm(*((weight / total).denominator for weight in exact.values()))
    return {name: int(weight / total * period) for name, weight in exact.items()}


def _usable(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("no corpus has a weight above zero")
    if sum(whole_weights(weights).values()) > LONGEST_PERIOD:
        raise ValueError(
            f"as whole numbers these add up to over {LONGEST_PERIOD:,}. A mix is exact, so round "
            "them, or write a third as 1 against 2."
        )
    return weights


Weights = Annotated[dict[Text, NonNegative], AfterValidator(_usable)]
