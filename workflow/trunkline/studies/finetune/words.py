"""A fine-tune's part of the summary: its opening, its ranking, and one run in detail."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.prose import Tables, count, escape, if_there, number, table
from trunkline.studies.finetune.runs import ranked_by, shown_run
from trunkline.studies.finetune.words_answer import measure_words, opening
from trunkline.studies.horizon.fit_words import interval

Row = dict[Any, Any]
MOST_SHOWN = 12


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


def _run_sentences(run: Row, subject: str) -> Iterator[str]:
    yield (
        f"The fine-tune of {subject} ran for {count(run['steps'], 'step')} on {run['tokens']:,} "
        f"tokens, which is {run['passes']:.2f} passes over its data, at "
        f"{run['tokens_per_second']:,.0f} tokens a second. Its training loss went from "
        f"{run['first_loss']:.4f} to {run['final_loss']:.4f}, the mean of the last tenth of the "
        "steps."
    )
    if pd.notna(run["val_loss"]):
        yield (
            f"On {count(int(run['validation_rows']), 'held-out row')}, its loss went from "
            f"{run['base_val_loss']:.4f} to {run['val_loss']:.4f} at step {run['best_step']:,.0f}, "
            "whose weights it keeps."
        )
    if run["final_val_loss"] > run["val_loss"]:
        yield f"By its last step that had risen to {run['final_val_loss']:.4f}."
    if run["val_loss"] >= run["base_val_loss"]:
        yield "**No step was better than the model that it started from.**"
    if run["status"] == "completed":
        yield f"`trunkline export {run['identity'][:12]} DIR` writes its weights."


def _sweep_blocks(runs: pd.DataFrame) -> Iterator[str]:
    yield (
        "Each run keeps its weights from the step with the lowest validation loss, its best step. "
        f"A table has up to {MOST_SHOWN} configurations, the best first."
    )
    for _, line in runs.groupby("line", sort=False, dropna=False):
        yield _ranking(line, ranked_by(runs), measure_words(runs))
    yield "`figures/finetune_grid.pdf` shows them all, and `tables/finetune.csv` has every run."


def finetune_section(tables: Tables) -> Iterator[str]:
    runs, best = tables("finetune"), tables("finetune_best")
    run, is_sweep = shown_run(runs), runs["configuration"].nunique() > 1
    yield "## Fine-tuning"
    yield from opening(runs, best, is_evaluated=if_there(tables, "evaluations") is not None)
    if is_sweep and len(best):
        yield from _sweep_blocks(runs)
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
        yield f"Over {count(row['seeds'], 'seed')}, the mean {measure_words(runs)} is {loss}."
    words = rows_lost(run["rows"], run["rows_cut"], run["rows_without_targets"])
    if run["rows_left_out"]:
        words += f" {count(run['rows_left_out'], 'row')} marked as bad answers were left out."
    yield words


def rows_lost(rows: float, cut: float, without_targets: float) -> str:
    return (
        f"{cut:,.0f} of {rows:,.0f} rows were cut at the length limit, and {without_targets:,.0f} "
        "were left out because they had no tokens to learn from."
    )
