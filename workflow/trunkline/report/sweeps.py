"""The opening of any sweep's summary: its answer, how sure that is, and what to run next.

`SweepReport` holds a sweep's tables, without the names that all its lines share, and picks the gaps
that the study asks about. The answer has one claim for each two rivals, at the largest budget. A
fault that tilts the comparison is said with it, any other under the doubts, and each one's remedy
under the next steps. Pretraining and the fine-tune add only what is their own.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from trunkline.analysis.claims import Claim, Quantity
from trunkline.analysis.columns import (
    by_line,
    compared_columns,
    line_label,
    matching,
    measure_in,
    settings_label,
    tuned_columns,
)
from trunkline.analysis.comparison import against_the_baseline, asked_gaps
from trunkline.analysis.winners import as_reported, rests_on_fresh_seeds, tuning_runs
from trunkline.report.claims import RULE, sentence, size, tally, value_words
from trunkline.report.fairness import FAIR, LR_STEP, Fairness, Fault
from trunkline.report.prose import (
    Answer,
    Doubt,
    NextStep,
    bullets,
    count,
    escape,
    listed,
    seeds_key,
    table,
)
from trunkline.sweep.measure import MEAN
from trunkline.sweep.verdicts import ENOUGH_SEEDS, differing

Row = Mapping[Any, Any]
MOST_SHOWN = 5
NONE_COMPLETED = "no configuration completed with every seed"
FRESH_FAILED = "its best settings diverged with every fresh seed"
UNCOUNTED = (
    "A script does not say how much it trains, so see for yourself that the budgets are equal."
)
USUAL_MARGIN = 0.002


def at_most(items: list[str]) -> str:
    """Make a list, or leave one item as it is. What goes beyond `MOST_SHOWN` is only counted."""
    if len(items) > MOST_SHOWN + 1:
        items = [*items[:MOST_SHOWN], f"The details below have {len(items) - MOST_SHOWN} more."]
    return bullets(items) if len(items) > 1 else "".join(items)


class SweepReport:
    # Whether the tables of winners and gaps hold scores as they are, and not as losses.
    HAS_SCORES = False

    def __init__(self, runs: pd.DataFrame, best: pd.DataFrame, comparison: pd.DataFrame) -> None:
        """The `loss` of `runs` is what they are ranked by."""
        self.varied = [part for part in compared_columns(runs) if runs[part].nunique() > 1]
        lines = (names for names, _ in by_line(runs))
        self._short = {line_label(n): line_label({p: n[p] for p in self.varied}) for n in lines}
        self.runs, self.best = self.shortened(runs), as_reported(self.shortened(best))
        self.comparison = self.shortened(comparison)
        self.asked = asked_gaps(self.runs, self.comparison)
        self.lines = {line_label(names): names for names, _ in by_line(self.runs)}
        self.tuned = tuned_columns(runs)
        chosen = measure_in(runs)
        self.quantity, self.noun = Quantity("validation loss", "nats"), "loss"
        if chosen:
            title = chosen.title if self.HAS_SCORES else chosen.loss_title
            names = listed(f'"{name}"' for name in chosen.evaluation.split(MEAN))
            mean = "mean " if MEAN in chosen.evaluation + chosen.metric else ""
            better = chosen.better if self.HAS_SCORES else -1
            self.quantity = Quantity(f"{mean}{title} on {names}", chosen.unit, better)
            self.noun = "loss" if title == "loss" else "score"

    def shortened(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Cut the names of a table's lines to the parts in which they differ."""
        if "a" in rows:
            return rows.assign(**{end: rows[end].map(self._short) for end in "ab"})
        rows = rows.drop(columns=[p for p in compared_columns(rows) if p not in self.varied])
        return rows if compared_columns(rows) else rows.assign(method="")

    def short(self, label: str) -> str:
        return self._short.get(label, label)

    # What a kind may put in its own words.

    def budget(self, horizon: float, *tokens: float) -> str:
        """Write a budget with its unit, or nothing if a sweep has no choice of budgets."""
        return f"{tokens[0]:,.0f} tokens"

    def beside(self, row: Row) -> Iterable[str]:
        """Give more sentences on the two lines of a gap."""
        return ()

    def fairness(self) -> Fairness:
        return Fairness(self.runs, self.best, self.asked, self.tuned)

    def own_answers(self) -> Iterator[str]:
        """Say what the study found, apart from its gaps."""
        yield at_most([] if len(self.asked) else list(map(self.best_words, self.last_winners)))

    def own_doubts(self) -> Iterable[str]:
        return ()

    def own_steps(self, is_settled: bool) -> Iterable[str]:
        return ()

    # The answer.

    @cached_property
    def faults(self) -> list[Fault]:
        return [*self._unpaired(), *self.fairness().faults()]

    def _unpaired(self) -> Iterator[Fault]:
        """Name the rivals that both have results, and still no gap."""
        rows = against_the_baseline(self.runs, self.comparison)
        for (a, b), own in rows.groupby(["a", "b"], sort=False):
            is_size = differing(self.lines[str(a)], self.lines[str(b)]) == ["model"]
            has_failed = {a, b} & {label for label, _ in self.without_result}
            if (
                own["gap"].isna().all()
                and not has_failed
                and ("baseline" in self.runs or not is_size)
            ):
                what = "seed" if own["tokens_b"].notna().any() else "budget"
                both = f"{escape(a)} and {escape(b)}"
                yield Fault(f"{both} have no {what} in common.", f"Give {both} the same {what}s.")

    @cached_property
    def last_winners(self) -> list[Row]:
        return [rows.to_dict("records")[-1] for _, rows in by_line(self.best)]

    def label(self, row: Row) -> str:
        return line_label({part: row[part] for part in self.varied})

    def settings(self, winner: Row) -> str:
        return settings_label(winner, (n for n in self.tuned if self.runs[n].nunique() > 1))

    def best_words(self, winner: Row) -> str:
        label, settings = escape(self.label(winner)), escape(self.settings(winner))
        value = f"{value_words(winner['loss_mean'])} {self.quantity.unit}".strip()
        return (
            f"**The best {escape(self.quantity.name)}{label and ' of '}{label} is {value}** at "
            f"{self.budget(winner['horizon'], winner['tokens'])}{settings and ', with '}{settings}."
        )

    @cached_property
    def contests(self) -> list[pd.DataFrame]:
        """The gaps of each two rivals, such as two optimizers, by rising budget.

        The clearest winner comes first. With no baseline, only the pairs of the leader are kept.
        """
        groups: dict[tuple[str, str, str], list[Any]] = {}
        for index, a, b in zip(self.asked.index, self.asked["a"], self.asked["b"], strict=True):
            (part,) = differing(self.lines[a], self.lines[b])
            groups.setdefault((part, self.lines[a][part], self.lines[b][part]), []).append(index)
        found = {
            k: self.asked.loc[v].sort_values("tokens_a", kind="stable") for k, v in groups.items()
        }
        last = {key: -self.quantity.better * rows["gap"].iloc[-1] for key, rows in found.items()}
        wins = Counter((part, b if gap < 0 else a) for (part, a, b), gap in last.items())
        leaders = {part: name for (part, name), _ in reversed(wins.most_common())}
        if "baseline" in self.runs:
            return [found[key] for key in sorted(found, key=last.__getitem__)]
        kept = (key for key in found if leaders[key[0]] in key[1:])
        return [found[key] for key in sorted(kept, key=lambda key: abs(last[key]))]

    def contest_words(self, rows: pd.DataFrame) -> str:
        row = rows.to_dict("records")[-1]
        a, b = self.lines[row["a"]], self.lines[row["b"]]
        (part,) = differing(a, b)
        budget = self.budget(row["horizon"], row["tokens_a"], row["tokens_b"])
        shared = listed(escape(name) for other, name in a.items() if other != part)
        where = (
            f"At {budget}{shared and ' with '}{shared}" if budget else shared and f"With {shared}"
        )
        claim = Claim.of_gap(self.quantity, {**row, "a": a[part], "b": b[part]})
        sentences = [f"{where}{where and ', '}{sentence(claim)}"]
        if len(rows) > 1 and rows["seeds"].max() > 1:
            noun = "comparison" if shared else "budget"
            sentences.append(tally(rows["verdict"], noun, escape(b[part])))
        return " ".join([*sentences, *self.beside(row)])

    @cached_property
    def lead(self) -> Claim | None:
        """How a lone line's last winner stands to its runner-up, on the seeds that chose it."""
        if self.varied or self.best.empty or pd.isna(self.last_winners[0]["lead"]):
            return None
        (row,), seeds = self.last_winners, tuning_runs(self.runs)["seed"].nunique()
        gap = {"gap": -row["lead"], "gap_low": -row["lead_high"], "gap_high": -row["lead_low"]}
        if self.quantity.better > 0:
            gap = {name: row[name.replace("gap", "lead")] for name in gap}
        rival = f"the next best ({row['runner_up']})"
        return Claim.of_interval(self.quantity, rival, self.settings(row), gap, "gap", seeds)

    @cached_property
    def without_result(self) -> list[tuple[str, pd.DataFrame]]:
        """The lines that have no winner at their own largest budget, with their runs there."""
        rungs = ((n, r[r["horizon"] == r["horizon"].max()]) for n, r in by_line(self.runs))
        return [
            (line_label(names), rung)
            for names, rung in rungs
            if matching(self.best, names | {"horizon": rung["horizon"].iloc[0]}).empty
        ]

    def _answers(self) -> Iterator[str]:
        if self.best.empty:
            diverged = int((self.runs["status"] == "diverged").sum())
            cause = f"{diverged} of {count(len(self.runs), 'run')} diverged**, and "
            yield (
                f"**There is no answer{f': {cause}' if diverged else ' yet**: '}no configuration "
                "has completed with every seed."
            )
            return
        contests = list(map(self.contest_words, self.contests))
        first, *rest = filter(None, [*contests[:1], at_most(contests[1:]), *self.own_answers()])
        tilts = [fault.complaint for fault in self.faults if fault.tilts]
        if tilts:
            joint = "\n\n" if first.startswith("- ") else " "
            first = f"**The comparison was not fair**, so this is provisional.{joint}{first}"
        yield from (first, at_most(tilts), *rest)
        yield from self.lacking()

    def lacking(self) -> Iterator[str]:
        for label, rung in self.without_result:
            budget = self.budget(rung["horizon"].iloc[0], rung["tokens"].max())
            yield (
                f"There is no result{label and ' for '}{escape(label)}{budget and ' at '}{budget}: "
                f"{FRESH_FAILED if len(tuning_runs(rung)) < len(rung) else NONE_COMPLETED}."
            )

    # How sure it is, and what to run next.

    def _doubts(self) -> Iterator[str]:
        runs, asked = self.runs, self.asked
        if self.lead:
            yield f"Among the settings, {sentence(self.lead)}"
        if (self.best["seeds"] == 1).all():
            yield "One seed gives no interval, so no difference here is shown to be more than luck."
        elif len(asked):
            yield RULE
            if "most_seeds" in runs:
                yield "The intervals allow for a look after each round of fresh seeds."
            if not rests_on_fresh_seeds(self.best) and (self.best["configs"] > 1).any():
                yield "A gap's seeds also chose the settings, and its interval omits that luck."
        if len(asked) and not any(fault.tilts for fault in self.faults):
            yield FAIR if asked[["tokens_a", "tokens_b"]].notna().all(axis=None) else UNCOUNTED
        yield from (fault.complaint for fault in self.faults if not fault.tilts)
        lost = (runs["status"] == "diverged")[runs.index.difference(tuning_runs(runs).index)].sum()
        if lost:
            yield (
                f"The best settings diverged in {count(lost, 'run')} with a fresh seed. The means "
                "and intervals leave those out, which flatters these settings."
            )
        yield from self.own_doubts()

    def _more_seeds(self) -> Iterator[str]:
        runs, choosing = self.runs, set(tuning_runs(self.runs)["seed"])
        if self.lead and self.lead.verdict == "undecided":
            key = seeds_key("seeds", choosing, runs["seed"], max(ENOUGH_SEEDS, 2 * len(choosing)))
            yield f"To tell the best configuration from the next, run more seeds: {key}."
        rows = [rows.iloc[-1] for rows in self.contests if rows["verdict"].iloc[-1] == "undecided"]
        if rows and "most_seeds" in runs:
            yield "To decide the open comparisons, raise `most` or `margin` under `winner_seeds`."
        elif rows:
            reaches = (row["gap_high"] - row["gap"] for row in rows if row["seeds"] > 1)
            # Sixteen seeds about halve an interval.
            margin = (max(reaches, default=0) or abs(rows[0]["gap"])) / 2 or USUAL_MARGIN
            yield (
                "To decide the open comparisons, add fresh seeds until each has a verdict: "
                f"`winner_seeds: {{margin: {margin:.1g}, most: 16}}`. As the margin, give the "
                "least gap that matters to you."
            )

    def _next_steps(self) -> Iterator[str]:
        steps = [
            f"Try a lower learning rate{label and ' for '}{escape(label)}: add "
            f"`{rung['lr'].min() / LR_STEP:.3g}` to the values of `lr` in the `grid`."
            for label, rung in self.without_result
            if (rung["status"] == "diverged").any() and rung["lr"].notna().any()
        ]
        if len(self.best):
            steps += [*(fault.remedy for fault in self.faults), *self._more_seeds()]
            steps += self.own_steps(is_settled=not steps)
        yield from dict.fromkeys(steps)

    def opening(self) -> Iterator[str]:
        yield from map(Answer, filter(None, self._answers()))
        yield from map(Doubt, self._doubts() if len(self.best) else ())
        yield from map(NextStep, self._next_steps())

    # The details.

    def gap_cells(self, row: Row) -> dict[str, str]:
        cells = {"comparison": f"{escape(row['b'])} against {escape(row['a'])}"}
        cells["budget"] = self.budget(row["horizon"], row["tokens_a"], row["tokens_b"])
        if pd.isna(row["gap"]):
            return cells
        cells |= {"seeds": str(row["seeds"]), "gap": size(Claim.of_gap(self.quantity, row))}
        return cells | {"verdict": row["verdict"]}

    def gap_blocks(self, rows: pd.DataFrame) -> Iterator[str]:
        """Make one table of these rows of the comparison."""
        if len(rows):
            unit = self.quantity.unit
            of_what = f"the first side's {self.noun} minus the second's"
            yield f"A gap is {of_what}{unit and ', in '}{unit}."
            cells = pd.DataFrame(map(self.gap_cells, rows.to_dict("records"))).fillna("")
            cells = cells.loc[:, (cells != "").any()]
            yield table(list(cells.columns), cells.to_numpy().tolist())
