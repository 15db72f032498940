"""The study file: its options, and a section for each kind. `config/README.md` has every key.

`Study` gets a field for each kind in `kinds.py`. Several files, and then the overrides of
`--config`, are laid over each other before the whole is checked.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, create_model

from trunkline.base.errors import InputError
from trunkline.plan.kind import STAGES, Kind
from trunkline.spec.base import Spec
from trunkline.spec.evaluations import Evaluation
from trunkline.spec.load import overlay, read_yaml, short_path, validate
from trunkline.spec.options import StudyOptions
from trunkline.spec.sources import TextSource
from trunkline.studies.evaluations.kind import EVALUATIONS
from trunkline.studies.kinds import KINDS, kind_of
from trunkline.studies.stages.spec import SWEEPS


def _section_field(kind: Kind) -> Any:
    """Make the field of a kind's key. Left out, it is None, or false if it is only a switch."""
    if kind.spec is bool:
        return bool, Field(False, description=kind.description)
    return kind.spec | None, Field(None, description=kind.description)


_Sections: Any = create_model(
    "Sections", __base__=Spec, **{name: _section_field(kind) for name, kind in KINDS.items()}
)


class Study(_Sections, StudyOptions):
    def section(self, kind: Kind) -> Any:
        """What the study has under a kind's key."""
        return getattr(self.of_stage(kind.stage) if kind.stage else self, kind.key)

    def of_stage(self, name: str) -> Self:
        """The study with the sweep of one entry of `stages` in the place of its own."""
        return self.model_copy(update=dict(self.stages[name]))

    @property
    def parts_of_stages(self) -> dict[str, str]:
        """The name in the plan of each stage's sweep, by the name of the stage."""
        own = {name: name for name in SWEEPS if getattr(self, name)}
        return own | {n: f"{STAGES}.{n}.{stage.key}" for n, stage in (self.stages or {}).items()}

    @property
    def named_evaluations(self) -> Mapping[str, Evaluation]:
        return self.evaluations or {}

    @property
    def named_corpora(self) -> Mapping[str, TextSource]:
        sweeps = (each.horizon for each in (self, *(self.stages or {}).values()))
        return next((sweep.named_corpora for sweep in sweeps if sweep), {})

    @property
    def kinds(self) -> list[Kind]:
        """The kinds that the study asks for, with those of each stage after its evaluations."""
        kinds = []
        for kind in KINDS.values():
            is_only_for_stages = (
                kind is EVALUATIONS and self.stages and not (self.horizon or self.finetune)
            )
            kinds += [kind] if self.section(kind) and not is_only_for_stages else []
            for name, stage in (self.stages or {}).items() if kind is EVALUATIONS else ():
                keys = [stage.key, *([kind.name] if self.evaluations else [])]
                kinds += [kind_of(f"{STAGES}.{name}.{key}") for key in keys]
        return kinds


def _with_nulls(value: Any) -> Any:
    """Turn the words for null into None. Snakemake hands over `--config oom=null` as text."""
    if isinstance(value, Mapping):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if value in ("null", "Null", "NULL", "~", "") else value


def study_content(paths: Sequence[Path], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lay these files and overrides over each other, without checking the result."""
    content: dict[str, Any] = {}
    for path in paths:
        layer = read_yaml(path)
        if not isinstance(layer, dict):
            raise InputError(f'{short_path(path)}: expected a study, with keys such as "horizon"')
        content = overlay(content, layer)
    return overlay(content, _with_nulls(overrides))


def load_study(paths: Sequence[Path], overrides: Mapping[str, Any]) -> tuple[Study, str]:
    """Check the study that these files and overrides make, and return it with its name."""
    origin = ", ".join(map(short_path, paths))
    if overrides:
        origin += " with --config"
    study = validate(Study, study_content(paths, overrides), origin)
    if not study.kinds:
        *others, last = (f'"{kind.name}"' for kind in KINDS.values() if kind.trains)
        raise InputError(f"{origin}: nothing to do. Add {', '.join(others)} or {last}.")
    for kind in () if study.stages else study.kinds:
        if kind.follows and not any(getattr(study, name) for name in kind.follows):
            needed = " or ".join(f'"{name}"' for name in kind.follows)
            raise InputError(f'{origin}: "{kind.name}" needs the runs of a {needed} section')
    return study, origin
