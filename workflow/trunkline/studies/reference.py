"""The tables of keys in `config/README.md`, from the models. `make docs` writes them."""

import re
import sys
import typing
from pathlib import Path
from typing import Any, Literal

from pydantic.fields import FieldInfo

from trunkline.spec.base import Spec
from trunkline.studies.kinds import KINDS
from trunkline.studies.schema import descriptions, spec_models

# A table stands between `<!-- keys: MODEL... -->` and the next empty line.
BLOCK = re.compile(r"<!-- keys: ([\w ]+) -->\n(?:\|.*\n)*")


def _choices(annotation: Any) -> list[str]:
    inner = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return list(inner)
    return [choice for part in inner for choice in _choices(part)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.default
    if value is None or isinstance(value, Spec):
        return ""
    if isinstance(value, list | dict):
        return ", ".join(f"`{item}`" for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, int):
        return f"{value:,}"
    return f"`{value}`"


def _row(key: str, field: FieldInfo, description: str) -> str:
    name, default = f"`{key}`", _default(field)
    meaning = description.removeprefix("• ")
    if meaning != description:
        name += " •"
    choices = [f"`{word}`" for word in _choices(field.annotation)]
    if set(choices) - {default}:
        meaning += f" Choices: {', '.join(choices)}."
    return f"| {name} | {default} | {meaning} |\n"


def table(names: list[str]) -> str:
    """The table of these models' keys. A key with no description is one that another table has."""
    rows, models = {}, spec_models()
    for name in names:
        for key, description in descriptions(models[name]).items():
            rows[key] = _row(key, models[name].model_fields[key], description)
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows.values())


def _with_every_kind(page: str) -> str:
    """The page with a heading and a table of keys for each kind that has no heading yet."""
    for kind in KINDS.values():
        is_model = isinstance(kind.spec, type) and issubclass(kind.spec, Spec)
        heading = f"\n## `{kind.name}`\n"
        if is_model and heading not in page:
            page += f"{heading}\n<!-- keys: {kind.spec.__name__} -->\n"
    return page


def refreshed(page: str) -> str:
    """The page with all its tables written anew."""

    def block(found: re.Match[str]) -> str:
        return f"<!-- keys: {found[1]} -->\n{table(found[1].split())}"

    return BLOCK.sub(block, _with_every_kind(page))


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
