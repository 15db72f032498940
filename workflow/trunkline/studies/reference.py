"""The generated reference: the keys in `config/README.md`, and the columns in `docs/columns.md`.

`make docs` writes both. In the page of keys only the tables after a `<!-- keys: ... -->` marker are
rewritten, from the fields of the models that it names. The page of columns is written whole, from
each kind's `meanings.py`.
"""

import re
import sys
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic.fields import FieldInfo

from trunkline.report import prose
from trunkline.report.meanings import EVERY_TABLE, PROVENANCE, Meanings
from trunkline.spec.base import Spec
from trunkline.studies.evaluations import meanings as evaluations
from trunkline.studies.finetune import meanings as finetune
from trunkline.studies.horizon import meanings as horizon
from trunkline.studies.imported import meanings as imported
from trunkline.studies.kinds import KINDS
from trunkline.studies.oom import meanings as oom
from trunkline.studies.published.meanings import REPRODUCTION
from trunkline.studies.schema import descriptions, spec_models
from trunkline.studies.stages import meanings as stages
from trunkline.studies.variants import meanings as variants

# A table stands between `<!-- keys: MODEL... -->` and the next empty line.
BLOCK = re.compile(r"<!-- keys: ([\w ]+) -->\n(?:\|.*\n)*")
# The parts of the page of columns.
PARTS = {
    "Pretraining sweeps": horizon.TABLES,
    "Evaluation scores": evaluations.TABLES,
    "Fine-tunes": finetune.TABLES,
    "Pipelines": stages.TABLES,
    "Pairs of variants": variants.TABLES,
    "OOM trials": oom.TABLES,
    "Imported runs": imported.TABLES,
    "Every study": (REPRODUCTION, PROVENANCE),
}
TABLES = {each.name: each for part in PARTS.values() for each in part}
ABOUT_COLUMNS = """\
<!-- `make docs` writes this page from the files `meanings.py` under workflow/trunkline. -->

# Tables and their columns

A study writes its results as CSV files to `results/tables/`, and this page says what each column
means. To find the best learning rate at each budget, for example, open `horizon_best.csv` and read
`horizon` and `lr`. The published results under `results/published/` have the same columns, as far
as their sources give them. [Terms](terms.md) defines words such as line, horizon and arm, and
[Fits and comparisons](fitting.md) says how the statistics are computed.

- An empty cell is a number that does not exist, such as an interval from one seed.
- A column that says "whether" holds `True` or `False`.
- `NAME` in a column's name stands for a name from your study.
- Text that starts with `=`, `+`, `-`, `@` or `'` gets a `'` in front, so that a spreadsheet shows
  it as text and does not run it."""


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


def _rows(names: str) -> list[str]:
    """Make a row for each key of these models. A key with no description is another table's."""
    rows, models = {}, spec_models()
    for name in names.split():
        for key, description in descriptions(models[name]).items():
            rows[key] = _row(key, models[name].model_fields[key], description)
    return list(rows.values())


def table(names: str) -> str:
    """Tabulate some models' keys. Rows that the models after "without" have are left out."""
    shown, _, known = names.partition(" without ")
    rows = (row for row in _rows(shown) if row not in _rows(known))
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def _with_every_kind(page: str) -> str:
    """Add to the page a heading and a table of keys for each kind that has no heading yet."""
    for kind in KINDS.values():
        is_model = isinstance(kind.spec, type) and issubclass(kind.spec, Spec)
        heading = f"\n## `{kind.name}`\n"
        if is_model and heading not in page:
            page += f"{heading}\n<!-- keys: {kind.spec.__name__} -->\n"
    return page


def refreshed(page: str) -> str:
    """Rewrite all the tables of keys in a page."""

    def block(found: re.Match[str]) -> str:
        return f"<!-- keys: {found[1]} -->\n{table(found[1])}"

    return BLOCK.sub(block, _with_every_kind(page))


def unexplained(name: str, columns: Iterable[str]) -> list[str]:
    """List the columns of a table that have no meaning in the reference."""
    known = (TABLES[name], EVERY_TABLE)
    return [column for column in columns if not any(each.explains(column) for each in known)]


def _link(text: str) -> str:
    """Link to the heading that has this text."""
    return f"[{text}](#{text.strip('`').lower().replace(' ', '-')})"


def _column_blocks(heading: str, meanings: Meanings) -> Iterator[str]:
    yield f"### {heading}"
    about, groups = meanings.about, [_link(group.name) for group in meanings.groups]
    yield f"{about} It also has the columns under {prose.listed(groups)}." if groups else about
    rows = (
        [", ".join(map(prose.code, names.split())), meaning]
        for names, meaning in meanings.columns.items()
    )
    yield prose.table(["Column", "Meaning"], rows)


def columns_page() -> str:
    """Write the whole of `docs/columns.md`."""
    contents = [
        [_link(title), ", ".join(_link(prose.code(each.name)) for each in part)]
        for title, part in PARTS.items()
    ]
    blocks = [ABOUT_COLUMNS, prose.table(["Part", "Tables"], contents)]
    for title, part in PARTS.items():
        blocks.append(f"## {title}")
        for each in part:
            blocks += _column_blocks(prose.code(each.name), each)
    blocks.append("## Columns that several tables share")
    groups = {group.name: group for each in TABLES.values() for group in each.groups}
    for group in (*groups.values(), EVERY_TABLE):
        blocks += _column_blocks(group.name, group)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    keys, *columns = map(Path, sys.argv[1:])
    keys.write_text(refreshed(keys.read_text(encoding="utf-8")), encoding="utf-8")
    for path in columns:
        path.write_text(columns_page(), encoding="utf-8")
