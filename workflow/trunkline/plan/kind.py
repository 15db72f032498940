"""A kind of study: its keys, its plan, its tables, its figures and its sentences.

Each folder of `studies/` fills in one `Kind`. The planner, the Snakemake rules and the commands
know a kind only through it: they plan its section, make its tables from the stored runs, and make
its figures and its part of the summary from those tables.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trunkline.base.folders import RESULTS
from trunkline.plan.section import Section
from trunkline.store.store import Named, Store

STAGES = "stages"


def key_of_part(part: str) -> str:
    return part.rpartition(".")[2]


def stage_of_part(part: str) -> str:
    """Name a part as a user does: by its entry of `stages`, or else by its own key."""
    return part.split(".")[1] if "." in part else part


def later(name: str) -> Callable[..., Any]:
    """Wrap the function `module:function`, so that its module is imported only when it is called.

    Every job and every start of Snakemake loads all kinds, and must not wait for pandas.
    """

    def call(*arguments: Any, **named: Any) -> Any:
        return pkgutil.resolve_name(name)(*arguments, **named)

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
    predictions: Mapping[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class TableRule:
    """One rule that writes tables."""

    rule: str
    # Returns a DataFrame under the name of each of `tables`, and a string under each of `texts`.
    make: Callable[..., Mapping[str, Any]]
    tables: tuple[str, ...] = ()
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
    # Given a study, whether it has the figure. With None, all do.
    only_if: Callable[[Any], bool] | None = None


@dataclass(frozen=True)
class Kind:
    """All that the workflow and the commands know of one kind of study."""

    # Its key in a study file, and that key's line in the reference.
    name: str
    description: str
    # The model or annotation that checks what stands under its key.
    spec: Any
    # Takes the context and what stands under its key. In a stage, also those keys as `section`.
    plan: Callable[..., Section]
    # Takes a `Stored`.
    tables: TableRule
    # The first that a study has is its main figure.
    figures: tuple[Figure, ...]
    # Takes a `TableFolder`, and gives its part of the summary in blocks, the heading first.
    words: Callable[[Any], Iterable[str]]
    # A second step, which takes a `TableFolder` and needs no store.
    analysis: TableRule | None = None
    # Its tables for a paper. This step takes a `TableFolder` and the study's labels.
    latex: TableRule | None = None
    trains: bool = True
    # Other kinds whose sections' `inputs` its tables show.
    also_reads: tuple[str, ...] = ()
    # Other kinds whose runs its tables show, so that it waits for those. It reads their `inputs`.
    follows: tuple[str, ...] = ()
    # Whether it also follows the sweep of each entry of `stages`.
    follows_stages: bool = False
    folder: Path = RESULTS
    # Whether it has its own summary, and is always a target.
    stands_alone: bool = False
    # The entry of `stages` that this copy of a kind is for. See `in_stage`.
    stage: str = ""
    # A sentence that `trunkline plan` prints about its costs.
    cost_note: str | None = None
    # Lines that Snakemake prints when the section is finished.
    advice: Callable[[Store, Section], Iterable[str]] | None = None
    # The runs of a finished section whose weights `keep: {weights: winners}` keeps.
    winners: Callable[[Store, Section], set[str]] | None = None
    # Given the runs that have finished so far, a line for each that leads.
    leaders: Callable[[Store, list[Named]], Iterable[str]] | None = None

    def in_stage(self, stage: str) -> "Kind":
        """Copy it for a stage, with a folder and rules of its own. It is named by its keys."""
        prefix = f"{STAGES}.{stage}."

        def own(step: TableRule) -> TableRule:
            # Of what a stage's name may hold, a rule's lacks only the hyphen.
            return replace(step, rule=f"{step.rule}_of_{stage.replace('-', '_')}")

        return replace(
            self,
            name=prefix + self.name,
            plan=functools.partial(self.plan, section=prefix + self.name),
            tables=own(self.tables),
            analysis=self.analysis and own(self.analysis),
            latex=self.latex and own(self.latex),
            follows=tuple(prefix + name for name in self.follows),
            follows_stages=False,
            folder=RESULTS / STAGES / stage,
            stage=stage,
        )

    @property
    def key(self) -> str:
        """Its own key in a study file, without those of its stage."""
        return key_of_part(self.name)

    @property
    def subfolder(self) -> Path:
        """Its folder within a study's results."""
        return self.folder.relative_to(RESULTS)

    @property
    def reads_runs(self) -> bool:
        return self.trains or bool(self.follows)

    @property
    def steps(self) -> tuple[TableRule, ...]:
        return tuple(filter(None, (self.tables, self.analysis, self.latex)))

    @property
    def table_names(self) -> list[str]:
        return [name for step in self.steps for name in step.tables]

    @property
    def usual_figure(self) -> Figure | None:
        """The first figure that every study of this kind has, which the summary links to."""
        return next((figure for figure in self.figures if not figure.only_if), None)

    def figures_for(self, study: Any) -> list[Figure]:
        study = study.of_stage(self.stage) if self.stage else study
        return [f for f in self.figures if f.only_if is None or f.only_if(study)]
