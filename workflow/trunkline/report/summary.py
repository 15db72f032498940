"""A summary in Markdown: the answer, how sure it is, what to run next, and then the details."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from trunkline.plan.kind import Kind
from trunkline.report.blocks import Answer, Doubt, NextStep
from trunkline.report.findings import audit_section
from trunkline.report.prose import Tables, bullets, count, if_there

HEADINGS: dict[type[str], str] = {
    Answer: "The answer",
    Doubt: "How sure it is",
    NextStep: "What to run next",
}
# What each kind has to say, under its title.
Sections = Mapping[str, Sequence[str]]


def _gathered(role: type[str], sections: Sections, general: Sequence[str] = ()) -> Iterator[str]:
    """One part of the opening: what holds for the whole study, and then each kind's blocks."""
    found = {
        title: [block for block in blocks if isinstance(block, role)]
        for title, blocks in sections.items()
    }
    if not (general or any(found.values())):
        return
    yield f"## {HEADINGS[role]}"
    yield from general
    for title, blocks in found.items():
        if blocks and len(sections) > 1:
            yield f"### {title}"
        if role is Answer:
            yield from blocks
        else:
            yield bullets(blocks)


def _audit_errors(kinds: Sequence[Kind], tables: Tables) -> Iterator[str]:
    audits = (if_there(tables, f"{kind.name}_audit") for kind in kinds)
    errors = sum(int((audit["severity"] == "error").sum()) for audit in audits if audit is not None)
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
    """A summary's blocks.

    `doubts` hold for the whole study. `next_steps`, if given, replace those of the kinds.
    """
    sections = {}
    for kind in kinds:
        heading, *blocks = kind.words(tables)
        sections[heading.removeprefix("## ")] = blocks
    yield f"# {title}"
    yield preface
    yield from _gathered(Answer, sections)
    yield from _gathered(Doubt, sections, [*doubts, *_audit_errors(kinds, tables)])
    if next_steps is None:
        yield from _gathered(NextStep, sections)
    else:
        yield from _gathered(NextStep, {}, next_steps)
    for kind, (name, blocks) in zip(kinds, sections.items(), strict=True):
        yield f"## {name} in detail"
        yield from (block for block in blocks if type(block) not in HEADINGS)
        if kind.figures:
            yield f"![{name}](figures/{kind.figures[0].name}.png)"
    yield from audit_section([kind.name for kind in kinds], tables)


def markdown(blocks: Iterable[str]) -> str:
    """The blocks as one text, without the empty ones."""
    return "\n\n".join(block for block in blocks if block) + "\n"
