"""A fine-tune's part of the summary.

`report/sweeps.py` has the opening that every sweep has. This adds what fine-tuning did to the
model, and the doubts about its held-out rows. The details have a ranking for each line, the table
of gaps, and one run in sentences.
"""

import re
from collections.abc import Iterator

import pandas as pd

from trunkline.analysis.columns import by_line, line_label, matching
from trunkline.report import latex
from trunkline.report.fairness import LR_STEP, Fairness
from trunkline.report.prose import (
    Answer,
    Doubt,
    NextStep,
    Tables,
    count,
    escape,
    if_there,
    number,
    table,
)
from trunkline.report.sweeps import Row, SweepReport, at_most
from trunkline.spec.functions import OPTION
from trunkline.studies.finetune.spec import COLUMNS
from trunkline.studies.finetune.tables import (
    ENDED,
    as_losses,
    labels,
    ranked_by,
    repeated_in,
    shown_run,
    tuned_in,
    with_labels,
)

AMOUNT = re.compile(f"data(_max_rows|_files)?|epochs|{COLUMNS['steps']}")
EQUAL_BUDGETS = "If you want equal budgets, give every run the same `steps` and `batch_size`."


def _grid_key(column: str) -> str:
    """Turn a tuned column's name into the key that a grid takes."""
    if column == COLUMNS["steps"]:
        return "steps"
    return re.sub(r"^(data|model|tokenizer)_", r"\1.", column.removeprefix(OPTION)).removesuffix(
        "."
    )


def _effect(won: pd.DataFrame, label: str = "") -> str:
    """Say what the runs of one configuration did to the model's loss, on any fresh seeds."""
    won = won[won["winner_seed"]] if (won["winner_seed"] & won["val_loss"].notna()).any() else won
    won = won.dropna(subset="val_loss") if won["val_loss"].notna().any() else won
    seeds = "one seed" if len(won) == 1 else f"the mean of {len(won)} seeds"
    subject = f"Fine-tuning {escape(won['base'].iloc[0])}{label and ' with '}{escape(label)}"
    trained_by = won["trained_by"].iloc[0]
    if trained_by not in ("sft", "script"):
        subject = subject.replace("Fine-tuning", f"{trained_by.upper()} on", 1)
    if trained_by == "grpo":
        first, final = won["first_reward"].mean(), won["final_reward"].mean()
        return f"**{subject} took its training reward from {first:.4f} to {final:.4f}** ({seeds})."
    if won["val_loss"].notna().all() and won["base_val_loss"].isna().any():
        return (
            f"**{subject} ended at a validation loss of {won['val_loss'].mean():.4f}** ({seeds})."
        )
    if won["final_loss"].isna().all():
        return f"**{subject} has completed**, and logged no loss."
    if won["val_loss"].isna().any():
        first, final = won["first_loss"].mean(), won["final_loss"].mean()
        return f"**{subject} took its training loss from {first:.4f} to {final:.4f}** ({seeds})."
    before, after = won["base_val_loss"].mean(), won["val_loss"].mean()
    if after >= before:
        return (
            f"**{subject} did not help**: its loss on held-out rows was {before:.4f} before, and "
            f"{after:.4f} at its {'best' if trained_by == 'sft' else 'last'} step ({seeds})."
        )
    return (
        f"**{subject} took its loss on held-out rows from {before:.4f} to {after:.4f}** ({seeds})."
    )


