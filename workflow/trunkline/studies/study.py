"""The study file. `config/README.md` describes each key."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.spec.load import overlay, read_yaml, short_path, validate
from trunkline.spec.options import StudyOptions
from trunkline.studies.finetune.spec import FinetuneStudy
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.imported.spec import ImportedStudy
from trunkline.studies.oom.spec import OomStudy
from trunkline.studies.variants.spec import VariantsStudy


class Study(StudyOptions):
    horizon: HorizonStudy | None = None
    """A sweep over growing token budgets."""
    variants: VariantsStudy | None = None
    """One change, compared pairwise under many set-ups."""
    finetune: FinetuneStudy | None = None
    """One fine-tune without a partner."""
    oom: OomStudy | None = None
    """Paired GRPO trials under a memory cap."""
    imported: ImportedStudy | None = None
    """• Runs from elsewhere, by name. Each takes its files alone, or the keys below."""


def _with_nulls(value: Any) -> Any:
    """Snakemake hands over the null of `--config oom=null` as text, at any depth."""
    if isinstance(value, Mapping):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if value in ("null", "Null", "NULL", "~", "") else value


def load_study(paths: Sequence[Path], overrides: Mapping[str, Any]) -> tuple[Study, str]:
    """The study, and how to name it in a message."""
    content: dict[str, Any] = {}
    for path in paths:
        if not isinstance(layer := read_yaml(path), dict):
            raise InputError(f'{short_path(path)}: expected a study, with keys such as "horizon"')
        content = overlay(content, layer)
    origin = ", ".join(map(short_path, paths)) + (" with --config" if overrides else "")
    study = validate(Study, overlay(content, _with_nulls(overrides)), origin)
    sections = (study.horizon, study.variants, study.finetune, study.oom, study.imported)
    if not (any(sections) or study.published):
        raise InputError(
            f'{origin}: nothing to do. Add "horizon", "variants", "finetune" or "oom".'
        )
    return study, origin
