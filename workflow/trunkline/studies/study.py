"""The study file: its options, and a section for each kind. `config/README.md` has every key."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from trunkline.base.errors import InputError
from trunkline.plan.kind import Kind
from trunkline.spec.base import Spec
from trunkline.spec.evaluations import Evaluation
from trunkline.spec.load import overlay, read_yaml, short_path, validate
from trunkline.spec.options import StudyOptions
from trunkline.spec.sources import TextSource
from trunkline.studies.kinds import KINDS


def _section_field(kind: Kind) -> Any:
    """A kind's key. Left out, it is None, or false if it is only a switch."""
    if kind.spec is bool:
        return bool, Field(False, description=kind.description)
    return kind.spec | None, Field(None, description=kind.description)


_Sections: Any = create_model(
    "Sections", __base__=Spec, **{name: _section_field(kind) for name, kind in KINDS.items()}
)


class Study(_Sections, StudyOptions):
    def section(self, kind: Kind) -> Any:
        """What the study has under a kind's key."""
        return getattr(self, kind.name)

    @property
    def named_evaluations(self) -> Mapping[str, Evaluation]:
        return self.evaluations or {}

    @property
    def named_corpora(self) -> Mapping[str, TextSource]:
        return self.horizon.named_corpora if self.horizon else {}

    @property
    def kinds(self) -> list[Kind]:
        """The kinds that the study asks for."""
        return [kind for kind in KINDS.values() if self.section(kind)]


def _with_nulls(value: Any) -> Any:
    """Turn the words for null into None. Snakemake hands over `--config oom=null` as text."""
    if isinstance(value, Mapping):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if value in ("null", "Null", "NULL", "~", "") else value


def study_content(paths: Sequence[Path], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """These files and overrides laid over each other, and not yet checked."""
    content: dict[str, Any] = {}
    for path in paths:
        layer = read_yaml(path)
        if not isinstance(layer, dict):
            raise InputError(f'{short_path(path)}: expected a study, with keys such as "horizon"')
        content = overlay(content, layer)
    return overlay(content, _with_nulls(overrides))


def load_study(paths: Sequence[Path], overrides: Mapping[str, Any]) -> tuple[Study, str]:
    """The study that these files and overrides make, and how to name it in a message."""
    origin = ", ".join(map(short_path, paths))
    if overrides:
        origin += " with --config"
    study = validate(Study, study_content(paths, overrides), origin)
    if not study.kinds:
        *others, last = (f'"{kind.name}"' for kind in KINDS.values() if kind.trains)
        raise InputError(f"{origin}: nothing to do. Add {', '.join(others)} or {last}.")
    for kind in study.kinds:
        if kind.follows and not any(getattr(study, name) for name in kind.follows):
            needed = " or ".join(f'"{name}"' for name in kind.follows)
            raise InputError(f'{origin}: "{kind.name}" needs the runs of a {needed} section')
    return study, origin
