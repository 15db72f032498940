"""Whether a fine-tune helped and which settings won, how sure that is, and what to run next."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.blocks import ENOUGH_SEEDS, TIE, Answer, Doubt, NextStep, seeds_key, side
from trunkline.report.prose import code, count, escape, listed
from trunkline.studies.finetune.grid import COLUMNS
from trunkline.studies.finetune.runs import ranked_by, shown_run
from trunkline.studies.horizon.columns import are_equal_budgets, measure_in
from trunkline.studies.horizon.fit_words import interval
from trunkline.studies.horizon.words_next import LR_STEP, values_beyond

Row = dict[Any, Any]


def measure_words(runs: pd.DataFrame) -> str:
    chosen = measure_in(runs)
    return f"{chosen.unit} on {escape(chosen.evaluation)}" if chosen else "validation loss"


def _is_held_out(runs: pd.DataFrame) -> bool:
    return "score" in runs or bool(runs["validation_rows"].notna().any())


def _edges(winner: Row) -> list[str]:
    return str(winner["edge_settings"]).split() if winner["at_grid_edge"] else []


def _fairness(runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[str]:
    if len(best) > 1:
        yield (
            "The configurations were validated on different tokens, so their losses cannot all be "
            f"compared. Each of {len(best)} groups has a best one of its own."
        )
    completed = runs[runs["status"] == "completed"]
    for _, line in completed.groupby("line", sort=False):
        tokens = line.groupby("configuration")["tokens"].mean()
        if not are_equal_budgets(tokens.min(), tokens.max()):
            yield (
                "**The comparison was not at equal budgets**: the configurations trained on "
                f"{tokens.min():,.0f} to {tokens.max():,.0f} tokens."
            )
            return
    if len(best) == 1 and completed["configuration"].nunique() > 1:
        yield "The configurations that finished had equal budgets, and one measure."


def _winner(best: Row, runs: pd.DataFrame) -> Iterator[str]:
    measure = ranked_by(runs)
    among = f" with {escape(best['line'])}" if best["line"] else ""
    yield (
        f"Of {count(best['configs'], 'configuration')}{among}, "
        f"**{escape(best['configuration'])}** has the lowest {measure_words(runs)}: "
        f"{best[measure]:.4f}{interval(best, measure, '.4f')}."
    )
    if pd.notna(best["lead"]):
        lead = f"{best['lead']:.4f}{interval(best, 'lead', '.4f')}"
        second = escape(best["runner_up"])
        wordings = {
            "above": f"It beats the next best, {second}, by {lead}.",
            "untested": f"It leads {second} by {lead} with one seed, which may be luck.",
        }
        tie = f"It is **tied** with {second}: its lead of {lead} may be noise."
        yield wordings.get(side(best["lead_low"], best["lead_high"]), tie)
    edges = _edges(best)
    if edges:
        yield (
            f"It has the lowest or highest {escape(listed(edges))} tried, so a better value may "
            "lie beyond."
        )


def _effect(won: pd.DataFrame) -> str:
    """What the runs of one configuration did to the model's loss."""
    seeds = "one seed" if len(won) == 1 else f"the mean of {len(won)} seeds"
    subject = f"Fine-tuning {escape(won['base'].iloc[0])}"
    if won["val_loss"].isna().any():
        first, final = won["first_loss"].mean(), won["final_loss"].mean()
        return f"**{subject} took its training loss from {first:.4f} to {final:.4f}** ({seeds})."
    before, after = won["base_val_loss"].mean(), won["val_loss"].mean()
    if after >= before:
        return (
            f"**{subject} did not help**: its loss on held-out rows was {before:.4f} before, and "
            f"{after:.4f} at its best step ({seeds})."
        )
    return (
        f"**{subject} took its loss on held-out rows from {before:.4f} to {after:.4f}** ({seeds})."
    )