class FinetuneReport(SweepReport):
    HAS_SCORES = True

    def __init__(self, tables: Tables) -> None:
        """Show the tables as those of a sweep with one horizon, in which a stopped run has lost."""
        runs, best = tables("finetune"), tables("finetune_best")
        measure, unused = ranked_by(runs), repeated_in(runs)
        tuned = list(dict.fromkeys(["lr", *tuned_in(runs)]))
        # A tuned key can have the name of a column that names a line.
        renamed = {name: f"{name}." for name in ("model", "tokenizer") if name in runs}
        ended = runs["tokens"].where(runs["status"] == "completed")
        runs = runs.assign(
            horizon=ENDED,
            loss=as_losses(runs).where(runs["status"] == "completed"),
            tokens=ended.groupby([labels(runs), runs["configuration"]]).transform("mean"),
        )
        best = best.assign(horizon=ENDED, tokens=0, loss_mean=best.get(measure))
        runs, best = (
            t.drop(columns=unused, errors="ignore").rename(columns=renamed) for t in (runs, best)
        )
        super().__init__(runs, best, tables("finetune_comparison").assign(horizon=ENDED))
        self.tuned = [renamed.get(name, name) for name in tuned]
        if "score" not in runs and (runs["trained_by"] != "sft").any():
            self.quantity = self.quantity._replace(unit="")
        self.is_evaluated = if_there(tables, "evaluations") is not None

    def budget(self, horizon: float, *tokens: float) -> str:
        return ""

    def settings(self, winner: Row) -> str:
        return str(winner["configuration"])

    def fairness(self) -> Fairness:
        amounts = [name for name in self.tuned if AMOUNT.fullmatch(name)]
        keys = (self.tuned, EQUAL_BUDGETS, _grid_key, amounts)
        return Fairness(self.runs, self.best, self.asked, *keys)

    def won(self, winner: Row) -> pd.DataFrame:
        line = matching(self.runs, self.lines[self.label(winner)])
        return line[line["winner"]]

    def beside(self, row: Row) -> Iterator[str]:
        sides = [matching(self.runs, self.lines[row[end]]) for end in "ab"]
        sides = [side[side["winner"]] for side in sides]
        if all(side["winner_seed"].any() for side in sides):
            sides = [side[side["winner_seed"]] for side in sides]
        starts = [side["start"].dropna() for side in sides]
        if set(starts[0]) != set(starts[1]) and any(each.duplicated().any() for each in starts):
            yield (
                "That holds for these pretrained models alone: several seeds of a line start from "
                "the same one, so the interval leaves out the noise of the earlier stage."
            )

    def own_answers(self) -> Iterator[str]:
        items = []
        for winner in self.last_winners:
            words = _effect(self.won(winner), self.label(winner))
            if winner["configs"] > 1:
                by = f" by {escape(self.quantity.name)}" if "score" in self.runs else ""
                best = f"{winner['configs']}{by} was {escape(winner['configuration'])}"
                words += f" The best of {best}."
            items.append(words.replace("**", "") if len(self.asked) else words)
        yield at_most(items)

    def own_doubts(self) -> Iterator[str]:
        runs, run = self.runs, shown_run(self.runs)
        is_tuned = (self.best["configs"] > 1).any()
        picked = " and the ".join(
            ["step"] * (run["trained_by"] == "sft") + ["settings"] * int(is_tuned)
        )
        if pd.notna(run["validation_rows"]) and "score" not in runs and picked:
            rows = count(int(run["validation_rows"]), "held-out row")
            yield f"The {rows} also picked the best {picked}, which flatters their loss."
        if run["trained_by"] == "script" and "score" not in runs and len(runs) > 1:
            yield (
                "The runs are ranked by the last validation loss that the script has logged. If a "
                "tuned option changes what that loss means, rank them with `choose_by`."
            )
        if run["validation_rows_trained"] > 0:
            yield (
                f"{run['validation_rows_trained']:,.0f} held-out rows ask what a training row "
                "asks, which flatters the validation loss."
            )
        stopped = int((runs["status"] == "stopped").sum())
        if stopped:
            yield (
                f"Pruning stopped {count(stopped, 'run')} early, so a late starter could have been "
                "missed. `tables/finetune_decisions.csv` gives the reasons."
            )

    def own_steps(self, is_settled: bool) -> Iterator[str]:
        run = shown_run(self.runs)
        if run["val_loss"] >= run["base_val_loss"]:
            rate = self.runs["lr"].min() / LR_STEP
            yield f"Try a lower learning rate, such as an `lr` of `{rate:.3g}`."
        if not self.is_evaluated:
            yield (
                "To see what the model forgets, score it on plain text, as with "
                "`evaluations: {prose: {builtin: python-prose, limit: 64}}`."
            )

    def opening(self) -> Iterator[str]:
        runs = self.runs
        is_held_out = "score" in runs or runs[["validation_rows", "val_loss"]].notna().any(
            axis=None
        )
        if is_held_out or (runs["status"] == "diverged").all():
            yield from super().opening()
            return
        configs = runs[runs["status"] != "diverged"].groupby([*self.varied, "configuration"])
        if (runs["tuned"] == "").all():
            ended = by_line(runs[runs["status"] != "diverged"])
            yield Answer(at_most([_effect(line, line_label(names)) for names, line in ended]))
        else:
            yield Answer(
                f"**None of {configs.ngroups} configurations wins**: nothing was held out."
            )
        noun = "reward" if (runs["trained_by"] == "grpo").all() else "loss"
        yield Doubt(
            f"No rows were held out, so a training {noun} may only show that rows were memorized."
        )
        if runs["trained_by"].isin(["grpo", "script"]).any():
            yield NextStep("Rank the runs on held-out rows: name an evaluation under `choose_by`.")
        else:
            yield NextStep(
                "Hold out some rows to validate on: `validation_fraction: 0.1` under `data`."
            )


MOST_SHOWN = 12


