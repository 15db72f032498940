"""The options and the ways of printing that commands share.

Commands take a study as Snakemake does, with `--configfile` and `--config`, and name a run by the
start of its identity. With `--json` they print JSON in which NaN and infinity are null.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from trunkline.base.errors import InputError, warn
from trunkline.plan.kind import STAGES, stage_of_part
from trunkline.spec.load import parse_overrides
from trunkline.studies.planner import LOCAL_STUDY, read_study
from trunkline.studies.study import Study

ConfigFiles = Annotated[
    list[Path] | None, typer.Option("--configfile", help="A study, in place of the default one.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--config", metavar="KEY=VALUE", help="Change one key, as with snakemake."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def chosen_study(configfiles: list[Path] | None, overrides: list[str] | None) -> tuple[Study, str]:
    """Read the study that `--configfile` and `--config` give, with its name for messages."""
    return read_study(configfiles or [], parse_overrides(overrides or []))


def study_in_hand(configfiles: list[Path] | None, overrides: list[str] | None) -> tuple[Study, str]:
    """Read the chosen study, and warn if that is only Trunkline's default one."""
    chosen = chosen_study(configfiles, overrides)
    if not (configfiles or LOCAL_STUDY.exists()):
        warn(f"there is no {LOCAL_STUDY} in {Path.cwd()}, so this is Trunkline's default study")
    return chosen


def only_match(prefix: str, identities: list[str]) -> str | None:
    """Find the identity that starts with `prefix`, if any. Several are an error."""
    found = [identity for identity in identities if identity.startswith(prefix.lower())]
    if len(found) > 1 or not prefix:
        raise InputError(f'"{prefix}" is the start of {len(found)} identities. Give more of it.')
    return found[0] if found else None


@contextmanager
def writing_figure(flag: str, path: Path) -> Iterator[None]:
    """Check a figure's path, and name the flag if it cannot be written."""
    if path.suffix.lower() not in (".pdf", ".png"):
        raise InputError(f"{flag}: {path} must end in .pdf or .png")
    try:
        yield
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"{flag}: cannot write {path}: {error.strerror}") from None


def size(count: Any) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


def _plain(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(content: Any) -> None:
    print(json.dumps(_plain(content), indent=2))


def print_safely(text: str) -> None:
    """Print a text with its control characters escaped, since they would steer the terminal."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda sign: json.dumps(sign[0])[1:-1], text))


def by_stage(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Arrange what is said of each section as the study file does, with `stages` by their names."""
    own = {part: said for part, said in sections.items() if stage_of_part(part) == part}
    stages = {stage_of_part(part): said for part, said in sections.items() if part not in own}
    return own | {STAGES: stages} if stages else own
