"""The keys of `stages`. Each entry is one more sweep, which others can start from by its name."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from trunkline.spec.base import Spec, Text
from trunkline.studies.finetune.spec import FinetuneStudy
from trunkline.studies.horizon.spec import HorizonStudy

SWEEPS = ("horizon", "finetune")


class Stage(Spec):
    horizon: HorizonStudy | None = None
    """A pretraining sweep, with all the keys of the section `horizon`."""
    finetune: FinetuneStudy | None = None
    """In its place, a fine-tune, with all the keys of the section `finetune`."""

    @property
    def key(self) -> str:
        return "horizon" if self.horizon else "finetune"

    @model_validator(mode="after")
    def _one_sweep(self) -> Self:
        if bool(self.horizon) == bool(self.finetune):
            raise ValueError('give exactly one of "horizon" and "finetune"')
        return self


def _named_well(stages: dict[str, Any]) -> dict[str, Any]:
    """Check the names, which become those of folders and of rules."""
    seen: dict[str, str] = {}
    for name in stages:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
            raise ValueError(f'"{name}": a stage\'s name has only letters, digits, "-" and "_"')
        if name in (*SWEEPS, "base"):
            raise ValueError(
                f'"{name}" has a meaning of its own in the results. Take another name.'
            )
        other = seen.setdefault(name.lower().replace("-", "_"), name)
        if other != name:
            raise ValueError(f'"{other}" and "{name}" are too much alike. Rename one.')
    return stages


def _without_nulls(stages: Any) -> Any:
    """Drop the stages that a later file or `--config` has taken back."""
    return (
        {k: v for k, v in stages.items() if v is not None} if isinstance(stages, dict) else stages
    )


StagesStudy = Annotated[
    dict[Text, Stage], BeforeValidator(_without_nulls), AfterValidator(_named_well)
]
