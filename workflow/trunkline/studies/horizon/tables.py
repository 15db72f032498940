"""A sweep's tables: its runs, its pruning's decisions, its curves and its audit.

Each stored record becomes a row of `horizon_runs`, with the study's names for its line and its
settings. The same rows give the winners whose weights `keep` holds on to, and the leading runs that
`trunkline status` shows.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from trunkline.analysis.columns import (
    COLUMNS,
    COMPARED,
    PASSES,
    by_line,
    compared_columns,
    leading,
    line_label,
    loss_words,
    ranked,
    settings_label,
    tuned_columns,
    varied_columns,
)
from trunkline.analysis.winners import tuning_runs, winners, winning_runs
from trunkline.importing.imported import imported_runs, with_imported
from trunkline.plan.architecture import mfu
from trunkline.plan.kind import Stored
from trunkline.plan.section import Section
from trunkline.report.findings import findings_table
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.settings import SETTING_COLUMNS
from trunkline.store.rates import STEPS_FOR_A_RATE
from trunkline.store.store import Named, Record, Store
from trunkline.studies.horizon.audit import curve_table, sweep_findings
from trunkline.studies.horizon.metrics import metrics_table
from trunkline.studies.horizon.published_recipe import is_published
from trunkline.studies.horizon.tables_predictions import forecast_tables, mix_tables
from trunkline.sweep.measure import score_cells, sweep_cells
from trunkline.tables.csvfile import whole_where_possible


def _named(names: dict[str, Any]) -> dict[str, Any]:
    """Make the cells for a line's names and a configuration's settings."""
    settings = {SETTING_COLUMNS.get(name, name): value for name, value in names["settings"].items()}
    return {kind: names[kind] for kind in COMPARED if kind in names} | settings


def _passes_by_corpus(
    recipe: PretrainRecipe, result: dict[str, Any], corpora: dict[str, str]
) -> dict[str, float | None]:
    """Make a cell for the passes over each corpus. `corpora` maps names to identities."""
    passes = result.get("corpus_passes") or dict.fromkeys(recipe.corpora, result["passes"])
    cells = {name: passes.get(identity, 0.0) for name, identity in corpora.items()}
    return {PASSES + name: math.nan if value is None else value for name, value in cells.items()}


def _timed_on(recipe: PretrainRecipe, record: Record) -> str:
    """Name the cards that a run had to itself. A CPU may have been shared, so it gets no name."""
    if recipe.device != "cuda":
        return ""
    return f"{recipe.world_size} x {record.provenance['device_name']}"


def _row(store: Store | None, record: Record, names: dict[str, Any]) -> dict[str, Any]:
    recipe, result = PretrainRecipe.model_validate(record.recipe), record.result
    trained = result["tokens"] - result["start_tokens"]
    timed = result["status"] == "completed" and trained >= STEPS_FOR_A_RATE * recipe.batch_tokens
    speed = trained / result["train_seconds"] if timed else None
    row = {
        "identity": record.identity,
        # As the study gives it. A recipe holds tokens per parameter of its own model.
        "horizon": names.get("horizon", recipe.horizon),
        "seed": recipe.seed,
        **{key: result[key] for key in ("tokens", "start_tokens", "status", "loss", "passes")},
        **_named(names),
        "params": recipe.parameters,
        "active_params": names.get("active_params", recipe.parameters),
        "fork_tokens": recipe.rates.fork * recipe.batch_tokens,
        "tokens_per_second": speed,
        "winner_seed": names["winner_seed"],
        "published_recipe": is_published(record.recipe),
        "mfu": mfu(recipe, speed, record.provenance["device_name"]),
        **score_cells(store, record.identity, names),
        **_passes_by_corpus(recipe, result, names.get("corpora", {})),
        "timed_on": _timed_on(recipe, record),
    }
    if "forecast" in names:
        row["forecast"] = names["forecast"]
    if names.get("in_flops"):
        row["flops"] = names["horizon"]
    return row | sweep_cells(names)


def runs_table(runs: Iterable[Named], store: Store | None = None) -> pd.DataFrame:
    """Make a row for each run, line by line. Scores for `choose_by` are read from the store."""
    table = leading([_row(store, record, names) for record, names in runs], COLUMNS)
    table = table.astype(dict.fromkeys(("loss", "passes", "tokens_per_second", "mfu"), float))
    order = ["horizon", *tuned_columns(table), "seed"]
    table = pd.concat([rows.sort_values(order) for _, rows in by_line(table)], ignore_index=True)
    return table.assign(horizon=whole_where_possible(table["horizon"]))


def _decisions_table(decisions: Sequence[dict[str, Any]], runs: pd.DataFrame) -> pd.DataFrame:
    columns = [*compared_columns(runs), "horizon", *tuned_columns(runs), "decision", "reason"]
    table = pd.DataFrame([decision | _named(decision) for decision in decisions], columns=columns)
    return table.assign(horizon=whole_where_possible(table["horizon"]))


def horizon_tables(stored: Stored) -> dict[str, pd.DataFrame]:
    """Make the sweep's tables that need the store."""
    assert stored.store
    runs = runs_table(stored.runs, stored.store)
    best = winners(ranked(runs))
    tables = {
        "horizon_runs": runs,
        "horizon_decisions": _decisions_table(stored.decisions, runs),
        "horizon_curves": curve_table(runs, best, stored.store),
        "horizon_metrics": metrics_table(runs, best, stored),
        "horizon_audit": findings_table(sweep_findings(runs, best, stored.store)),
        **forecast_tables(stored.predictions.get("forecasts", ()), runs, best),
        **mix_tables(stored.predictions.get("mixes", ()), runs, best, stored.store),
    }
    # Partial results leave imported runs out.
    if "imported" in stored.inputs:
        tables["horizon_runs"] = with_imported(runs, imported_runs(stored.inputs["imported"]))
    return tables


def winning_identities(store: Store, section: Section) -> set[str]:
    """Find the identities of the runs that won their horizon."""
    named = ((store.read(identity), names) for identity, names in section.rows)
    runs = ranked(runs_table(named, store))
    return set(winning_runs(runs, winners(runs))["identity"])


def leaders(store: Store, named: list[Named]) -> Iterator[str]:
    """Describe each line's best single run at the longest horizon that it has reached so far."""
    runs = tuning_runs(ranked(runs_table(named, store)))
    settings = ["lr", *varied_columns(runs)]
    for names, line in by_line(runs.dropna(subset="loss")):
        rung = line[line["horizon"] == line["horizon"].max()]
        best = rung.sort_values("loss", kind="stable").to_dict("records")[0]
        yield (
            f"{line_label(names)}: {loss_words(runs)} {best['loss']:.4f} after "
            f"{best['tokens']:,} tokens with {settings_label(best, settings)}, "
            f"the best of {len(rung):,} run(s) of that length"
        )
