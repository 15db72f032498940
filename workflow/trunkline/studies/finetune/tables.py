"""A fine-tune's tables, and its winner's record in the published form.

Its runs have columns of their own. To pick winners and compare lines, `as_a_sweep` shows them to
`analysis/` as the runs of any sweep, so that the rules are those of pretraining.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from trunkline.analysis.columns import compared_columns, leading, matching, measure_in
from trunkline.analysis.comparison import gap_table
from trunkline.analysis.intervals import mean_with_interval
from trunkline.analysis.winners import (
    fresh_cells,
    is_at_edge,
    mean_losses,
    of_its_method,
    tuning_runs,
    winners,
    winning_runs,
)
from trunkline.plan.kind import Stored
from trunkline.plan.section import Section
from trunkline.report.findings import findings_table, result_findings
from trunkline.report.health import Finding
from trunkline.spec.functions import OPTION
from trunkline.store.steplog import SERIES, best_validation, train_stats, validation_loss
from trunkline.store.store import Named, Record, Store
from trunkline.studies.finetune.measures import (
    final_loss,
    logged_losses,
    row_counts,
    step_rows,
    tokens_per_second,
)
from trunkline.sweep.measure import MEASURE_COLUMNS, score_cells, sweep_cells

# The horizons of a run that has ended and of one that was stopped, and the column of its place.
ENDED, STOPPED, PLACE = 1, 0, OPTION + "place"
# Beside `line`, the columns that can name a line.
OTHER_PARTS = ("optimizer", "parent_line")
STEPS = ["step", *SERIES, "val_loss", "identity"]
BEST = [
    *("line", "configuration", "identity", "seeds", "val_loss", "val_loss_low", "val_loss_high"),
    *("base_val_loss", "configs", "at_grid_edge", "edge_settings"),
    *("runner_up", "lead", "lead_low", "lead_high"),
]


def _passes(record: Record) -> float:
    recipe, result = record.recipe, record.result
    if "passes" in result or recipe["kind"] == "script":
        return result.get("passes") or math.nan
    replicas = recipe["world_size"] // recipe.get("ulysses", 1)
    step_rows, rows = recipe["batch_size"] * recipe["accumulation"] * replicas, result["sequences"]
    if "epochs" not in recipe:
        return float(len(result["losses"]) * step_rows / rows)
    epochs, steps = divmod(len(result["losses"]), math.ceil(rows / step_rows))
    return float(epochs + steps * step_rows / rows)


def _validation_cells(result: dict[str, Any]) -> dict[str, Any]:
    validation = result.get("validation") or {"steps": [], "losses": [None]}
    best = best_validation(validation) if "validation" in result else None
    counts = result.get("validation_rows", {})
    return {
        "val_loss": validation_loss(result),
        "best_step": best.step if best else None,
        "final_val_loss": validation["losses"][-1],
        "base_val_loss": validation["losses"][0] if validation["steps"][:1] == [0] else None,
        "validation_rows": counts.get("conversations"),
        "validation_rows_trained": counts.get("also_trained", 0) if counts else None,
    }


def _line_cells(names: dict[str, Any]) -> dict[str, str]:
    others = {part: names[part] for part in OTHER_PARTS if part in names}
    return {"line": names.get("line") or next(iter(others.values()), "")} | others


def _reward_cells(result: dict[str, Any]) -> dict[str, float]:
    """Average a policy's reward over the first and the last tenth of its steps."""
    rewards = pd.Series(result.get("logged", {}).get("reward", []), dtype=float).dropna()
    tenth = math.ceil(len(rewards) / 10)
    means = {"first_reward": rewards.head(tenth).mean(), "final_reward": rewards.tail(tenth).mean()}
    return means if "reward" in result.get("logged", ()) else {}


def _trained_by(recipe: dict[str, Any]) -> str:
    return "script" if recipe["kind"] == "script" else recipe.get("trl", {}).get("objective", "sft")


def _row(store: Store, record: Record, names: dict[str, Any]) -> dict[str, Any]:
    recipe, result = record.recipe, record.result
    is_stopped = "stop_after" in recipe and result["status"] == "completed"
    return {
        "identity": record.identity,
        "base": names["base"],
        "start": (recipe.get("model") or {}).get("run", ""),
        "trained_by": _trained_by(recipe),
        "seed": recipe["seed"],
        "status": "stopped" if is_stopped else result["status"],
        "steps": max(result.get("steps", ()), default=len(result["losses"])),
        "tokens": sum(result.get("step_tokens", [math.nan])),
        "passes": _passes(record),
        "first_loss": next(iter(logged_losses(result).tolist()), math.nan),
        "final_loss": final_loss(result),
        **_reward_cells(result),
        "tokens_per_second": tokens_per_second(result),
        "peak_mib": max(result.get("step_memory_mib", [math.nan])),
        **row_counts(result),
        "rows_left_out": result.get("rows", {}).get("left_out", 0),
        **names["settings"],
        **_validation_cells(result),
        **score_cells(store, record.identity, names),
        **_line_cells(names),
        "configuration": names["configuration"],
        "tuned": " ".join(names["tuned"]),
        **sweep_cells(names),
    }


