"""A fine-tune in sentences: its winner if it is a sweep, and the run that stands for it."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.prose import Tables, count, escape, number, table
from trunkline.studies.finetune.runs import ranked_by, shown_run
from trunkline.studies.horizon.columns import measure_in
from trunkline.studies.horizon.fit_words import interval

Row = dict[Any, Any]
MOST_SHOWN = 12


def _winner_sentences(best: Row, measure: str, name: str) -> Iterator[str]:
    among = f" with {escape(best['line'])}" if best["line"] else ""
    yield (
        f"Of {count(best['configs'], 'configuration')}{among}, "
        f"**{escape(best['configuration'])}** has the lowest {name}: "
        f"{best[measure]:.4f}{interval(best, measure, '.4f')}."
    )
    if pd.isna(best["lead"]):
        return
    lead = f"{best['lead']:.4f}{interval(best, 'lead', '.4f')}"
    verdict = "The seeds do not tell the two apart."
    if pd.isna(best["lead_low"]):
        verdict = "One seed cannot say whether that is luck."
    elif best["lead_low"] > 0:
        verdict = "That is more than the seeds' noise."
    yield f"It leads {escape(best['runner_up'])} by {lead}. {verdict}"


def _ranking(runs: pd.DataFrame, measure: str, name: str) -> str:
    rows = []
    for configuration, seeds in runs.groupby("configuration", sort=False):
        ended = seeds[seeds["status"] != "stopped"]
        seeds = ended if len(ended) else seeds
        status = "diverged" if (seeds["status"] == "diverged").any() else seeds["status"].iloc[0]
        mean = seeds[measure].mean(skipna=False)
        steps = f"{number(seeds['best_step'].median(), ',.0f')} of {seeds['steps'].max():,}"
        cells = [escape(configuration), len(seeds), number(mean, ".4f"), steps, status]
        rows.append(((status != "completed", pd.isna(mean), mean), cells))
    first = [cells for _, cells in sorted(rows, key=lambda row: row[0])[:MOST_SHOWN]]
    return table(["configuration", "seeds", name, "best step", "status"], first)


def _sweep_blocks(runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[str]:
    measure, chosen = ranked_by(runs), measure_in(runs)
    name = f"{chosen.unit} on {escape(chosen.evaluation)}" if chosen else "validation loss"
    if best.empty:
        is_held_out = chosen or runs["validation_rows"].notna().any()
        cause = "none completed with every seed" if is_held_out else "nothing was held out"
        yield f"None of {count(runs['configuration'].nunique(), 'configuration')} wins: {cause}."
        return
    if len(best) > 1:
        yield "These validate on different tokens, so their losses are not compared."
    for row in best.to_dict("records"):
        yield " ".join(_winner_sentences(row, measure, name))
    for _, line in runs.groupby("line", sort=False, dropna=False):
        yield _ranking(line, measure, name)
    yield "`figures/finetune_grid.pdf` shows them all, and `tables/finetune.csv` has every run."


def _run_sentences(run: Row, subject: str) -> Iterator[str]:
    yield (
        f"{subject} trained for {count(run['steps'], 'step')} on {run['tokens']:,} "
        f"tokens, which is {run['passes']:.2f} passes over its data, at "
        f"{run['tokens_per_second']:,.0f} tokens a second. Its loss went from "
        f"{run['first_loss']:.4f} to {run['final_loss']:.4f}, the mean of the last tenth of the "
        "steps."
    )
    if pd.notna(run["val_loss"]):
        yield (
            f"On {count(int(run['validation_rows']), 'held-out row')}, its loss went from "
            f"{run['base_val_loss']:.4f} to {run['val_loss']:.4f} at step {run['best_step']:,.0f}, "
            "which is the step that it keeps."
        )
    if run["final_val_loss"] > run["val_loss"]:
        yield f"By its last step that had risen to {run['final_val_loss']:.4f}."
    if run["val_loss"] >= run["base_val_loss"]:
        yield "**No step was better than the model that it started from.**"
    if run["status"] == "completed":
        yield f"`trunkline export {run['identity'][:12]} DIR` writes its weights."


def _caveats(runs: pd.DataFrame, best: pd.DataFrame, run: Row) -> Iterator[str]:
    if pd.isna(run["validation_rows"]):
        yield "These are training losses: nothing was held out."
    elif len(best) and "score" not in runs:
        yield (
            "The held-out rows picked the step and the settings, which flatters this loss. "
            "Report an evaluation on other rows."
        )
    if run["validation_rows_trained"] > 0:
        yield f"{run['validation_rows_trained']:,.0f} held-out rows ask what a training row asks."
    for edges in best.loc[best["at_grid_edge"].astype(bool), "edge_settings"].unique():
        names = escape(" and ".join(edges.split()))
        yield f"The winner has the lowest or highest {names} tried, so a better one may lie beyond."
    stopped = int((runs["status"] == "stopped").sum())
    if stopped:
        yield f"Pruning stopped {count(stopped, 'run')} early. `finetune_decisions.csv` says why."
    yield rows_lost(run["rows"], run["rows_cut"], run["rows_without_targets"])
    if run["rows_left_out"]:
        yield f"{count(run['rows_left_out'], 'row')} marked as bad answers were left out."


def finetune_section(tables: Tables) -> Iterator[str]:
    runs, best = tables("finetune"), tables("finetune_best")
    run, is_sweep = shown_run(runs), runs["configuration"].nunique() > 1
    yield "## Fine-tune"
    if is_sweep:
        yield from _sweep_blocks(runs, best)
    subject = escape(run["base"])
    if len(runs) > 1:
        settings = f"{escape(run['configuration'])} and " if is_sweep else ""
        subject += f", with {settings}seed {run['seed']},"
    if run["status"] == "diverged":
        yield f"The fine-tune of {subject} **diverged at step {run['steps']:,}**."
        return
    yield " ".join(_run_sentences(run, subject))
    if len(runs) > 1 and len(best) and not is_sweep:
        (row,) = best.to_dict("records")
        loss = f"{row[ranked_by(runs)]:.4f}{interval(row, ranked_by(runs), '.4f')}"
        yield f"Over {count(row['seeds'], 'seed')}, the mean on held-out data is {loss}."
    yield "\n".join(f"- {caveat}" for caveat in _caveats(runs, best, run))


def rows_lost(rows: float, cut: float, without_targets: float) -> str:
    return (
        f"{cut:,.0f} of {rows:,.0f} rows were cut at the length limit, and {without_targets:,.0f} "
        "had no target and were left out."
    )
