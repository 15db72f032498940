"""The published results have no figures of their own. They get those of the other kinds."""

from collections.abc import Collection

from trunkline.plan.kind import Figure
from trunkline.studies.published.spec import PUBLISHED_KINDS


def figures_from(tables: Collection[str]) -> tuple[Figure, ...]:
    """The figures that every study of their kind has, and that these tables are enough for."""
    return tuple(
        figure
        for kind in PUBLISHED_KINDS
        for figure in kind.figures
        if figure.only_if is None and set(figure.tables) <= set(tables)
    )
