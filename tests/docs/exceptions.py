"""Each place where a test does not do just what the manual says, with the reason."""

import re
from typing import NamedTuple

from tests.inputs.test_hub import SMOL


class StandIn(NamedTuple):
    """What runs in place of the commands that match. In `instead`, {} is the command."""

    pattern: str
    instead: str
    reason: str
    # Whether the long tests run the command itself.
    only_when_quick: bool = False


class Cut(NamedTuple):
    """A change that is laid over the studies that have these words, before they are trained."""

    words: str
    change: dict
    reason: str


NOTHING, FLAGS_EXIST = "true", "{} --help"
MAKE_DRY_RUN = '(cd "$CLONE" && {} --dry-run)'
NEEDS_THE_HUB = "it downloads a model"
ON_A_CLUSTER = "it needs a cluster, and tests/launch/test_slurm*.py run it on a private one"

# The first that matches counts.
STAND_INS = [
    StandIn(
        r"^make$",
        MAKE_DRY_RUN + " && snakemake",
        "it would install the tests' own environment, so only its study is run",
    ),
    StandIn(r"^make (setup|test)\b", MAKE_DRY_RUN, "that is what runs these tests"),
    StandIn(r"^make gpu-", MAKE_DRY_RUN, "it is for a node with a GPU"),
    StandIn(r"^source \.venv/bin/activate$", NOTHING, "the tests already run in that environment"),
    StandIn(r"^tmux new ", NOTHING, "it needs a terminal"),
    StandIn(r"^trunkline doctor ", FLAGS_EXIST, ON_A_CLUSTER),
    StandIn(r"^snakemake .*--profile profiles/slurm", "{} --dry-run", ON_A_CLUSTER),
    StandIn(r"^sbatch profiles/slurm/head", "bash -n profiles/slurm/head.sbatch", ON_A_CLUSTER),
    StandIn(r"^trunkline evaluate distilbert/", FLAGS_EXIST, NEEDS_THE_HUB, only_when_quick=True),
    StandIn(r"^trunkline rows .*finetune-sweep", FLAGS_EXIST, NEEDS_THE_HUB, only_when_quick=True),
    StandIn(
        r"^trunkline check .*muon",
        FLAGS_EXIST,
        "it trains, and tests/launch/test_examples.py runs it",
        only_when_quick=True,
    ),
]

# Python that has one of these lines is only compiled, for the reason given.
ONLY_COMPILED = {"import wandb": "it needs an account with W&B, and a network"}

# `make test` follows the walk-through with this laid over its study, and the other pages go on
# from there. They need a budget to be possible, which rules out `extend`.
SHORT_WALK = {
    "horizon": {
        "horizons": {"tokens": ["1k", "2k", "3k", "4k"]},
        "batch_size": 4,
        "schedule": {"warmup_steps": 2},
        "evaluation_tokens": "1k",
        "tokenizer": {"sample_bytes": 50_000},
        "grid": {"lr": [0.01]},
        "winner_seeds": [2],
        "extend": [],
    }
}

TAKES_HOURS = "it would take hours on a CPU"
CUTS = [
    Cut("device: cuda", {"device": "cpu", "horizon": {"compile": False}}, "it needs a GPU"),
    Cut("cap_mib: 20000", {"oom": {"base": {"cap_mib": 200}}}, "a machine may not have 20 GB"),
    Cut(
        "start_from: small",
        {
            "horizon": {
                "model": {"layers": 1, "context": 16},
                "horizons": [0.5, 1],
                "models": {
                    "small": {"width": 8, "ffn_width": 16},
                    "large": {"width": 16, "ffn_width": 32, "horizons": [1]},
                },
            }
        },
        TAKES_HOURS,
    ),
    Cut(
        f"base:\n    model: {{hub: {SMOL}}}",
        {"variants": {"base": {"steps": 3, "batch_size": 1, "max_length": 64}, "seeds": [1]}},
        TAKES_HOURS,
    ),
    Cut(
        "extend: [lr, batch_size]",
        {"horizon": {"horizons": [10, 20], "extend": ["lr"]}},
        "its model is so small that the search walks down to batches that take very long",
    ),
    Cut(
        "vocab_size: 50257",
        {"horizon": {"horizons": {"tokens": ["25k"]}, "seeds": [1], "evaluation_tokens": "2k"}},
        TAKES_HOURS,
    ),
]


def stand_in_for(command):
    return next((each for each in STAND_INS if re.search(each.pattern, command)), None)
