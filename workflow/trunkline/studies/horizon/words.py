"""A pretraining sweep's part of the summary, which `trunkline compare` also draws on.

`report/sweeps.py` has the opening that every sweep has. This adds what only pretraining asks about:
token speed-ups, the best model size, and fits of the loss against tokens. The details have the
table of winners, each fit in sentences, and the table of gaps.
"""

import re
from collections.abc import Iterator

import pandas as pd

from trunkline.analysis.claims import Claim, Quantity
from trunkline.analysis.columns import (
    PASSES,
    by_line,
    horizon_unit,
    horizon_words,
    is_modelled,
    line_label,
    matching,
    ranked,
    tuned_columns,
)
from trunkline.analysis.comparison import against_the_baseline
from trunkline.analysis.winners import edges_of, rests_on_fresh_seeds, tuning_runs
from trunkline.report import forecasts
from trunkline.report.claims import size, value_words
from trunkline.report.fits import fit_sentences, interval, isoflop_sentences, trend_sentence
from trunkline.report.prose import Tables, count, escape, if_there, listed, number, table
from trunkline.report.sweeps import Row, SweepReport, at_most
from trunkline.studies.horizon.tables_predictions import MOST, WEIGHT
from trunkline.sweep.verdicts import are_equal_budgets, verdict_of

SPEEDUP = Quantity("tokens for the same loss", better=1, change="speed-up")
# An interval for a fit over tokens needs this many budgets, and one for the best size's growth.
BUDGETS_FOR_A_FIT, BUDGETS_FOR_SIZES = 4, 3
ABOUT_FITS = (
    "In the fits below, L is the best loss, D the training tokens and N the parameters. E is the "
    "loss that endless training would approach, and alpha says how fast it gets there. An interval "
    "assumes that the curve has this form. The data hardly tell a change in E from one in alpha, "
    "so trust nearby predictions more than either, and read nothing into a difference in E."
)
ABOUT_SPEEDUPS = (
    "A token speed-up of 2 means that the first reaches the second's loss on half the tokens. One "
    "without an interval is only an estimate, and a bound goes by the mean losses. A wall-clock "
    "speed-up is given only for steady timings on one kind of GPU."
)


def bound_words(row: Row) -> str:
    found = (end for end in ("over", "under") if pd.notna(row[f"speedup_{end}"]))
    return "".join(f"{end} {row[f'speedup_{end}']:.2f}" for end in found)


