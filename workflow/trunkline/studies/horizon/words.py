"""A sweep's part of the summary: its opening, and then its winners, fits and gaps in detail."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.prose import Tables, bullets, count, escape, listed, number, table
from trunkline.studies.horizon.analysis.comparison import against_the_baseline
from trunkline.studies.horizon.analysis.edges import edges_of
from trunkline.studies.horizon.analysis.fairness import FAIR, unfairness
from trunkline.studies.horizon.columns import (
    by_line,
    horizon_words,
    is_modelled,
    line_label,
    matching,
    tuned_columns,
    unit_in,
)
from trunkline.studies.horizon.fit_words import (
    fit_sentences,
    interval,
    isoflop_sentences,
    trend_sentence,
)
from trunkline.studies.horizon.words_answer import answer, speedup_sentence, tally
from trunkline.studies.horizon.words_doubts import doubts
from trunkline.studies.horizon.words_next import next_steps
from trunkline.studies.horizon.words_sweep import ALONE, SweepResults, horizon_unit

ABOUT_FITS = (
    "In the fits below, L is the best loss, D the training tokens and N the parameters. E is the "
    "loss that endless training would approach, and alpha says how fast it gets there. An interval "
    "assumes that the curve has this form. The data hardly tell a change in E from one in alpha, "
    "so trust nearby predictions more than either, and read nothing into a difference in E."
)
ABOUT_SPEEDUPS = (
    "A token speed-up of 2 means that the first reaches the second's loss on half the tokens. One "
    "without an interval is only an estimate. A wall-clock speed-up is given only for steady "
    "timings on one kind of GPU."
)


def _setting(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else escape(value)


def _won_setting(row: dict[Any, Any], name: str) -> str:
    return _setting(row[name]) + (" (edge)" if name in edges_of(row) else "")


def _winners(best: pd.DataFrame, compared: list[str]) -> str:
    tuned = tuned_columns(best)
    return table(
        [*compared, "horizon", "tokens", *tuned, "seeds", "loss", "sd over seeds"],
        (
            [
                *(escape(row[name]) for name in compared),
                *(horizon_words(row["horizon"]), f"{row['tokens']:,}"),
                *(_won_setting(row, name) for name in tuned),
                *(row["seeds"], f"{row['loss_mean']:.4f}", number(row["loss_sd"], ".4f")),
            ]
            for row in best.to_dict("records")
        ),
    )


def _winner_blocks(sweep: SweepResults) -> Iterator[str]:
    runs, best = sweep.runs, sweep.best
    diverged = int((runs["status"] == "diverged").sum())
    units = dict.fromkeys(map(horizon_unit, best["horizon"], best["tokens"]))
    yield f"The sweep has {count(len(runs), 'run')}, of which {diverged or 'none'} diverged."
    if best.empty:
        return
    whose = f"each {listed(sweep.varied)} at " if sweep.varied else ""
    words = (
        f"A *horizon* is a training budget, here in {listed(units)}. The table gives the *winner* "
        f"for {whose}each horizon: the configuration with the lowest mean "
        f"{sweep.measure}, among those that completed with every seed. Every loss, "
        f"fit and gap in this part is in {unit_in(runs)}."
    )
    if "winner_seed" in runs and runs["winner_seed"].any():
        words += (
            " The `seeds` alone chose the winners. The means here also take in the `winner_seeds`,"
            " and gaps take only those, so a gap is not the difference of two of these means."
        )
    if best["at_grid_edge"].any():
        words += " A value marked (edge) is the lowest or highest that was tried."
    yield words
    yield _winners(best, sweep.varied)


def _verdict(a: str, b: str, rows: pd.DataFrame) -> Iterator[str]:
    """What the gaps between two lines show, over all their horizons."""
    gaps = int(rows["gap"].notna().sum())
    if gaps:
        yield tally(rows, a, b, count(gaps, "horizon"))
    matched = int(rows["matched_configs"].sum())
    if matched:
        yield (
            f"Where both ran with the same settings, {a} has the lower mean loss in "
            f"{int(rows['matched_a_lower'].sum())} of {count(matched, 'case')}."
        )


def _speedup_cell(row: dict[Any, Any]) -> str:
    if not row["token_speedup"] > 0:
        return ""
    return f"{row['token_speedup']:.2f}{interval(row, 'token_speedup', '.2f')}"


def _gap_cells(row: dict[Any, Any]) -> dict[str, str]:
    has_gap = pd.notna(row["gap"])
    tried = f"{row['configs_b']:g} against {row['configs_a']:g}" if has_gap else ""
    return {
        "horizon": horizon_words(row["horizon"]),
        "gap": f"{row['gap']:+.4f}{interval(row, 'gap', '+.4f')}" if has_gap else "",
        "token speed-up": _speedup_cell(row),
        "wall-clock speed-up": number(row["wall_clock_speedup"], ".2f"),
        "configurations tried": tried,
        "note on the speed-up": _named_note(row),
    }


def _named_note(row: dict[Any, Any]) -> str:
    """A row's note, with the names of its two lines where the table says a and b."""
    return re.sub(r"\b[ab]\b", lambda end: escape(row[end[0]]), row["note"])


