"""A trial's folder: what its processes are told to do, and the result that they leave."""

from pathlib import Path

from trunkline.spec.base import Spec
from trunkline.spec.recipes import ArmRecipe
from trunkline.spec.training_jobs import FinetuneJob, PairJob

TRIAL, RESULT = "trial.json", "result.json"


class Trial(Spec):
    job: PairJob | FinetuneJob
    arm: str
    # The arm's own, or a search's change of it.
    recipe: ArmRecipe


def write_trial(folder: Path, trial: Trial) -> None:
    (folder / TRIAL).write_text(trial.model_dump_json(), encoding="utf-8")


def read_trial(folder: Path) -> Trial:
    return Trial.model_validate_json((folder / TRIAL).read_bytes())
