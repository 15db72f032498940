"""A summary in Markdown: each kind's findings with its first figure, and then the audit."""

from collections.abc import Iterable, Iterator, Sequence

from trunkline.plan.kind import Kind
from trunkline.report.findings import audit_section
from trunkline.report.prose import Tables


def summary_blocks(
    title: str, preface: str, kinds: Sequence[Kind], tables: Tables
) -> Iterator[str]:
    yield f"# {title}"
    yield preface
    for kind in kinds:
        heading, *findings = kind.words(tables)
        yield heading
        yield from findings
        if kind.figures:
            yield f"![{heading.removeprefix('## ')}](figures/{kind.figures[0].name}.png)"
    yield from audit_section([kind.name for kind in kinds], tables)


def markdown(blocks: Iterable[str]) -> str:
    """The blocks as one text, without the empty ones."""
    return "\n\n".join(block for block in blocks if block) + "\n"