def comparison_blocks(
    runs: pd.DataFrame, comparison: pd.DataFrame, pooled: pd.DataFrame
) -> Iterator[str]:
    """Each pair of lines in words and as a table. With a baseline, only the pairs that have it."""
    shown = against_the_baseline(runs, comparison)
    if len(shown):
        words = "In each comparison below, a gap is the first side's loss minus the second's."
        yield f"{words} {ABOUT_SPEEDUPS}" if shown["token_speedup"].notna().any() else words
    for (a, b), rows in shown.groupby(["a", "b"], sort=False):
        speedups = map(speedup_sentence, matching(pooled, {"a": a, "b": b}).to_dict("records"))
        a, b = escape(a), escape(b)
        yield " ".join([f"**{b} against {a}.**", *_verdict(a, b, rows), *speedups])
        cells = pd.DataFrame(map(_gap_cells, rows.to_dict("records")))
        cells = cells.loc[:, (cells != "").any()].rename(columns={"gap": f"gap in {unit_in(runs)}"})
        yield table(list(cells.columns), cells.to_numpy().tolist())


def fairness_blocks(runs: pd.DataFrame, faults: list[str]) -> Iterator[str]:
    if faults:
        yield "**The contest was not fair in every way.** Read the numbers below with this in mind:"
        yield bullets(map(escape, faults))
    elif len(list(by_line(runs))) > 1:
        yield f"**The contest was fair**: {FAIR}."


def _subject(names: dict[str, str]) -> str:
    label = line_label(names)
    return label if label == ALONE else f"**{escape(label)}**"


def _fit_blocks(sweep: SweepResults) -> Iterator[str]:
    fits = {"horizon_fit": "The loss of {}", "horizon_joint_fit": "Over all sizes, the loss of {}"}
    if any(sweep.table(name)["alpha"].notna().any() for name in fits):
        yield ABOUT_FITS
    for name, subject in fits.items():
        for names, rows in by_line(sweep.table(name)):
            (fit,) = rows.to_dict("records")
            yield " ".join(fit_sentences(subject.format(_subject(names)), fit, unit_in(sweep.runs)))
    for names, rows in by_line(sweep.table("horizon_isoflop_fit")):
        minima = matching(sweep.table("horizon_isoflop"), names).to_dict("records")
        yield " ".join(isoflop_sentences(_subject(names), rows.to_dict("records")[0], minima))
    if is_modelled(sweep.runs):
        for names, rows in by_line(sweep.table("horizon_trends")):
            yield " ".join(trend_sentence(_subject(names), row) for row in rows.to_dict("records"))


def horizon_section(tables: Tables) -> Iterator[str]:
    sweep = SweepResults(tables)
    yield "## Pretraining"
    yield from answer(sweep)
    yield from doubts(sweep)
    yield from next_steps(sweep)
    faults = unfairness(sweep.runs, sweep.best, sweep.comparison)
    if faults:
        yield from fairness_blocks(sweep.runs, faults)
    yield from _winner_blocks(sweep)
    yield from _fit_blocks(sweep)
    yield from comparison_blocks(sweep.runs, sweep.comparison, sweep.table("horizon_speedup"))
