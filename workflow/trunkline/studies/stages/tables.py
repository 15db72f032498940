"""The table that follows each evaluation through the stages.

It has the winners that each stage's own table of evaluations has, and says of each which winner it
starts from. Of pretraining's horizons it keeps the longest, and those that a later stage takes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from trunkline.plan.evaluations import Directions
from trunkline.plan.kind import STAGES, Stored, key_of_part, stage_of_part
from trunkline.studies.evaluations.comparison import level_row, measured, scale_of
from trunkline.studies.evaluations.scored_runs import BASE, Point, points, scored_runs

COLUMNS = ["evaluation", "metric", "stage", "line", "from_stage", "from_line"]
COLUMNS += ["seeds", "items", "mean", "low", "high", "chance", "unit", "better"]


class Winner(NamedTuple):
    stage: str
    line: str
    point: Point


def _of_one_stage(part: str, found: list[Point], taken: set[str]) -> Iterator[Winner]:
    """Name a stage's winners by what tells them apart. Others start from the runs `taken`."""
    stage = stage_of_part(part)
    last = {repr(point.names): point.horizon for point in found}
    kept = [p for p in found if p.horizon == last[repr(p.names)] or p.all_runs & taken]
    names = [{**p.names, "at": f"at {p.horizon:g}" if p.horizon else ""} for p in kept]
    for point, own in zip(kept, names, strict=True):
        apart = (name for key, name in own.items() if any(n.get(key) != name for n in names))
        line = ", ".join(filter(None, apart))
        line = line.removeprefix(stage).strip() if point.horizon is None else line
        yield Winner(stage, line, point)


def _winners(stored: Stored) -> list[tuple[Winner, Winner | None]]:
    """List each winner, with the one that it starts from."""
    assert stored.store
    records = {run.identity: run for runs in stored.followed.values() for run, _ in runs}
    parents = {key: (run.recipe.get("model") or {}).get("run", "") for key, run in records.items()}
    winners: list[Winner] = []
    for part, runs in stored.followed.items():
        found = [p for p in points(stored.store, {key_of_part(part): runs}) if p.all_runs]
        winners += _of_one_stage(part, found, set(parents.values()))
    pairs: list[tuple[Winner, Winner | None]] = []
    bases: dict[str, Winner] = {}
    for winner in winners:
        starts, base = {parents[key] for key in winner.point.all_runs}, winner.point.base
        parent = next((other for other in winners if other.point.all_runs & starts), None)
        if base and not parent:
            name = base.names["method"].partition(" ")[2]
            key = repr(base.runs)
            if key not in bases:
                bases[key] = Winner(BASE, name or (str(len(bases) + 1) if bases else ""), base)
                pairs.append((bases[key], None))
            parent = bases[key]
        pairs.append((winner, parent))
    return pairs


def stages_table(stored: Stored) -> dict[str, pd.DataFrame]:
    assert stored.store
    rows: list[dict[str, Any]] = []
    evaluations = {name: Directions(*ways) for name, *ways in stored.inputs[STAGES]}
    scored = scored_runs(stored.store, stored.followed) if evaluations else {}
    pairs = _winners(stored) if evaluations else []
    for name, directions in evaluations.items():
        of_runs = [run[name] for run in scored.values() if name in run]
        for metric in dict.fromkeys(m for each in of_runs for m in each.result["metrics"]):
            found = [(measured(w.point, scored, name, metric), w, parent) for w, parent in pairs]
            scores = [each for each, *_ in found if each]
            for each, winner, parent in found:
                if each:
                    scale = scale_of(scores, metric, of_runs[0].is_own, directions.better(metric))
                    names = (name, metric, *winner[:2], *(parent[:2] if parent else ("", "")))
                    rows.append(dict(zip(COLUMNS, names, strict=False)) | level_row(each, scale))
    return {"stages": pd.DataFrame(rows, columns=COLUMNS)}


def named(stages: pd.DataFrame) -> pd.DataFrame:
    """Make the table's names text again, and give it the `tokens` by which metrics are picked."""
    names = ["stage", "line", "from_stage", "from_line"]
    return stages.assign(**{name: stages[name].fillna("").astype(str) for name in names}, tokens=0)
