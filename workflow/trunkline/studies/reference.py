"""The tables of keys in `config/README.md`, from the models. `make docs` writes them."""

import re
import sys
import typing
from pathlib import Path
from typing import Any, Literal

from pydantic.fields import FieldInfo

from trunkline.spec.base import Spec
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
    if isinstance(value, float):
        return f"{value:g}"
    return (
        f"`{value}`"
        if isinstance(value, str)
        else f"{value:,}"
        if type(value) is int
        else str(value).lower()
    )


def table(names: list[str]) -> str:
    """A key that has no description is one that another table has."""
    rows, models = {}, spec_models()
    for model in (models[name] for name in names):
        for key, text in descriptions(model).items():
            field = model.model_fields[key]
            words = [f"`{word}`" for word in _choices(field.annotation)]
            choices = f" Choices: {', '.join(words)}." * bool(set(words) - {_default(field)})
            mark = " •" * text.startswith("•")
            rows[key] = (
                f"| `{key}`{mark} | {_default(field)} | {text.removeprefix('• ')}{choices} |\n"
            )
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows.values())


def refreshed(page: str) -> str:
    return BLOCK.sub(lambda found: f"<!-- keys: {found[1]} -->\n{table(found[1].split())}", page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
