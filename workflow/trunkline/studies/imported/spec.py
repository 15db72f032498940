"""The keys of the imported section."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from trunkline.spec.base import (
    Amount,
    Names,
    Spec,
    Text,
)


class Imported(Spec):
    """Runs that were trained elsewhere."""

    files: Names
    """Logs, folders of them, or tables of runs. Patterns work."""
    tokens_per_step: Amount | None = None
    """The tokens of one step, so that a log that counts only steps can be set beside your runs."""
    pattern: Names | None = None
    """For an unknown format: regular expressions, with a named group for `step` and each metric."""
    step: Text | None = None
    """The name of the number that is the step, where that is unclear. `none` counts the points."""
    ignore: Names | None = None
    """Metrics or columns to leave out."""


def _files_alone(value: Any) -> Any:
    """Accept a name or a list of names as short for `{files: ...}`."""
    return {"files": value} if isinstance(value, str | list) else value


ImportedStudy = dict[Text, Annotated[Imported, BeforeValidator(_files_alone)]]