def _answer(runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[str]:
    configs = runs["configuration"].nunique()
    diverged = int((runs["status"] == "diverged").sum())
    if configs == 1 and diverged:
        yield f"**The fine-tune diverged** in {diverged} of {count(len(runs), 'run')}."
    elif configs == 1:
        yield _effect(runs[runs["winner"]] if runs["winner"].any() else runs)
    elif best.empty:
        cause = "none completed with every seed" if _is_held_out(runs) else "nothing was held out"
        yield f"**None of {count(configs, 'configuration')} wins**: {cause}."
    else:
        yield from _fairness(runs, best)
        for winner in best.to_dict("records"):
            won = runs[runs["winner"] & (runs["configuration"] == winner["configuration"])]
            yield " ".join([_effect(won), *_winner(winner, runs)])


def _doubts(runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[str]:
    run = shown_run(runs)
    if run["status"] == "diverged":
        return
    if runs["seed"].nunique() == 1:
        yield "Everything here is from one seed, so its noise is unknown."
    elif best["lead_low"].notna().any():
        yield f"A lead counts only if its 95% interval over the seeds leaves out zero. {TIE}"
    if pd.isna(run["validation_rows"]):
        yield "No rows were held out, so a training loss may only show that rows were memorized."
    elif len(best) and "score" not in runs:
        picked = "step and the settings" if runs["configuration"].nunique() > 1 else "step"
        yield (
            f"The {count(int(run['validation_rows']), 'held-out row')} also picked the best "
            f"{picked}, which flatters their loss. Report an evaluation on other rows."
        )
    if run["validation_rows_trained"] > 0:
        yield (
            f"{run['validation_rows_trained']:,.0f} held-out rows ask what a training row asks, "
            "which flatters the validation loss."
        )
    stopped = int((runs["status"] == "stopped").sum())
    if stopped:
        yield (
            f"Pruning stopped {count(stopped, 'run')} early, so a late starter could have been "
            "missed. `tables/finetune_decisions.csv` gives the reasons."
        )


def _grid_key(column: str) -> str:
    """A tuned column's name as a grid takes it."""
    if column == COLUMNS["steps"]:
        return "steps"
    return re.sub(r"^(data|model|tokenizer)_", r"\1.", column)


def _next_steps(runs: pd.DataFrame, best: pd.DataFrame, is_evaluated: bool) -> Iterator[str]:
    run = shown_run(runs)
    has_failed = best.empty and (runs["status"] == "diverged").any()
    if has_failed or run["val_loss"] >= run["base_val_loss"]:
        yield f"Try a lower learning rate, such as an `lr` of `{runs['lr'].min() / LR_STEP:.3g}`."
    if not _is_held_out(runs):
        yield "Hold out some rows to validate on: `validation_fraction: 0.1` under `data`."
        return
    for winner in best.to_dict("records"):
        line = runs[runs["line"] == winner["line"]]
        for name in _edges(winner):
            values = values_beyond(name, winner[name], line[name], line[name])
            if values:
                words = listed(code(f"{value:.10g}") for value in values)
                key = code(_grid_key(name))
                yield f"Widen the search for {key}: add {words} to its values in the `grid`."
    if len(best) and runs["lr"].nunique() == 1:
        rates = (run["lr"] / LR_STEP, run["lr"], run["lr"] * LR_STEP)
        grid = ", ".join(f"{rate:.3g}" for rate in rates)
        yield f"Tune the learning rate, as with `grid: {{lr: [{grid}]}}`."
    rivalled = best.dropna(subset="lead")
    if not (rivalled["lead_low"] > 0).all():
        total = max(ENOUGH_SEEDS, 2 * runs["seed"].nunique())
        key = seeds_key("seeds", runs["seed"], runs["seed"], total)
        yield f"To tell the best configuration from the next, run more seeds: {key}."
    if len(best) and not is_evaluated:
        yield (
            "Score the model on text that had no say in its training, by adding "
            "`evaluations: {test: {files: test.jsonl}}`."
        )


def opening(runs: pd.DataFrame, best: pd.DataFrame, is_evaluated: bool) -> Iterator[str]:
    yield from map(Answer, _answer(runs, best))
    yield from map(Doubt, _doubts(runs, best))
    yield from map(NextStep, dict.fromkeys(_next_steps(runs, best, is_evaluated)))