def _ranking(runs: pd.DataFrame, measure: str, name: str) -> str:
    rows = []
    for configuration, seeds in runs.groupby("configuration", sort=False):
        # Fresh seeds have no say in the order.
        seeds = seeds[~seeds["winner_seed"]]
        ended = seeds[seeds["status"] != "stopped"]
        seeds = ended if len(ended) else seeds
        status = "diverged" if (seeds["status"] == "diverged").any() else seeds["status"].iloc[0]
        mean = seeds[measure].mean(skipna=False)
        kept_step = seeds["best_step"].astype(float).fillna(seeds["steps"]).median()
        steps = f"{number(kept_step, ',.0f')} of {seeds['steps'].max():,}"
        cells = [escape(configuration), len(seeds), number(mean, ".4f"), steps, status]
        order = as_losses(seeds).mean()
        rows.append(((status != "completed", pd.isna(mean), order), cells))
    first = [cells for _, cells in sorted(rows, key=lambda row: row[0])[:MOST_SHOWN]]
    kept = "best step" if (runs["trained_by"] == "sft").all() else "step kept"
    return table(["configuration", "seeds", name, kept, "status"], first)


def _run_sentences(run: Row, subject: str) -> Iterator[str]:
    words = f"The fine-tune of {subject} ran for {count(run['steps'], 'step')}"
    if run["trained_by"] == "script":
        yield f"{words}, by its log." if run["steps"] else f"The script has fine-tuned {subject}."
    else:
        yield (
            f"{words} on {run['tokens']:,.0f} tokens, which is {run['passes']:.2f} passes over its "
            f"data, at {run['tokens_per_second']:,.0f} tokens a second."
        )
    noun = "reward" if run["trained_by"] == "grpo" else "loss"
    if pd.notna(run[f"final_{noun}"]):
        yield (
            f"Its training {noun} went from {run[f'first_{noun}']:.4f} to "
            f"{run[f'final_{noun}']:.4f}, the mean of the last tenth of the steps."
        )
    if pd.notna(run["val_loss"]) and pd.notna(run["validation_rows"]):
        yield (
            f"On {count(int(run['validation_rows']), 'held-out row')}, its loss went from "
            f"{run['base_val_loss']:.4f} to {run['val_loss']:.4f} at step {run['best_step']:,.0f}, "
            "whose weights it keeps."
        )
    if run["final_val_loss"] > run["val_loss"]:
        yield f"By its last step that had risen to {run['final_val_loss']:.4f}."
    if run["val_loss"] >= run["base_val_loss"]:
        which = "No step was better" if run["trained_by"] == "sft" else "It ends no better"
        yield f"**{which} than the model that it started from.**"
    if run["status"] == "completed":
        yield f"`trunkline export {run['identity'][:12]} DIR` writes its weights."


def typeset(tables: Tables, shown: latex.Labels) -> dict[str, str]:
    return {"tables/finetune_comparison.tex": latex.comparison_table(FinetuneReport(tables), shown)}


def finetune_section(tables: Tables) -> Iterator[str]:
    report, runs = FinetuneReport(tables), with_labels(tables("finetune"))
    run, is_sweep = shown_run(runs), runs.groupby(["line", "configuration"]).ngroups > 1
    yield "## Fine-tuning"
    yield from report.opening()
    if is_sweep and len(report.best):
        best_step = "Each run keeps its weights from the step with the lowest validation loss. "
        keeps_the_best = (runs["trained_by"] == "sft").all() and runs["best_step"].notna().any()
        yield (
            f"{best_step if keeps_the_best else ''}A table has up to {MOST_SHOWN} configurations, "
            "the best first, on the seeds that chose among them. `tables/finetune.csv` has every "
            "run."
        )
        for name, line in runs.groupby("line", sort=False, dropna=False):
            if report.varied:
                yield f"With {escape(name)}:"
            yield _ranking(line, ranked_by(runs), escape(report.quantity.name))
        yield from report.gap_blocks(report.asked)
    subject = escape(run["base"])
    if len(runs) > 1:
        named = [
            run["line"] if run["line"] not in run["configuration"] else "",
            run["configuration"],
        ]
        settings = f"{escape(', '.join(filter(None, named)))} and " if is_sweep else ""
        subject += f", with {settings}seed {run['seed']},"
    if run["status"] == "diverged":
        yield f"The fine-tune of {subject} **diverged at step {run['steps']:,}**."
        return
    yield " ".join(_run_sentences(run, subject))
    if run["trained_by"] == "script":
        return
    words = rows_lost(run["rows"], run["rows_cut"], run["rows_without_targets"])
    if run["rows_left_out"]:
        words += f" {count(run['rows_left_out'], 'row')} marked as bad answers were left out."
    yield words


def rows_lost(rows: float, cut: float, without_targets: float) -> str:
    return (
        f"{cut:,.0f} of {rows:,.0f} rows were cut at the length limit, and {without_targets:,.0f} "
        "were left out because they had no tokens to learn from."
    )
