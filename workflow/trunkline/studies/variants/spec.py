"""The keys of the variants section."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trunkline.spec.arms import Change
from trunkline.spec.base import (
    Count,
    Names,
    Seeds,
    Spec,
    Text,
)


class LongestSearch(Spec):
    changes: Names | None = None
    """The names of the set-ups to search. By default, the first."""
    cap_mib: Count | None = None
    """The memory that a trial may use. By default the arm's cap, or else the whole GPU."""
    step: Annotated[Count, Field(ge=2)] = 256
    """Lengths are multiples of this."""
    up_to: Count = 131_072
    """The greatest length to try. The model's own limit applies too."""

    @model_validator(mode="after")
    def _one_length_at_least(self) -> Self:
        if self.up_to < self.step:
            raise ValueError(f"up_to {self.up_to} is less than step {self.step}")
        return self


class Arms(Spec):
    a: Change
    """Keys of `base` for the first arm."""
    b: Change
    """Keys of `base` for the second arm."""


class VariantsStudy(Spec):
    base: Change
    """The set-up that all pairs start from."""
    arms: Arms = Arms(a={"loss": "nll"}, b={"loss": "chunked_nll"})
    """The two arms `a` and `b`, each with the keys of `base` that set it apart."""
    changes: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    """Set-ups by name, each with some keys of `base`. Renaming one trains nothing."""
    seeds: Seeds = [42]
    """Each set-up gets one pair for each of these seeds."""
    threads: Count = 1
    """CPU threads for each rank."""
    longest: LongestSearch | None = None
    """Search for the longest rows that each arm fits."""
