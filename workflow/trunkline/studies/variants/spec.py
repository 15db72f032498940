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
    """The set-ups to search, or else the first."""
    cap_mib: Count | None = None
    """Or else the arm's, or the whole GPU."""
    step: Annotated[Count, Field(ge=2)] = 256
    """Lengths are multiples of this."""
    up_to: Count = 131_072
    """Or the model's limit, if that is less."""

    @model_validator(mode="after")
    def _one_length_at_least(self) -> Self:
        if self.up_to < self.step:
            raise ValueError(f"up_to {self.up_to} is less than step {self.step}")
        return self


class Arms(Spec):
    a: Change
    """Keys of `base` for the first arm."""
    b: Change
    """Those for the second."""


class VariantsStudy(Spec):
    base: Change
    """The set-up that all pairs start from."""
    arms: Arms = Arms(a={"loss": "nll"}, b={"loss": "chunked_nll"})
    """What is compared."""
    changes: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    """Set-ups, each with some keys of `base`. Their names are •."""
    seeds: Seeds = [42]
    """Each change has a pair for each."""
    threads: Count = 1
    """CPU threads for each rank."""
    longest: LongestSearch | None = None
    """Search for the longest rows that each arm fits."""