def ranked_by(runs: pd.DataFrame) -> str:
    return "score" if "score" in runs else "val_loss"


def as_losses(runs: pd.DataFrame) -> "pd.Series[float]":
    """Give what the runs are ranked by, turned so that less is better."""
    measure = measure_in(runs)
    return measure.as_loss(runs["score"]) if measure else runs["val_loss"]


def tuned_in(runs: pd.DataFrame) -> list[str]:
    return list(dict.fromkeys(name for cell in runs["tuned"] for name in str(cell).split()))


def named_by(table: pd.DataFrame) -> list[str]:
    """List the columns that name a line. Without `lines`, `line` repeats the next of them."""
    return ["line", *(p for p in OTHER_PARTS if p in table and (table["line"] != table[p]).any())]


def repeated_in(table: pd.DataFrame) -> list[str]:
    return [part for part in OTHER_PARTS if part in table and part not in named_by(table)]


def labels(table: pd.DataFrame) -> "pd.Series[str]":
    """Give each row the name of its line, as the table of gaps and the summary have it."""
    names = table[named_by(table)].astype(str).to_numpy()
    return pd.Series([", ".join(filter(None, row)) for row in names], table.index, str)


def with_labels(table: pd.DataFrame) -> pd.DataFrame:
    """Put each line's whole name under `line`, in place of its parts."""
    named = table.assign(line=labels(table)) if len(table) else table
    return named.drop(columns=list(OTHER_PARTS), errors="ignore")


def as_a_sweep(runs: pd.DataFrame) -> pd.DataFrame:
    """Give runs the columns of a sweep's. A configuration is its lr and its place in the table."""
    kept = [*named_by(runs), "lr", "seed", "winner_seed", "baseline", "validated_on", "measure"]
    kept += ["margin", "most_seeds"]
    place = runs.groupby([labels(runs), "configuration"], sort=False).ngroup()
    horizon = (runs["status"] == "stopped").map({True: STOPPED, False: ENDED})
    # The rows that a seed draws differ a little in length.
    ended = runs["tokens"].where(runs["status"] == "completed").groupby(place).transform("mean")
    own: dict[str, Any] = {
        "horizon": horizon,
        "loss": as_losses(runs),
        "tokens": ended.round(),
        PLACE: place,
    }
    return runs[[name for name in kept if name in runs]].assign(**own, row=runs.index)


def _winners(sweep: pd.DataFrame) -> pd.DataFrame:
    """Pick each line's winner among the runs that ended, and count all that the line tried."""
    best, parts = winners(sweep[sweep["horizon"] == ENDED]), compared_columns(sweep)
    tried = (matching(sweep, dict(names))[PLACE].nunique() for _, names in best[parts].iterrows())
    return best.assign(configs=list(tried))


def _with_interval(name: str, values: "pd.Series[float]") -> dict[str, float]:
    found = mean_with_interval(values.dropna())
    return dict(zip((name, f"{name}_low", f"{name}_high"), found, strict=True))


def _winner_row(line: pd.DataFrame, sweep: pd.DataFrame, settings: Sequence[str]) -> dict[str, Any]:
    """Describe the winner of one line. `sweep` has the same runs as `as_a_sweep` gives them."""
    measure, won = ranked_by(line), line[line["winner"]].set_index("seed")
    row: dict[str, Any] = {"seeds": int(won[measure].count()), "configs": sweep[PLACE].nunique()}
    named = [*(name for name in ("line", *OTHER_PARTS) if name in line), "configuration", *settings]
    row |= {key: won[key].iloc[0] for key in named}
    row["identity"] = won.sort_values("winner_seed", kind="stable")["identity"].iloc[0]
    row |= _with_interval("val_loss", won["val_loss"])
    row["base_val_loss"] = won["base_val_loss"].mean()
    if measure == "score":
        row |= {name: won[name].iloc[0] for name in MEASURE_COLUMNS}
        row |= _with_interval("score", won["score"])
    row |= fresh_cells(won.assign(loss=won[measure]))
    alike = of_its_method(line, row, tuned_in(line))
    edges = [key for key in tuned_in(line) if is_at_edge(row[key], alike[key])]
    if line["lr"].nunique() > 1 and alike["lr"].nunique() == 1:
        edges.insert(0, "lr")
    row |= {"at_grid_edge": bool(edges), "edge_settings": " ".join(edges)}
    ended = sweep[sweep["horizon"] == ENDED]
    for place in mean_losses(ended, ["lr", PLACE])[PLACE][1:2]:
        second = line.loc[ended.index[ended[PLACE] == place]].set_index("seed")
        row["runner_up"] = second["configuration"].iloc[0]
        row |= _with_interval("lead", as_losses(second) - as_losses(won))
    return row


