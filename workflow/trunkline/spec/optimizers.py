"""The optimizers that a study can name, with what planning has to know of each."""

import re
from dataclasses import dataclass
from typing import Literal

MuonScale = Literal["match_rms_adamw", "original"]


@dataclass(frozen=True)
class BuiltInOptimizer:
    # The package that has it, whose version is then in the identity. Torch's is not.
    library: str | None = None
    # The shared settings that it has no use for.
    ignores: tuple[str, ...] = ()
    # Whether muP's rules are known for it.
    has_mup: bool = False
    # Whether it trains at a constant rate, and gives an average of its weights in the end.
    averages: bool = False
    # The numbers that its state holds for each parameter, roughly.
    moments: int = 2


OPTIMIZERS = {
    "adamw": BuiltInOptimizer(has_mup=True),
    "muon": BuiltInOptimizer(has_mup=True),
    "soap": BuiltInOptimizer("pytorch-optimizer", moments=8),
    "lion": BuiltInOptimizer("pytorch-optimizer", ignores=("eps",), has_mup=True, moments=1),
    "ademamix": BuiltInOptimizer("pytorch-optimizer", has_mup=True, moments=3),
    "schedule_free": BuiltInOptimizer(
        "schedulefree", ignores=("decay_percent", "decay_shape"), has_mup=True, averages=True
    ),
}
# These treat each hidden matrix as a whole, and so have to be given a stack of experts in pieces.
OF_MATRICES = ("muon", "soap")
SPELLINGS = {name.replace("_", ""): name for name in OPTIMIZERS} | {
    "schedulefreeadamw": "schedule_free",
    "adamwschedulefree": "schedule_free",
}


def optimizer_named(name: str) -> str | None:
    """Find the optimizer that a name stands for, whatever its capitals, spaces and hyphens."""
    return SPELLINGS.get(re.sub(r"[\s_-]", "", name.lower()))
