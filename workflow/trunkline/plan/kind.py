"""A kind of study: its keys, its plan, its tables, its figures and its sentences."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trunkline.base.folders import RESULTS
from trunkline.plan.context import Context
from trunkline.plan.section import Section
from trunkline.store.store import Named, Store


def later(name: str) -> Callable[..., Any]:
    """The function `module:function`, whose module is imported only when it is called.

    Every job and every start of Snakemake loads all kinds, and must not wait for pandas.
    """

    def call(*arguments: Any) -> Any:
        return pkgutil.resolve_name(name)(*arguments)

    return call


@dataclass(frozen=True)
class Stored:
    """What a kind's tables are made from."""

    # None for a kind that reads no runs.
    store: Store | None = None
    # The record of each of the section's rows, with the study's names for it.
    runs: list[Named] = field(default_factory=list)
    decisions: list[dict[str, Any]] = field(default_factory=list)
    # The `inputs` of the sections that it reads, by their names.
    inputs: Mapping[str, list[Any]] = field(default_factory=dict)
    # The runs of the sections that it follows, by their names.
    followed: Mapping[str, list[Named]] = field(default_factory=dict)


@dataclass(frozen=True)
class TableRule:
    """One rule that writes tables."""

    rule: str
    # Returns a DataFrame under the name of each of `tables`, and a string under each of `texts`.
    make: Callable[[Any], Mapping[str, Any]]
    tables: tuple[str, ...]
    # Its other files, from the kind's folder.
    texts: tuple[str, ...] = ()
    # For an analysis, the tables that it reads.
    reads: tuple[str, ...] = ()


@dataclass(frozen=True)
class Figure:
    """One figure, which is written as `figures/NAME.pdf` and `figures/NAME.png`."""

    name: str
    caption: str
    # The tables that it is drawn from. It can read no others.
    tables: tuple[str, ...]
    # Takes a `TableFolder`, and the figure's path without a suffix.
    draw: Callable[[Any, Path], None]
    # More tables, which it uses where they exist. The published results lack these.
    optional_tables: tuple[str, ...] = ()
    # Given the kind's section of a study, whether that study has the figure. With None, all do.
    only_if: Callable[[Any], bool] | None = None


@dataclass(frozen=True)
class Kind:
    """All that the workflow and the commands know of one kind of study."""

    # Its key in a study file, and that key's line in the reference.
    name: str
    description: str
    # The model or annotation that checks what stands under its key.
    spec: Any
    plan: Callable[[Context, Any], Section]
    # Takes a `Stored`.
    tables: TableRule
    # The summary shows the first.
    figures: tuple[Figure, ...]
    # Takes a `TableFolder`, and gives its part of the summary in blocks, the heading first.
    words: Callable[[Any], Iterable[str]]
    # A second step, which takes a `TableFolder` and needs no store.
    analysis: TableRule | None = None
    trains: bool = True
    # Other kinds whose sections' `inputs` its tables show.
    also_reads: tuple[str, ...] = ()
    # Other kinds whose runs its tables show, so that it waits for those. It reads their `inputs`.
    follows: tuple[str, ...] = ()
    # A kind with another folder stands alone: it has its own summary, and is always a target.
    folder: Path = RESULTS
    # A sentence that `trunkline plan` prints about its costs.
    cost_note: str | None = None
    # Lines that Snakemake prints when the section is finished.
    advice: Callable[[Store, Section], Iterable[str]] | None = None
    # The runs of a finished section whose weights `keep: {weights: winners}` keeps.
    winners: Callable[[Store, Section], set[str]] | None = None
    # Given the runs that have finished so far, a line for each that leads.
    leaders: Callable[[Store, list[Named]], Iterable[str]] | None = None

    @property
    def stands_alone(self) -> bool:
        return self.folder != RESULTS

    @property
    def reads_runs(self) -> bool:
        return self.trains or bool(self.follows)

    @property
    def steps(self) -> tuple[TableRule, ...]:
        return (self.tables, self.analysis) if self.analysis else (self.tables,)

    @property
    def table_names(self) -> list[str]:
        return [name for step in self.steps for name in step.tables]

    def figures_for(self, section: Any) -> list[Figure]:
        """The figures of a study that has this under the kind's key."""
        return [f for f in self.figures if f.only_if is None or f.only_if(section)]
