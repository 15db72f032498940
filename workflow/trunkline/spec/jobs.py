"""Job files. The head process writes one for each job, and the job reads nothing else of the study.

A job holds its recipe and what stays out of the identity: paths, threads, intervals and names. It
also answers all that the planner, the cluster and the worker ask of it, so none of those tests its
class. This layer must stay light, so a job names the code that runs it as text, in `RUNNER`.

The kinds of job are in `data_jobs.py`, `scoring_jobs.py` and `training_jobs.py`.
"""

import json
import pkgutil
from pathlib import Path
from typing import Any, ClassVar, Self

from trunkline.base.errors import InputError
from trunkline.base.steering import Steering
from trunkline.spec.base import Device, Spec
from trunkline.spec.options import Budget
from trunkline.spec.recipes import (
    HubSource,
)
from trunkline.spec.settings import SAME_SPEED, without

# Beside some settings, these fields of a recipe leave a run's speed as it is.
NOT_SPEED = {"horizon", "seed", "numerics", "decay_data"}


def speed_part(recipe: Spec) -> dict[str, Any]:
    """Keep all of a recipe that may bear on its speed. A field counts unless known not to."""
    return without(recipe.model_dump(mode="json", exclude=NOT_SPEED), SAME_SPEED)


class Allowance(Spec):
    """The budget that a run is charged to."""

    ledger: str
    budget: Budget

    def used_up(self, place: str, spent: float) -> InputError:
        words = self.budget.words
        return InputError(
            f"{place}: {words(spent)} of the budget's {words(self.budget.amount)} are spent, "
            "which leaves too little. Raise it, or run `trunkline plan --replan`."
        )


class Job(Spec):
    # The subclass of `worker.runners.Runner` that carries it out, as `module:Class`.
    RUNNER: ClassVar[str]
    # Whether other jobs may run beside it on one machine. If not, it takes all cores and cards.
    SHARES_THE_MACHINE: ClassVar[bool] = False

    store: Path
    label: str
    # How a message names the part of the study that this job comes from.
    place: str
    # Where its run is shown while it trains: a folder of event files, and a project.
    tensorboard: Path | None = None
    trackio: str | None = None
    # The share of a card's peak that the study expects, for estimates.
    mfu: float | None = None
    # The name of its study's root in the store, and its section. The head process fills them in.
    root: str = ""
    section: str = ""
    # CPU threads for each rank.
    threads: int = 1

    @property
    def identity(self) -> str:
        """The name of its lock, its receipt and its log."""
        raise NotImplementedError

    @property
    def is_shown_live(self) -> bool:
        return bool(self.tensorboard or self.trackio)

    def unseen(self) -> Self:
        """This job as one that no dashboard shows."""
        return self.model_copy(update={"tensorboard": None, "trackio": None})

    @property
    def device(self) -> Device:
        return "cpu"

    @property
    def ranks(self) -> int:
        return 1

    @property
    def devices(self) -> int:
        """The GPUs or CPU threads whose time counts as training."""
        return 0

    @property
    def uses(self) -> list[str]:
        """The identities of the prepared data that it reads."""
        return []

    @property
    def holds(self) -> list[str]:
        """The runs whose weights it reads or writes."""
        return []

    @property
    def runs_a_command(self) -> bool:
        """Whether a user's program trains it."""
        return False

    @property
    def may_compile(self) -> bool:
        return False

    @property
    def saves_when_told(self) -> bool:
        """Whether it can save a state after any step."""
        return False

    @property
    def steering(self) -> Steering:
        return Steering("", {})

    @property
    def hub_models(self) -> list[HubSource]:
        """The models whose weights it reads from the Hub client's cache."""
        return []

    @property
    def tokenizers(self) -> list[HubSource]:
        """The tokenizers that it reads from that cache, beside the one of its data."""
        return []

    @property
    def listed_models(self) -> list[HubSource]:
        """The `hub_models` that a user's code loads, by name and with any of their files."""
        return self.hub_models if self.runs_a_command else []

    @property
    def known_models(self) -> list[HubSource]:
        """All of the Hub that its identity pins, and that a user's code may therefore load."""
        return self.hub_models

    @property
    def model_folder(self) -> Path | None:
        """Where a user's model lies that it loads."""
        return None

    @property
    def read_in_place(self) -> list[Path]:
        """A user's tokens and a model's files, which its identity holds."""
        return []


def write_job(path: Path, job: Job) -> None:
    named = f"{type(job).__module__}:{type(job).__name__}"
    path.write_text(json.dumps({"class": named, "job": job.plain()}, indent=1), encoding="utf-8")


def read_job(path: Path) -> Job:
    try:
        content = json.loads(path.read_bytes())
        job_class: type[Job] = pkgutil.resolve_name(content["class"])
        return job_class.model_validate(content["job"])
    except FileNotFoundError:
        raise InputError(
            f"{path}: no such job file. The workflow writes it in its onstart hook, "
            "so it cannot run with --no-hooks."
        ) from None
    except (ValueError, LookupError, TypeError, ImportError, AttributeError):
        raise InputError(f"{path}: not a job file of this version of Trunkline") from None