def runs_and_winners(store: Store, named: Sequence[Named]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Make the tables `finetune` and `finetune_best`."""
    runs = pd.DataFrame([_row(store, record, names) for record, names in named])
    return with_winners(runs, list(named[0][1]["settings"]))


def with_winners(runs: pd.DataFrame, settings: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Mark the winners in a table of runs, and describe each of them in another."""
    runs = runs.astype(dict.fromkeys(("final_val_loss", "base_val_loss"), float))
    sweep = as_a_sweep(runs)
    runs["winner"] = runs.index.isin(winning_runs(sweep, _winners(sweep))["row"])
    lines = (line for _, line in runs.groupby(labels(runs), sort=False) if line["winner"].any())
    rows = [_winner_row(line, sweep.loc[line.index], settings) for line in lines]
    if sweep[PLACE].nunique() == 1:
        # A lone configuration stands for its section, whether or not anything was held out.
        runs["winner"] = runs["status"] != "stopped"
    return runs, leading(rows, [*settings, *BEST])


def comparison_of(runs: pd.DataFrame) -> pd.DataFrame:
    sweep = as_a_sweep(runs)
    gaps = gap_table(sweep[sweep["horizon"] == ENDED], _winners(sweep))
    measure = measure_in(runs)
    if measure and measure.higher_is_better:
        scores = {name: measure.as_loss(gaps[name]) for name in ("value_a", "value_b")}
        ends = {"gap": "gap", "gap_low": "gap_high", "gap_high": "gap_low"}
        gaps = gaps.assign(**scores, **{name: 0 - gaps[other] for name, other in ends.items()})
    return gaps.drop(columns="horizon").astype(dict.fromkeys(("tokens_a", "tokens_b"), "Int64"))


def shown_run(runs: pd.DataFrame) -> dict[Any, Any]:
    """Pick the run that stands for all: the winner's with the lowest seed, or else the first."""
    order = runs.sort_values(["winner", "winner_seed"], ascending=[False, True], kind="stable")
    return order.to_dict("records")[0]


def _step_rows(record: Record) -> Iterator[dict[str, Any]]:
    validation = record.result.get("validation", {"steps": [], "losses": []})
    losses = dict(zip(validation["steps"], validation["losses"], strict=True))
    for row in step_rows(record.result):
        yield row | {"val_loss": losses.get(row["step"]), "identity": record.identity}


def _findings(runs: pd.DataFrame, records: dict[str, Record]) -> Iterator[Finding]:
    """Audit the winners' runs. That a loser's loss rose or diverged is only its result."""
    shown = runs.assign(label=labels(runs))[runs["winner"] | (not runs["winner"].any())]
    for run in shown.to_dict("records"):
        words = [run["base"], run["label"] if run["label"] not in run["configuration"] else ""]
        name = " ".join(filter(None, [*words, run["configuration"]]))
        name += f" seed={run['seed']}" if len(runs) > 1 else ""
        yield from result_findings(name, records[run["identity"]].result)


def finetune_tables(stored: Stored) -> dict[str, pd.DataFrame | str]:
    assert stored.store
    runs, best = runs_and_winners(stored.store, stored.runs)
    records, shown = {record.identity: record for record, _ in stored.runs}, shown_run(runs)
    is_counted = shown["trained_by"] != "script"
    stats = train_stats(records[shown["identity"]], shown["base"]) if is_counted else {}
    first = stored.runs[0][1]
    decided = [*_line_cells(first), *first["settings"], "percent", "decision", "reason"]
    decisions = [
        d | d["settings"] | _line_cells(d) | {"percent": d["horizon"]} for d in stored.decisions
    ]
    return {
        "finetune": runs,
        "finetune_best": best,
        "finetune_comparison": comparison_of(runs),
        "finetune_steps": leading(
            [r for each in records.values() for r in _step_rows(each)], STEPS
        ),
        "finetune_decisions": pd.DataFrame(decisions, columns=decided),
        "finetune_audit": findings_table(_findings(runs, records)),
        "finetune/train_stats.json": json.dumps(stats, indent=1, allow_nan=False) + "\n",
    }


def winning_identities(store: Store, section: Section) -> set[str]:
    """List the winners' runs, or all where nothing tells them apart."""
    runs, _ = runs_and_winners(store, [(store.read(key), names) for key, names in section.rows])
    return set(runs.loc[runs["winner"] | (not runs["winner"].any()), "identity"])


def leaders(store: Store, named: list[Named]) -> Iterator[str]:
    """Name each line's best single run so far, for `trunkline status`."""
    runs, _ = runs_and_winners(store, named)
    measure = ranked_by(runs)
    for name, line in tuning_runs(runs).dropna(subset=measure).groupby(labels(runs), sort=False):
        best = line.loc[[as_losses(line).idxmin()]].to_dict("records")[0]
        words = best["measure"] if measure == "score" else "validation loss"
        settings = f" with {best['configuration']}" if best["configuration"] else ""
        yield f"{name}: {words} {best[measure]:.4f}{settings}, the best of {len(line):,} run(s)"
