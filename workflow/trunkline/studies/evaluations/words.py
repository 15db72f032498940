"""The evaluations' part of the summary, and their table for LaTeX.

The answer has a claim for each evaluation: a fine-tune against the model that it started from, and
a sweep's leader against its closest rival. The details have one table of lines against
evaluations, which LaTeX gets too, and one of the gaps.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from trunkline.analysis.claims import Claim, Quantity
from trunkline.analysis.columns import by_line, line_label, measure_in
from trunkline.report import latex
from trunkline.report.claims import RULE, sentence, size, value_words
from trunkline.report.prose import (
    Answer,
    Doubt,
    NextStep,
    Tables,
    code,
    escape,
    if_there,
    listed,
    table,
)
from trunkline.report.sweeps import at_most
from trunkline.studies.evaluations.comparison import (
    against_first_rivals,
    is_at_chance,
    longest,
    main_metrics,
    of_metric,
    short_names,
    shown_metrics,
)
from trunkline.studies.evaluations.scored_runs import BASE, START
from trunkline.sweep.measure import MEAN, TITLES

Row = Mapping[Any, Any]
# With more pairs of lines than this, each line is set only against its first rival.
MOST_PAIRS = 6


def _claim(gap: Row, names: Mapping[str, str]) -> Claim:
    metric = TITLES.get(gap["metric"], gap["metric"])
    unit = "" if gap["unit"] == metric else gap["unit"]
    quantity = Quantity(f'{metric} on "{gap["evaluation"]}"', unit, gap["better"])
    return Claim.of_gap(quantity, {**gap, "a": names[gap["a"]], "b": names[gap["b"]]})


def _main_gaps(last: pd.DataFrame, gaps: pd.DataFrame) -> Iterator[Row]:
    """Pick one metric's gaps for the answer. `last` has each line's score at its largest budget."""
    gaps, trained = longest(gaps, ["a", "b"]), last[last["tokens"] != 0]
    is_to_the_base = ~gaps["a"].isin(trained["line"])
    yield from gaps[is_to_the_base].to_dict("records")
    for _, scores in trained.groupby(trained["horizon"].isna()):
        better = last["better"].iloc[0] or 1
        leader = scores["line"].iloc[int((better * scores["mean"]).argmax())]
        own = gaps[~is_to_the_base & ((gaps["a"] == leader) | (gaps["b"] == leader))]
        yield from own.sort_values("gap", key=abs, kind="stable").head(1).to_dict("records")


def _open_gaps(tables: Tables) -> pd.DataFrame:
    """Select the gaps that a study asks about, and that no sweep's own answer has given."""
    gaps, runs = tables("evaluations_gaps"), if_there(tables, "horizon_runs")
    if runs is not None and "baseline" in runs:
        baselines = [line_label(names) for names, _ in by_line(runs[runs["baseline"]])]
        is_asked = gaps["a"].isin(baselines) != gaps["b"].isin(baselines)
        gaps = gaps[is_asked | gaps["horizon"].isna() | _to_a_start(gaps)]
    for name, its_own in (
        ("horizon", gaps["horizon"].notna() & ~_to_a_start(gaps)),
        ("finetune", gaps["horizon"].isna() & ~_to_a_start(gaps)),
    ):
        winners = if_there(tables, f"{name}_best")
        measure = None if winners is None else measure_in(winners)
        if measure:
            answered = of_metric(gaps, measure.evaluation, measure.metric).index
            gaps = gaps.drop(answered.intersection(its_own.index[its_own]))
    return gaps


def _to_a_start(gaps: pd.DataFrame) -> "pd.Series[bool]":
    return gaps["a"].astype(str).str.match(f"({BASE}|{START})( |$)")


def _answers(best: pd.DataFrame, all_gaps: pd.DataFrame, gaps: pd.DataFrame) -> Iterator[str]:
    names = short_names(best)
    for evaluation, metric in main_metrics(best):
        last = longest(of_metric(best, evaluation, metric), ["line"])
        for gap in _main_gaps(last, of_metric(gaps, evaluation, metric)):
            is_corrected = gap["verdict"] == "undecided" and gap["gap_low"] * gap["gap_high"] > 0
            doubt = (
                " Its interval is too near 0 for a verdict among so many evaluations."
                if is_corrected
                else ""
            )
            yield sentence(_claim(gap, names)) + doubt
        if of_metric(all_gaps, evaluation, metric).empty:
            rows = last.to_dict("records")
            scores = (
                f"{value_words(row['mean'])} for {escape(names[row['line']])}" for row in rows
            )
            title = escape(TITLES.get(metric, metric))
            yield f'On "{escape(evaluation)}", the score in {title} is {listed(scores)}.'


