"""A study's summary in Markdown and in HTML, and its table of provenance.

The summary gives the answer, how sure it is and what to run next, and then each kind's details and
the audit. The opening is gathered from the blocks that the kinds' `words` yield. The HTML page
embeds the figures, and the provenance says where and with what the runs were trained.
"""

import base64
import html
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from markdown_it import MarkdownIt

from trunkline.plan.kind import Kind, stage_of_part
from trunkline.report.findings import audit_section
from trunkline.report.prose import Answer, Doubt, NextStep, Tables, bullets, count, escape, if_there
from trunkline.store.provenance import Provenance
from trunkline.store.store import Record
from trunkline.tables.folder import TableFolder

# The table of provenance: where and with what a study's runs were made.

COLUMNS = [
    "section",
    "runs",
    "device_name",
    "commit",
    "libraries",
    "first_finished",
    "last_finished",
]


def _origin(made: Provenance) -> tuple[str, str, str]:
    libraries = ", ".join(map(" ".join, made["libraries"].items()))
    return made["device_name"], made["commit"] or "", libraries


def provenance_table(sections: dict[str, Iterable[Record]]) -> pd.DataFrame:
    """Count the runs of each section, device, commit and set of libraries.

    A run that went on from another job's state counts for each that trained a part of it.
    """
    finished: dict[tuple[str, ...], list[str]] = {}
    for section, records in sections.items():
        for record in records:
            made = record.provenance
            for origin in dict.fromkeys(map(_origin, [*made.get("earlier", []), made])):
                finished.setdefault((stage_of_part(section), *origin), []).append(made["finished"])
    rows = (
        [section, len(times), *origin, min(times), max(times)]
        for (section, *origin), times in finished.items()
    )
    return pd.DataFrame(rows, columns=COLUMNS)


HEADINGS: dict[type[str], str] = {
    Answer: "The answer",
    Doubt: "How sure it is",
    NextStep: "What to run next",
}
# What each kind has to say, under its title.
Sections = Mapping[str, Sequence[str]]


def _gathered(role: type[str], sections: Sections, general: Sequence[str] = ()) -> Iterator[str]:
    """Gather one part of the opening: what holds for the whole study, then each kind's blocks."""
    found: dict[str, list[str]] = {}
    said: set[str] = set()
    for title, blocks in sections.items():
        # What two kinds would both say is said once.
        found[title] = [b for b in blocks if isinstance(b, role) and b and b not in said]
        # Two stages can come to the same answer, and each has to give it.
        said.update(found[title] if role is not Answer else ())
    if not (general or any(found.values())):
        return
    yield f"## {HEADINGS[role]}"
    yield from general
    for title, blocks in found.items():
        if blocks and sum(map(bool, found.values())) > 1:
            yield f"### {title}"
        if role is Answer:
            yield from blocks
        else:
            yield bullets(blocks)


def _tables_of(kind: Kind, tables: Tables) -> Tables:
    if not kind.stage:
        return tables
    assert isinstance(tables, TableFolder)
    return tables.within(kind.subfolder)


def _audits(kinds: Sequence[Kind], tables: Tables) -> Iterator[pd.DataFrame]:
    for kind in kinds:
        audit = if_there(_tables_of(kind, tables), f"{kind.key}_audit")
        if audit is not None:
            yield (
                audit.assign(run=f"{kind.stage}: " + audit["run"].astype(str))
                if kind.stage
                else audit
            )


def _audit_errors(kinds: Sequence[Kind], tables: Tables) -> Iterator[str]:
    errors = sum(int((audit["severity"] == "error").sum()) for audit in _audits(kinds, tables))
    if errors:
        yield (
            f"**The checks of the runs' logs found {count(errors, 'error')}.** Read the audit "
            "below before you rely on the answer."
        )


