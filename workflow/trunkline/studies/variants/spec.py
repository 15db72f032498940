"""The keys of `variants`, which compares two arms of one fine-tune under several set-ups.

Each entry of `changes` makes one set-up from `base`, which the tables call a variant.
"""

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
    """The names of the entries of `changes` to search. By default it is the first."""
    cap_mib: Count | None = None
    """The memory that a trial may use, in MiB. By default it is the arm's own `cap_mib`, or else
    the whole GPU."""
    step: Annotated[Count, Field(ge=2)] = 256
    """The lengths that are tried are multiples of this many tokens."""
    up_to: Count = 131_072
    """The greatest length to try. The model's own limit applies too."""

    @model_validator(mode="after")
    def _one_length_at_least(self) -> Self:
        if self.up_to < self.step:
            raise ValueError(f"up_to {self.up_to} is less than step {self.step}")
        return self


class Arms(Spec):
    a: Change
    """The keys of `base` that the first arm replaces."""
    b: Change
    """The keys of `base` that the second arm replaces."""


class VariantsStudy(Spec):
    base: Change
    """The fine-tune that all set-ups start from."""
    arms: Arms = Arms(a={"loss": "nll"}, b={"loss": "chunked_nll"})
    """The two things to compare, under `a` and `b`. Each has the keys of `base` that it sets in its
    own way."""
    changes: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    """The set-ups in which the arms are compared. Each has a name, and under it the keys of `base`
    that it changes. Renaming one trains nothing."""
    seeds: Seeds = [42]
    """The seeds with which both arms are trained in each set-up."""
    threads: Count = 1
    """CPU threads for each rank."""
    longest: LongestSearch | None = None
    """Also search for the longest rows that each arm can train on without running out of memory."""