class PretrainingReport(SweepReport):
    def __init__(self, tables: Tables) -> None:
        self.tables, self._read = tables, dict[str, pd.DataFrame]()
        runs = ranked(tables("horizon_runs"))
        super().__init__(runs, tables("horizon_best"), tables("horizon_comparison"))

    def table(self, name: str) -> pd.DataFrame:
        if name not in self._read:
            self._read[name] = self.shortened(self.tables(f"horizon_{name}"))
        return self._read[name]

    def budget(self, horizon: float, *tokens: float) -> str:
        unit, known = horizon_unit(horizon, tokens[0]), [n for n in tokens if pd.notna(n)]
        if unit == "tokens per parameter" and are_equal_budgets(min(known), max(known)):
            return f"{tokens[0]:,.0f} tokens"
        return f"{horizon:,.0f} tokens" if unit == "tokens" else f"{horizon_words(horizon)} {unit}"

    def beside(self, row: Row) -> Iterator[str]:
        pooled = matching(self.table("speedup"), {"a": row["a"], "b": row["b"]}).to_dict("records")
        for each in pooled:
            claim = Claim.of_interval(
                SPEEDUP, row["a"], row["b"], each, "token_speedup", each["seeds"]
            )
            doubt = ", which is undecided" if claim.verdict == "undecided" else ""
            budgets = count(each["horizons"], "budget")
            yield f"Pooled over {budgets}, its token speed-up is {size(claim)}{doubt}."
        is_ahead = row["verdict"] == "better"
        if not pooled and is_ahead and row["speedup_over"] > 1:
            yield f"By the mean losses, its token speed-up there is {bound_words(row)}."

    def _best_sizes(self) -> Iterator[str]:
        """State the best model size, from budgets in FLOPs or else from the fit over sizes."""
        minima = self.table("isoflop")
        for names, fits in by_line(self.table("isoflop_fit" if len(minima) else "joint_fit")):
            (fit,), label = fits.to_dict("records"), escape(line_label(names))
            subject = f"best model size{label and ' for '}{label}"
            if minima.empty:
                # An interval over orders of magnitude is no answer, and stays in the details.
                is_vague = fit["optimal_params_high"] > 100 * fit["optimal_params_low"]
                if pd.notna(fit["optimal_params"]) and not (fit["note"] or is_vague):
                    best = f"{fit['optimal_params']:.3g}{interval(fit, 'optimal_params', '.3g')}"
                    yield f"By the fit, the {subject} at {fit['flops']:.3g} FLOPs is {best}."
                continue
            last = matching(minima, names).to_dict("records")[-1]
            best = f"about {float(format(last['best_params'], '.2g')):,.0f} parameters"
            if last["at_edge"]:
                end = "largest" if last["size_to_add"] > last["best_params"] else "smallest"
                best = f"the {end} one tried ({best}), so the true best may lie beyond it"
            words = f"The {subject} at {last['flops']:.3g} FLOPs is {best}."
            if pd.notna(fit["exponent"]):
                verdict = verdict_of(fit["exponent_low"], fit["exponent_high"], better=0)
                trend = {"higher": "It grows", "lower": "It falls"}.get(
                    verdict, "Whether it grows is undecided"
                )
                words += f" {trend}, with an exponent in compute of {fit['exponent']:.2f}"
                words += f"{interval(fit, 'exponent', '.2f')}."
            yield words

    def predictions(self, name: str) -> list[Row]:
        """Read the rows of a table that only a study's own results have."""
        found = if_there(self.tables, f"horizon_{name}")
        return [] if found is None else [*found.to_dict("records")]

    def _forecasts(self) -> Iterator[str]:
        """Set each forecast beside what was then measured."""
        unit, tests = self.quantity.unit, self.predictions("back_tests")
        for row in self.predictions("forecast"):
            label = self.label(row)
            subject = f"{escape(label)} at {self.budget(row['horizon'], row['tokens'])}"
            yield forecasts.checked_words(row, subject, unit)
            if pd.notna(row["gap"]):
                used = sum(self.label(each) == label and each["of"] == "gap" for each in tests)
                words = forecasts.gap_words(row, self.short(row["against"]), label, used, unit)
                is_in = pd.notna(row["measured_gap"])
                yield words + f" The gap was then {row['measured_gap']:+z.3g}." * is_in

    def _mixes(self) -> Iterator[str]:
        for row in self.predictions("mix"):
            name = escape(", ".join(filter(None, [row.get("line"), row["mix"]])))
            subject = f"The search for {name}" + " in the decay" * (row["searched"] == "decay")
            if pd.isna(row["predicted"]):
                yield f"{subject} found no mix: only {count(row['trials'], 'trial')} gave scores."
                continue
            shares = {
                column.removeprefix(WEIGHT): share
                for column, share in row.items()
                if column.startswith(WEIGHT) and share > 0
            }
            parts = (
                f"{share:.1%} {escape(corpus)}"
                + " (all that its passes allow)" * (1 > row[MOST + corpus] <= share + 1e-9)
                for corpus, share in sorted(shares.items(), key=lambda item: -item[1])
            )
            yield f"{subject} found {listed(parts)}, from {count(row['trials'], 'trial')}."

    def prediction_blocks(self) -> Iterator[str]:
        """Give the forecasts' back-tests, and how each mix that was found has done."""
        tests = [row for row in self.predictions("back_tests") if row["of"] == "loss"]
        for row in self.predictions("forecast"):
            settings = {
                n: row[n]
                for n in self.tuned
                if self.runs[n].nunique() > 1 and pd.notna(row[n]) and row[n] != ""
            }
            words = f" Its settings are {forecasts.settings_words(settings)}." * bool(settings)
            yield f"The forecast for {escape(self.label(row))}: {forecasts.reach_words(row)}{words}"
        if tests:
            yield forecasts.ABOUT_BACK_TESTS
            cells = zip(tests, forecasts.back_test_cells(tests), strict=True)
            rows = ([escape(self.label(test)), *own] for test, own in cells)
            yield table(["forecast", *forecasts.BACK_TEST_HEADER], rows)
        for row in (row for row in self.predictions("mix") if pd.notna(row["predicted"])):
            label, predicted = escape(self.label(row)), value_words(row["predicted"])
            words = f"At the size and budget of its trials, {label} should score {predicted}"
            if pd.notna(row["measured"]):
                words += f", and it scored {value_words(row['measured'])}"
            if pd.notna(row["held_out_correlation"]):
                words += ". Trials that were left out of the fit are ranked with a correlation of "
                words += f"{row['held_out_correlation']:.2f}"
            yield f"{words}."

    def own_answers(self) -> Iterator[str]:
        yield at_most(list(self._forecasts()))
        yield at_most(list(self._mixes()))
        yield at_most(list(self._best_sizes()))
        if self.table("isoflop").empty:
            yield from super().own_answers()

    def own_doubts(self) -> Iterator[str]:
        runs = self.runs
        if not self.table("isoflop")["at_edge"].all():
            yield "A best model size is interpolated between the sizes tried, and has no interval."
        if "passes" in runs and runs["passes"].max() > 1:
            columns = [name for name in runs.columns if name.startswith(PASSES)]
            most = {name.removeprefix(PASSES): runs[name].max() for name in columns}
            most = most or {"the corpus": runs["passes"].max()}
            repeated = listed(f"{escape(name)} {n:.2f} times" for name, n in most.items() if n > 1)
            yield (
                f"The longest runs read {repeated}. Repeated text helps less than new text, which "
                "bends the curve of loss against tokens."
            )
        if self.predictions("forecast"):
            yield "A forecast's interval comes from back-tests, and its model was not tuned."
        if any(pd.notna(row["predicted"]) for row in self.predictions("mix")):
            yield (
                "A mix was chosen on the items that it is scored on, with the smallest model at "
                "its shortest horizon. An evaluation outside `choose_by` is a stricter test."
            )
        if "tokenizer" in runs:
            yield (
                "At equal tokens, a larger vocabulary reads more text and has more parameters. "
                "A difference between tokenizers includes both effects."
            )
        if "grid_configs" in runs and "partial" not in runs:
            rungs = tuning_runs(runs).groupby([*(self.varied or ["method"]), "horizon"])
            if any(
                len(r[self.tuned].drop_duplicates()) < r["grid_configs"].max() for _, r in rungs
            ):
                yield "The search left out part of the grid, so a winner is the best of the rest."

    def own_steps(self, is_settled: bool) -> Iterator[str]:
        minima, budgets = self.table("isoflop"), self.best["horizon"].nunique()
        sizes = sorted({float(f"{n:.2g}") for n in minima["size_to_add"].dropna()})
        addition = f"add `{2 * self.runs['horizon'].max():.10g}` to `horizons`"
        for row in (row for row in self.predictions("forecast") if pd.notna(row["params_to_add"])):
            if pd.isna(row["measured"]):
                yield (
                    f"To decide more of the forecast, add a rung of {row['params_to_add']:,.0f} "
                    f"parameters and {row['tokens_to_add']:,.0f} tokens."
                )
        if sizes:
            yield (
                f"Add to `models` a size of about {listed(f'{n:,.0f}' for n in sizes)} parameters, "
                "since at some budget the best size is the smallest or largest tried."
            )
        if len(minima) and budgets < BUDGETS_FOR_SIZES:
            yield f"An interval for the best size's growth needs three budgets, so {addition}."
        elif not self.varied and budgets < BUDGETS_FOR_A_FIT:
            yield f"A fit over tokens needs four budgets to get an interval, so {addition}."
        elif is_settled and not sizes:
            yield f"To see whether the answer holds in longer runs, {addition}."

    def gap_cells(self, row: Row) -> dict[str, str]:
        estimate = f"{row['token_speedup']:.2f}{interval(row, 'token_speedup', '.2f')}"
        is_known = 0 < row["token_speedup"] < float("inf") and not bound_words(row)
        is_pointless = self.best["horizon"].nunique() == 1
        note = re.sub(r"\b[ab]\b", lambda end: escape(row[end[0]]), row["note"].partition(";")[0])
        return super().gap_cells(row) | {
            "token speed-up": estimate if is_known else bound_words(row),
            "wall-clock speed-up": number(row["wall_clock_speedup"], ".2f"),
            "note on the speed-up": note if is_known and not is_pointless else "",
        }

    def comparison_blocks(self) -> Iterator[str]:
        rows = against_the_baseline(self.runs, self.comparison)
        # A pair that has no budget in common may still have a speed-up.
        rows = rows[rows.index.isin(self.asked.index) | rows["gap"].isna()]
        yield from self.gap_blocks(rows)
        if rows[["token_speedup", "speedup_over", "speedup_under"]].notna().any(axis=None):
            yield ABOUT_SPEEDUPS

    def winner_blocks(self) -> Iterator[str]:
        runs, best, tuned = self.runs, self.best, tuned_columns(self.best)
        diverged = int((runs["status"] == "diverged").sum())
        yield f"The sweep has {count(len(runs), 'run')}, of which {diverged or 'none'} diverged."
        if best.empty:
            return
        units = dict.fromkeys(map(horizon_unit, best["horizon"], best["tokens"]))
        words = (
            f"A *horizon* is a training budget, here in {listed(units)}. The table gives each "
            f"horizon's *winner*: the configuration with the lowest {escape(self.quantity.name)} "
            "on average over the seeds, among those that completed with every seed."
        )
        if rests_on_fresh_seeds(best):
            words += " The losses here are those of the fresh seeds, which chose no winner."
        if best["at_grid_edge"].any():
            words += " A value marked (edge) is the lowest or highest that was tried."
        yield words

        def cells(row: Row) -> Iterator[str]:
            yield from (escape(row[name]) for name in self.varied)
            yield from (horizon_words(row["horizon"]), f"{row['tokens']:,}")
            for name in tuned:
                value = (
                    number(row[name], "g") if isinstance(row[name], float) else escape(row[name])
                )
                yield f"{value} (edge)" if name in edges_of(row) else value
            yield from (row["seeds"], f"{row['loss_mean']:.4f}", number(row["loss_sd"], ".4f"))

        header = [*self.varied, "horizon", "tokens", *tuned, "seeds", "loss", "sd over seeds"]
        yield table(header, (list(cells(row)) for row in best.to_dict("records")))

    def fit_blocks(self) -> Iterator[str]:
        def subject(names: dict[str, str]) -> str:
            return f"**{escape(line_label(names))}**" if line_label(names) else "this sweep"

        fits = {"fit": "The loss of {}", "joint_fit": "Over all sizes, the loss of {}"}
        if any(self.table(name)["alpha"].notna().any() for name in fits):
            yield ABOUT_FITS
        for name, words in fits.items():
            unfitted: dict[str, list[str]] = {}
            for names, rows in by_line(self.table(name)):
                (fit,) = rows.to_dict("records")
                if pd.isna(fit["alpha"]):
                    unfitted.setdefault(fit["note"], []).append(subject(names))
                else:
                    whose = words.format(subject(names))
                    yield " ".join(fit_sentences(whose, fit, self.quantity.unit))
            for note, subjects in unfitted.items():
                yield f"{words.format(listed(subjects, most=3))} has no fit: {note}."
        for names, rows in by_line(self.table("isoflop_fit")):
            minima = matching(self.table("isoflop"), names).to_dict("records")
            yield " ".join(isoflop_sentences(subject(names), rows.to_dict("records")[0], minima))
        for names, rows in by_line(self.table("trends")) if is_modelled(self.runs) else ():
            yield " ".join(trend_sentence(subject(names), row) for row in rows.to_dict("records"))


def horizon_section(tables: Tables) -> Iterator[str]:
    report = PretrainingReport(tables)
    yield "## Pretraining"
    yield from report.opening()
    yield from report.winner_blocks()
    yield from report.comparison_blocks()
    yield from report.prediction_blocks()
    yield from report.fit_blocks()