def summary_blocks(
    title: str,
    preface: str,
    kinds: Sequence[Kind],
    tables: Tables,
    doubts: Sequence[str] = (),
    next_steps: Sequence[str] | None = None,
) -> Iterator[str]:
    """Yield a summary's blocks in order, from its title to its audit.

    `doubts` hold for the whole study. `next_steps`, if given, replace those of the kinds.
    """
    sections: dict[str, list[str]] = {}
    for kind in kinds:
        heading, *blocks = kind.words(_tables_of(kind, tables))
        name, folder = heading.removeprefix("## "), ""
        if kind.stage:
            name, folder = f"Stage {escape(kind.stage)}", f"{kind.subfolder}/"
            blocks = [type(b)(b.replace("`tables/", f"`{folder}tables/")) for b in blocks]
        if kind.usual_figure:
            blocks.append(f"![{name}]({folder}figures/{kind.usual_figure.name}.png)")
        sections.setdefault(name, []).extend(blocks)
    yield f"# {title}"
    yield preface
    yield from _gathered(Answer, sections)
    yield from _gathered(Doubt, sections, [*doubts, *_audit_errors(kinds, tables)])
    if next_steps is None:
        yield from _gathered(NextStep, sections)
    else:
        yield from _gathered(NextStep, {}, next_steps)
    for name, blocks in sections.items():
        yield f"## {name} in detail"
        yield from (block for block in blocks if type(block) not in HEADINGS)
    yield from audit_section(list(_audits(kinds, tables)))


def markdown(blocks: Iterable[str]) -> str:
    """Join the blocks into one text, without the empty ones."""
    return "\n\n".join(block for block in blocks if block) + "\n"


# The summary as one HTML page that needs no other file and no network.

STYLE = """
body {font: 16px/1.5 system-ui, sans-serif; max-width: 56em; margin: 1em auto; padding: 0 1em}
h1 {margin: 0} nav {font-size: 14px} nav a {margin-right: 1em; white-space: nowrap}
table {border-collapse: collapse; font-size: 14px; display: block; overflow-x: auto; margin: 1em 0}
th, td {border-bottom: 1px solid #ccc; padding: 3px 10px; text-align: left}
figure {margin: 1.5em 0} img {width: 100%} figcaption {color: #555; font-size: 14px}
nav + figure {margin: 0.7em 0} nav + figure img {max-height: 46vh; object-fit: contain}
nav + figure + h2 {margin-top: 0.5em}
"""


def page(folder: Path, name: str, captions: dict[str, dict[str, str]]) -> str:
    """Render the summary in a folder as HTML, under the study's name and with its figures.

    Where the summary shows a section's figure, the page shows all of that section's. `captions`
    has their paths and captions, under the path of that figure. The very first goes to the top.
    """

    def embedded(figure: str, text: str) -> str:
        image = base64.b64encode((folder / figure).read_bytes()).decode()
        caption, file = html.escape(text), figure.replace("figures/", "").removesuffix(".png")
        return (
            f'<figure><img alt="{caption}" src="data:image/png;base64,{image}">'
            f"<figcaption><b>{file}.pdf.</b> {caption}</figcaption></figure>"
        )

    figures = {key: [embedded(*each) for each in own.items()] for key, own in captions.items()}
    main = next((own.pop(0) for own in figures.values() if own), "")

    def image(_: Any, tokens: Any, at: int, *rest: Any) -> str:
        return "".join(figures.get(tokens[at].attrs["src"], ()))

    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    markdown.add_render_rule("image", image)
    _, _, text = (folder / "summary.md").read_text(encoding="utf-8").partition("\n")
    tokens, links = markdown.parse(text), []
    for opening, words in itertools.pairwise(tokens):
        if (opening.type, opening.tag) == ("heading_open", "h2"):
            opening.attrs["id"] = anchor = "-".join(words.content.lower().split())
            links.append(f'<a href="#{html.escape(anchor)}">{html.escape(words.content)}</a>')
    title = html.escape(name)
    head = f'<meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
    head += '<meta name="viewport" content="width=device-width, initial-scale=1">'
    top = f"<h1>{title}</h1>\n<nav>{' '.join(links)}</nav>{main}\n"
    body = markdown.renderer.render(tokens, markdown.options, {})
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head>\n<body>\n{top}{body}</body></html>\n'
    )