def opening(tables: Tables) -> Iterator[str]:
    """Yield what the evaluations show, how sure that is, and what to run next."""
    best, gaps, audit = (tables(f"evaluations_{name}") for name in ("best", "gaps", "audit"))
    if best.empty:
        yield Answer("**No run has been scored**: the runs diverged, or their weights are gone.")
        return
    found = {name: if_there(tables, f"{name}_best") for name in ("horizon", "finetune")}
    sweeps = [winners for winners in found.values() if winners is not None]
    yield Answer(at_most(list(_answers(best, gaps, _open_gaps(tables)))))
    if gaps["gap_low"].notna().any():
        yield Doubt(RULE)
        yield Doubt(
            "An evaluation's interval also covers the choice of its items, and its verdict is "
            "corrected for the number of evaluations."
        )
    elif len(gaps):
        yield NextStep("To give the evaluations' gaps intervals, list three or more `seeds`.")
    measures = (measure_in(winners) for winners in sweeps if (winners["configs"] > 1).any())
    chosen = {name for measure in measures if measure for name in measure.evaluation.split(MEAN)}
    for name in sorted(chosen):
        yield Doubt(
            f'The best settings were picked on "{escape(name)}", which flatters them there.'
        )
    if chosen == set(best["evaluation"]):
        yield NextStep("Add an entry to `evaluations` that picks nothing, and report that one.")
    guessed = [name for name, rows in best.groupby("evaluation", sort=False) if is_at_chance(rows)]
    if guessed:
        tasks = listed(f'"{escape(name)}"' for name in guessed)
        yield Doubt(f"Accuracy on {tasks} is still at chance, so it decides nothing.")
        yield NextStep(
            f"To measure accuracy on {listed(map(code, guessed))}, add items, or train larger "
            "models for longer."
        )
    for finding in audit[audit["severity"] == "warning"].to_dict("records"):
        yield Doubt(f"In the evaluation {escape(finding['run'])}: {escape(finding['message'])}.")


def _scores(best: pd.DataFrame) -> tuple[list[tuple[str, str]], dict[str, list[Row | None]]]:
    """Arrange the scores at the largest budget: the columns, and each line's cell in each."""
    columns = [pair for pair in shown_metrics(best) if pair[1] != "acc_norm"]
    last = longest(best, ["line"]).to_dict("records")
    cells = {(row["line"], row["evaluation"], row["metric"]): row for row in last}
    return columns, {n: [cells.get((n, *pair)) for pair in columns] for n in best["line"].unique()}


def typeset(tables: Tables, labels: latex.Labels) -> dict[str, str]:
    best = tables("evaluations_best")
    (columns, lines), names = _scores(best), short_names(best)
    header = [
        f"{latex.text(e, labels)} ({latex.text(TITLES.get(m, m), labels)})" for e, m in columns
    ]
    rows = (
        [latex.text(labels.get(line) or names[line], labels)]
        + [f"${cell['mean']:.4f}$" if cell else "" for cell in cells]
        for line, cells in lines.items()
    )
    note = "Each line's mean score at its largest budget, over its fresh seeds if it has any."
    return {"tables/evaluations.tex": latex.tabular(note, ["", *header], rows, 1, best)}


def evaluations_section(tables: Tables) -> Iterator[str]:
    best, gaps = tables("evaluations_best"), _open_gaps(tables)
    yield "## Evaluations"
    yield from opening(tables)
    if best.empty:
        return
    (columns, lines), names = _scores(best), short_names(best)
    yield "These are the scores of each line's best settings, at its largest budget."
    yield table(
        ["line", *(escape(f"{name} ({TITLES.get(metric, metric)})") for name, metric in columns)],
        (
            [escape(names[line]), *(value_words(cell["mean"]) if cell else "" for cell in cells)]
            for line, cells in lines.items()
        ),
    )
    if gaps.groupby(["a", "b"]).ngroups > MOST_PAIRS:
        gaps = against_first_rivals(gaps)
    shown = (longest(of_metric(gaps, *pair), ["a", "b"]) for pair in columns)
    claims = [_claim(gap, names) for rows in shown for gap in rows.to_dict("records")]
    if claims:
        yield "A gap is the first side's score minus the second's."
        yield table(
            ["comparison", "measure", "gap", "verdict"],
            (
                [escape(f"{c.b} against {c.a}"), escape(c.quantity.name), size(c), c.verdict]
                for c in claims
            ),
        )
