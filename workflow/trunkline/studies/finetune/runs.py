"""The table of a fine-tune's runs, and that of its winners."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from trunkline.stats.intervals import mean_with_interval
from trunkline.store.steplog import best_validation, validation_loss
from trunkline.store.store import Named, Record, Store
from trunkline.studies.finetune.measures import final_loss, row_counts, tokens_per_second
from trunkline.studies.horizon.analysis.edges import is_at_edge
from trunkline.studies.horizon.analysis.winners import mean_losses
from trunkline.studies.horizon.columns import leading
from trunkline.studies.horizon.tables import score_cells

BEST = [
    *("line", "configuration", "identity", "seeds", "val_loss", "val_loss_low", "val_loss_high"),
    *("base_val_loss", "configs", "at_grid_edge", "edge_settings"),
    *("runner_up", "lead", "lead_low", "lead_high"),
]


def _passes(record: Record) -> float:
    recipe, result = record.recipe, record.result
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
        "base_val_loss": validation["losses"][0],
        "validation_rows": counts.get("conversations"),
        "validation_rows_trained": counts.get("also_trained", 0) if counts else None,
    }


def _row(store: Store, record: Record, names: dict[str, Any]) -> dict[str, Any]:
    recipe, result = record.recipe, record.result
    is_stopped = "stop_after" in recipe and result["status"] == "completed"
    return {
        "identity": record.identity,
        "base": names["base"],
        "seed": recipe["seed"],
        "status": "stopped" if is_stopped else result["status"],
        "steps": len(result["losses"]),
        "tokens": sum(result["step_tokens"]),
        "passes": _passes(record),
        "first_loss": result["losses"][0],
        "final_loss": final_loss(result),
        "tokens_per_second": tokens_per_second(result),
        "peak_mib": max(result["step_memory_mib"]),
        **row_counts(result),
        "rows_left_out": result["rows"].get("left_out", 0),
        **names["settings"],
        **_validation_cells(result),
        **score_cells(store, record, names),
        "line": names["line"],
        "configuration": names["configuration"],
        "tuned": " ".join(names["tuned"]),
    }


def ranked_by(runs: pd.DataFrame) -> str:
    return "score" if "score" in runs else "val_loss"


def tuned_in(runs: pd.DataFrame) -> list[str]:
    return str(runs["tuned"].iloc[0]).split()


def _with_interval(name: str, values: "pd.Series[float]") -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), mean_with_interval(values), strict=True))


def _winner_rows(runs: pd.DataFrame, settings: Sequence[str]) -> Iterator[dict[str, Any]]:
    measure = ranked_by(runs)
    for name, line in runs.groupby("line", sort=False):
        ended = line[line["status"] != "stopped"]
        order = mean_losses(ended.assign(loss=ended[measure]), ["configuration"])["configuration"]
        rivals = [ended[ended["configuration"] == each].set_index("seed") for each in order[:2]]
        if not rivals:
            continue
        won = rivals[0]
        row = {"line": name, "seeds": len(won), "configs": line["configuration"].nunique()}
        row |= {key: won[key].iloc[0] for key in ("configuration", "identity", *settings)}
        row |= _with_interval("val_loss", won["val_loss"])
        row["base_val_loss"] = won["base_val_loss"].mean()
        if measure == "score":
            row |= {"measure": won["measure"].iloc[0]} | _with_interval("score", won["score"])
        edges = [key for key in tuned_in(runs) if is_at_edge(row[key], line[key])]
        row |= {"at_grid_edge": bool(edges), "edge_settings": " ".join(edges)}
        for second in rivals[1:]:
            row["runner_up"] = second["configuration"].iloc[0]
            row |= _with_interval("lead", second[measure] - won[measure])
        yield row


def runs_and_winners(store: Store, named: Sequence[Named]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The tables `finetune` and `finetune_best`."""
    runs = pd.DataFrame([_row(store, record, names) for record, names in named])
    runs = runs.astype(dict.fromkeys(("final_val_loss", "base_val_loss"), float))
    settings = list(named[0][1]["settings"])
    best = leading(list(_winner_rows(runs, settings)), [*settings, *BEST])
    winners = set(zip(best["line"], best["configuration"], strict=True))
    # A lone configuration stands for its section, whether or not anything was held out.
    is_lone = runs["configuration"].nunique() == 1
    pairs = zip(runs["line"], runs["configuration"], strict=True)
    runs["winner"] = [is_lone or pair in winners for pair in pairs]
    runs["winner"] &= runs["status"] != "stopped"
    return runs, best


def shown_run(runs: pd.DataFrame) -> dict[Any, Any]:
    """The one run that stands for all: the winner's with the lowest seed, or else the first."""
    return runs.sort_values("winner", ascending=False, kind="stable").to_dict("records")[0]
