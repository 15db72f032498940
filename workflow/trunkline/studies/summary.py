"""The summaries: of a study, of its partial results, and of the published results.

`report/summary.py` assembles each from the kinds' words. This file adds the prefaces and the
closing parts, which are the comparison with the published results and the provenance, and writes
`summary.md` with the tables behind those parts.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from trunkline.base.written import write_text
from trunkline.report.prose import Tables, escape, table
from trunkline.report.summary import markdown, provenance_table, summary_blocks
from trunkline.store.store import Record
from trunkline.studies.kinds import kind_of
from trunkline.studies.published.kind import PUBLISHED
from trunkline.studies.published.reproduction import BY_OUTCOME, BY_VALUE, reproduction_table
from trunkline.studies.published.spec import PUBLISHED_KINDS
from trunkline.studies.published.words import reproduction_section
from trunkline.tables.folder import TableFolder

DEMONSTRATION = (
    "**This study is a demonstration.** Its models, budgets and memory caps were sized to show "
    "each kind of outcome on a laptop, so its numbers are no evidence about training at scale."
)
PARTIAL_WARNING = (
    "**These results are partial** ({counts}). Winners, fits and counts can change as more runs "
    "finish, and those that finish first are no fair sample. Do not publish them."
)
FINISH_FIRST = (
    "Let the study finish before you change it. `trunkline status` shows which runs are left, and "
    "`snakemake` trains them."
)


def _short_commit(commit: str) -> str:
    return f"{commit[:12]}-dirty" if commit.endswith("-dirty") else commit[:12]


def _provenance_section(provenance: pd.DataFrame) -> Iterator[str]:
    if provenance.empty:
        return
    yield "## Provenance"
    yield "The runs were trained on these devices, with this commit and these libraries."
    yield table(
        ["section", "runs", "device", "commit", "libraries"],
        (
            [
                row["section"],
                f"{row['runs']:,}",
                escape(row["device_name"]),
                _short_commit(row["commit"]),
                escape(row["libraries"]),
            ]
            for row in provenance.to_dict("records")
        ),
    )


def summary(
    title: str,
    preface: str,
    sections: Iterable[str],
    tables: Tables,
    closing: Iterable[str] = (),
    demonstration: bool = False,
    next_steps: Sequence[str] | None = None,
) -> str:
    """Write the findings of these sections in Markdown, followed by the blocks of `closing`.

    `next_steps`, if given, replace those that follow from the tables.
    """
    kinds = list(map(kind_of, sections))
    doubts = [DEMONSTRATION] if demonstration else []
    return markdown([*summary_blocks(title, preface, kinds, tables, doubts, next_steps), *closing])


def _write(folder: Path, text: str) -> None:
    write_text(folder / "summary.md", text)


def write_study_summary(
    folder: Path,
    sections: Sequence[str],
    records: Mapping[str, Iterable[Record]],
    demonstration: bool,
    published: bool,
) -> None:
    """Write a study's summary, with its tables of provenance and of published claims."""
    tables = TableFolder(folder)
    provenance = provenance_table(dict(records))
    claims = reproduction_table(sections, tables)
    tables.write("reproduction", claims)
    tables.write("provenance", provenance)
    closing = list(_provenance_section(provenance))
    # A run that has a published recipe is always set beside it.
    if published or claims["comparable"].isin([BY_VALUE, BY_OUTCOME]).any():
        closing = [*reproduction_section(claims), *closing]
    _write(folder, summary("Results", "", sections, tables, closing, demonstration))


def write_partial_summary(
    folder: Path, sections: Sequence[str], counts: str, demonstration: bool
) -> None:
    """Write the summary of unfinished sections. `counts` says how many of their runs are in."""
    preface = PARTIAL_WARNING.format(counts=counts)
    tables = TableFolder(folder)
    text = summary("Partial results", preface, sections, tables, (), demonstration, [FINISH_FIRST])
    _write(folder, text)


def write_published_summary(folder: Path) -> None:
    """Write the summary of the published results, and the table of their claims."""
    tables = TableFolder(folder)
    sections = [kind.name for kind in PUBLISHED_KINDS]
    tables.write("reproduction", reproduction_table(sections, tables))
    _write(folder, markdown(PUBLISHED.words(tables)))
