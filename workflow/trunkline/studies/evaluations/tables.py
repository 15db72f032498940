"""The evaluations' tables: every run's values, the winners' with intervals, and the gaps."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.plan.kind import Stored
from trunkline.report.findings import findings_table
from trunkline.studies.evaluations.audit import evaluation_findings
from trunkline.studies.evaluations.comparison import gap_rows, level_row, measured
from trunkline.studies.evaluations.scored_runs import ScoredRuns, points, scored_runs
from trunkline.studies.horizon.columns import COMPARED

VALUES = ["identity", "evaluation", "metric", "value", "items"]
MEASURE = ["evaluation", "metric"]
BEST = ["horizon", "tokens", "seeds", "items", "mean", "low", "high", "chance"]
SEEDS = ["horizon", "tokens", "seed", "identity", "value"]
GAPS = ["a", "b", "horizon", "tokens", "seeds", "items", "gap", "gap_low", "gap_high"]


def _value_rows(scored: ScoredRuns) -> Iterator[list[Any]]:
    for run, evaluations in scored.items():
        for name, each in evaluations.items():
            for metric, value in each.result["metrics"].items():
                yield [run, name, metric, value, each.result["items"][metric]]


def evaluations_tables(stored: Stored) -> dict[str, pd.DataFrame]:
    assert stored.store
    scored = scored_runs(stored.store, stored.followed)
    values = pd.DataFrame(_value_rows(scored), columns=VALUES).astype({"value": float})
    winners = list(points(stored.store, stored.followed))
    best, seeds, gaps = [], [], []
    for name in stored.inputs["evaluations"]:
        for metric in values.loc[values["evaluation"] == name, "metric"].unique():
            measure = {"evaluation": name, "metric": metric}
            found = list(filter(None, (measured(p, scored, name, metric) for p in winners)))
            for each in found:
                cells = measure | each.point.cells
                best.append(cells | level_row(each))
                for seed, value in each.values.items():
                    run = {"seed": seed, "identity": each.point.runs[seed], "value": value}
                    seeds.append(cells | run)
            gaps += [measure | row for row in gap_rows(found, metric)]
    named = [kind for kind in COMPARED if any(kind in point.names for point in winners)]
    return {
        "evaluations": values,
        "evaluations_best": pd.DataFrame(best, columns=[*MEASURE, "line", *named, *BEST]),
        "evaluations_seeds": pd.DataFrame(seeds, columns=[*MEASURE, "line", *named, *SEEDS]),
        "evaluations_gaps": pd.DataFrame(gaps, columns=[*MEASURE, *GAPS]),
        "evaluations_audit": findings_table(evaluation_findings(stored, scored)),
    }
