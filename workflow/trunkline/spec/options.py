"""What a study says beside its sections: where runs are made and kept, and what they may cost."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from trunkline.base.folders import RESERVED, RESULTS, typed_path
from trunkline.spec.base import (
    Amount,
    Device,
    NonNegative,
    Positive,
    Spec,
    Text,
)
from trunkline.spec.evaluations import Evaluation
from trunkline.spec.figures import FigureOptions
from trunkline.spec.load import short_path
from trunkline.spec.sources import TextSource


class Keep(Spec):
    """What a sweep leaves in the store beside its results."""

    weights: Literal["all", "winners", "none"] = "all"
    """The runs whose final weights stay."""
    states: Literal["forks", "last", "none"] = "forks"
    """The saved states that stay for longer runs: one for each horizon, only the last, or none."""


class Budget(Spec):
    tokens: Amount | None = None
    """Tokens to train on, over all runs and attempts."""
    gpu_hours: Positive | None = None
    """In place of `tokens`: the hours of all GPUs together, or on a CPU of all threads."""

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if (self.tokens is None) == (self.gpu_hours is None):
            raise ValueError('give exactly one of "tokens" and "gpu_hours"')
        return self

    @property
    def unit(self) -> Literal["tokens", "gpu_hours"]:
        return "tokens" if self.tokens else "gpu_hours"

    @property
    def amount(self) -> float:
        return self.tokens or self.gpu_hours or 0

    def words(self, amount: float) -> str:
        return f"{amount:,.0f} tokens" if self.tokens else f"{amount:,.4g} GPU-hours"


def _a_home(text: str) -> str:
    if typed_path(text).as_posix().startswith("~"):
        raise ValueError(f'"{text}" starts with the name of no user. For your home, write "~/".')
    return text


def _no_switch(text: str) -> str:
    if text.lower() in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(f'expected a folder such as "results/live", not "{text}"')
    return text


def _results_folder(text: str) -> str:
    """Check a folder for results, and spell it in the one form that Snakemake's targets have."""
    path = Path(os.path.abspath(typed_path(_a_home(text))))  # noqa: PTH100
    folder = Path(short_path(path))
    if Path.cwd().is_relative_to(path):
        raise ValueError(f'"{text}" holds the project. Name a folder such as "results/my-study".')
    if {"{", "}"} & set(str(folder)):
        raise ValueError("it cannot have braces, which Snakemake takes for wildcards")
    if folder.is_relative_to(RESULTS) and RESERVED.intersection(folder.parts):
        raise ValueError(f'"{text}" is a folder that Trunkline itself uses. Choose another name.')
    if any(place.is_file() for place in (path, *path.parents)):
        raise ValueError(f'"{text}" cannot be a folder, since a file is in its way')
    return str(folder)


class StudyOptions(Spec):
    store: Annotated[Text, AfterValidator(_a_home)] = "results/store"
    """• Where runs are kept."""
    results: Annotated[Text, AfterValidator(_results_folder)] = str(RESULTS)
    """• The folder for this study's tables, figures and summary. Give each study its own."""
    device: Device = "cpu"
    """What to train on. Without a GPU, `cuda` is an error and never falls back to the CPU."""
    hardware: Text | None = None
    """Your card, such as `h100` or `a100-40gb`. The plan takes its speed and memory from that name.

    Variants and OOM trials measure memory and time, so they run again when it changes.
    """
    mfu: Annotated[Positive, Field(le=1)] | None = None
    """• The share of the card's peak speed to plan with, until a pilot or a run has measured one.
    By default it is a third for a compiled sweep, and a fifth for anything else."""
    checkpoint_seconds: NonNegative = 600.0
    """• How often a sweep's run or a fine-tune saves its state."""
    keep: Keep = Keep()
    """• What stays on disk beside the results."""
    retrain: bool = False
    """Whether a stored run whose weights are gone is trained again, to score a new evaluation."""
    demonstration: bool = False
    """• The summary says that the study was sized for show."""
    trackio: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """• A Trackio project that shows every run while it trains. It needs the `trackio` extra."""
    tensorboard: Annotated[Text, AfterValidator(_no_switch), AfterValidator(_a_home)] | None = None
    """• A folder in which TensorBoard sees every run while it trains. It needs the `logs` extra."""
    figures: FigureOptions = FigureOptions()
    """• The width, the font size and the labels of the figures."""

    @property
    def named_evaluations(self) -> Mapping[str, Evaluation]:
        """What every section scores its runs on. A whole study has them."""
        return {}

    @property
    def named_corpora(self) -> Mapping[str, TextSource]:
        """The corpora whose held-out documents an evaluation can name. A whole study has them."""
        return {}

    @property
    def hardware_label(self) -> str:
        return self.hardware or self.device

    @property
    def store_path(self) -> Path:
        return typed_path(self.store).absolute()

    @property
    def tensorboard_path(self) -> Path | None:
        return typed_path(self.tensorboard).absolute() if self.tensorboard else None

    @property
    def results_path(self) -> Path:
        return Path(self.results)
