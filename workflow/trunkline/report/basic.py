"""The tables, the figure and the words of a sweep whose kind has none of its own.

`studies/basic.py` names these. They use the same winners and gaps as pretraining and the fine-tune.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from trunkline.analysis.columns import (
    by_line,
    matching,
    tuned_columns,
)
from trunkline.analysis.comparison import gap_table
from trunkline.analysis.winners import as_reported, judging_runs, winners, winning_runs
from trunkline.plan.kind import Stored
from trunkline.plan.section import Section
from trunkline.report.axes import facets, legend
from trunkline.report.looks import distinct_looks
from trunkline.report.marks import draw_seeds
from trunkline.report.prose import Tables, escape
from trunkline.report.style import figure
from trunkline.report.sweeps import SweepReport
from trunkline.report.ticks import log_axis
from trunkline.report.venue import shown
from trunkline.spec.functions import OPTION
from trunkline.spec.settings import SETTING_COLUMNS
from trunkline.store.store import Named, Store
from trunkline.sweep.measure import sweep_cells


def _named(names: dict[str, Any]) -> dict[str, Any]:
    """Make the cells of a line and a configuration. A setting that is not ours is an option."""
    settings = {SETTING_COLUMNS.get(key, OPTION + key): v for key, v in names["settings"].items()}
    line = {"line": names.get("line", "all"), "horizon": names["horizon"], "lr": math.nan}
    return line | settings


def _runs(named: Iterable[Named]) -> pd.DataFrame:
    rows = []
    for record, names in named:
        row = {"identity": record.identity, **_named(names), "seed": names["seed"]}
        row |= {key: record.result[key] for key in ("tokens", "status", "loss")}
        rows.append(row | sweep_cells(names))
    return pd.DataFrame(rows).astype({"loss": float})


def tables_of(name: str, stored: Stored) -> dict[str, pd.DataFrame]:
    runs = _runs(stored.runs)
    best = winners(runs)
    best = best.drop(columns=[c for c in ("method", "beta1", "beta2", "params") if c not in runs])
    decided = (
        _named(d) | {key: d[key] for key in ("decision", "reason")} for d in stored.decisions
    )
    columns = ["line", "horizon", *tuned_columns(runs), "decision", "reason"]
    return {
        f"{name}_runs": runs,
        f"{name}_best": best,
        f"{name}_comparison": gap_table(runs, best),
        f"{name}_decisions": pd.DataFrame(decided, columns=columns),
    }


def winning_identities(store: Store, section: Section) -> set[str]:
    runs = _runs((store.read(identity), names) for identity, names in section.rows)
    return set(winning_runs(runs, winners(runs))["identity"])


def draw(name: str, tables: Tables, stem: Path) -> None:
    runs, best = tables(f"{name}_runs"), as_reported(tables(f"{name}_best"))
    won, looks = judging_runs(winning_runs(runs, best)), distinct_looks(runs["line"])
    with figure(stem, table=runs) as canvas:
        (panel,) = facets(canvas, [""], 1, x="Training tokens", y="Loss (nats)")
        log_axis(panel, runs["tokens"])
        for names, rows in by_line(best):
            look, seeds = looks[names["line"]], matching(won, names)
            panel.plot(rows["tokens"], rows["loss_mean"], **look.line)
            draw_seeds(panel, seeds["tokens"], seeds["loss"], look)
        legend(canvas, [look.entry(shown(line)) for line, look in looks.items()], "upper")


def words(name: str, tables: Tables) -> Iterator[str]:
    report = SweepReport(*(tables(f"{name}_{table}") for table in ("runs", "best", "comparison")))
    yield f"## {escape(name.capitalize())}"
    yield from report.opening()
    yield from report.gap_blocks(report.asked)
