"""The answer to a sweep's question. It calls a difference real only where an interval shows it."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from trunkline.report.blocks import Answer, side
from trunkline.report.prose import bullets, by_number, count, escape, listed
from trunkline.studies.horizon.analysis.edges import edges_of
from trunkline.studies.horizon.columns import (
    by_line,
    lacks_a_shared_measure,
    line_label,
    matching,
    settings_label,
    tuned_columns,
    unit_in,
)
from trunkline.studies.horizon.fit_words import interval
from trunkline.studies.horizon.words_sweep import (
    ALONE,
    Row,
    SweepResults,
    budget_words,
    gap_side,
)

MOST_SHOWN = 6


def _at_most(items: list[str]) -> str:
    more = len(items) - MOST_SHOWN
    if more > 1:
        items = [*items[:MOST_SHOWN], f"The details below have {more} more."]
    return bullets(items)


def _fairness(sweep: SweepResults) -> Iterator[str]:
    if sweep.faults:
        yield "**The comparison was not fair in every way**, so the answer is provisional:"
        yield _at_most(sweep.faults)
    elif len(sweep.contests):
        yield (
            f"The comparison was fair: the {sweep.subject} had equal budgets, the same measure and "
            "as much tuning, and no best setting lies at the edge of the values tried."
        )


def tally(rows: pd.DataFrame, a: str, b: str, among: str) -> str:
    """Who is lower in how many of these gaps. `among` names them all, as in "the 4 budgets"."""
    records = rows.dropna(subset="gap").to_dict("records")
    sides: Counter[str] = Counter(map(gap_side, records))
    if sides["untested"] == len(records):
        lower = sum(row["gap"] < 0 for row in records)
        return f"Of {among}, {b} ended lower in {lower}, but with one seed that may be luck."
    shares = {key: "all" if 1 < n == len(records) else str(n) for key, n in sides.items()}
    wins = sorted([("below", b), ("above", a)], key=lambda win: -sides[win[0]])
    parts = [f"{name} is lower in {shares[key]}" for key, name in wins if sides[key]]
    if sides["tie"]:
        parts.append(f"{shares['tie']} {by_number(sides['tie'], 'is a tie', 'are ties')}")
    if sides["untested"]:
        parts.append(f"{sides['untested']} had only one seed")
    return f"Of {among}, {', and '.join(parts)}."


def speedup_sentence(pooled: Row) -> str:
    """Which of two lines needs more tokens for the same loss, by a row of `horizon_speedup`."""
    a, b = escape(pooled["a"]), escape(pooled["b"])
    ratio, low, high = (pooled[f"token_speedup{end}"] for end in ("", "_low", "_high"))
    is_tie = side(low, high, of=1) == "tie"
    if ratio < 1:
        a, b, ratio, low, high = b, a, 1 / ratio, 1 / high, 1 / low
    figures = f"(95%: {low:.2f} to {high:.2f}, from {count(pooled['horizons'], 'budget')})"
    if is_tie:
        return (
            "Neither is shown to need fewer tokens for the same loss: the estimate is that "
            f"{a} needs {ratio:.2f} times as many as {b} {figures}."
        )
    return f"For the same loss, {a} needs {ratio:.2f} times as many tokens as {b} {figures}."


def _budget(row: Row) -> str:
    return budget_words(row["horizon"], row["tokens_a"], row["tokens_b"])


def _lower_first(row: Row) -> tuple[str, str]:
    """The labels of a gap's two lines, beginning with the one whose mean loss is lower."""
    return (row["b"], row["a"]) if row["gap"] < 0 else (row["a"], row["b"])


def _gap_sentence(row: Row, unit: str) -> str:
    lower, higher = map(escape, _lower_first(row))
    size = f"{abs(row['gap']):.3g} {unit}"
    if gap_side(row) == "untested":
        return f"At {_budget(row)}, {lower} ended {size} lower than {higher} with one seed."
    low, high = row["gap_low"], row["gap_high"]
    if row["gap"] < 0:
        low, high = -high, -low
    ends = f"(95%: {low:.3g} to {high:.3g})"
    if gap_side(row) == "tie":
        return f"At {_budget(row)} they are tied: the lead of {lower}, {size} {ends}, may be noise."
    return f"At {_budget(row)}, {lower} is lower by {size} {ends}."


def reference_gaps(sweep: SweepResults) -> tuple[str, pd.DataFrame]:
    """The line that the others are set against, with its gaps: the baseline, or else the leader."""
    rows = sweep.asked
    if "baseline" in sweep.runs:
        return rows["a"].iloc[0], rows
    last = rows[rows["horizon"] == rows["horizon"].max()].to_dict("records")
    ((leader, _),) = Counter(_lower_first(row)[0] for row in last).most_common(1)
    return leader, rows[(rows["a"] == leader) | (rows["b"] == leader)]


def _headline(reference: str, rows: pd.DataFrame, measure: str) -> str:
    """How the others stand to the reference at the largest budget."""
    last = rows[rows["horizon"] == rows["horizon"].max()].to_dict("records")
    rivals: dict[str, list[str]] = {}
    for row in last:
        lower, higher = _lower_first(row)
        rival = higher if lower == reference else lower
        place = "behind" if lower == reference else "ahead"
        standing = {"tie": "tied", "untested": f"{place} once"}.get(gap_side(row), place)
        rivals.setdefault(standing, []).append(escape(rival))
    name = escape(reference)
    clauses: list[str] = []
    for standing in ("ahead", "behind", "tied", "ahead once", "behind once"):
        if standing not in rivals:
            continue
        others, several = listed(rivals[standing]), len(rivals[standing])
        reach, are = by_number(several, "reaches", "reach"), by_number(several, "is", "are")
        in_what = "" if clauses else f" in {measure}"
        wordings = {
            "ahead": f"{others} {reach} a lower {measure} than {name}",
            "behind": f"{name} reaches a lower {measure} than {others}",
            "tied": f"{others} {are} tied with {name}{in_what}",
            "ahead once": f"{others} ended with a lower {measure} than {name}",
            "behind once": f"{name} ended with a lower {measure} than {others}",
        }
        clauses.append(wordings[standing])
    words = f"at {_budget(last[0])} (the largest budget compared), {', and '.join(clauses)}."
    lucky = [standing for standing in rivals if standing.endswith("once")]
    if len(lucky) == len(rivals):
        words += " That is from one seed, and may be luck."
    elif lucky:
        names = listed(rival for standing in lucky for rival in rivals[standing])
        words += f" For {names} that is from one seed, and may be luck."
    return words


def _league(sweep: SweepResults) -> Iterator[str]:
    """The answer where lines differ in one kind of name."""
    reference, rows = reference_gaps(sweep)
    headline = f"Among the {sweep.subject}, {_headline(reference, rows, sweep.measure)}"
    items, thriftier = [], []
    for (a, b), pair in rows.groupby(["a", "b"], sort=False):
        rival = escape(b if a == reference else a)
        sentences = [f"**{rival} against {escape(reference)}.**"]
        sentences.append(_gap_sentence(pair.to_dict("records")[-1], unit_in(sweep.runs)))
        if len(pair) > 1:
            sentences.append(tally(pair, escape(a), escape(b), f"the {len(pair)} budgets"))
        for pooled in matching(sweep.table("horizon_speedup"), {"a": a, "b": b}).to_dict("records"):
            sentences.append(speedup_sentence(pooled))
            if "baseline" in sweep.runs and pooled["token_speedup_low"] > 1:
                thriftier.append(rival)
        items.append(" ".join(sentences))
    if thriftier:
        headline += (
            f" Taken over the budgets, {listed(thriftier)} "
            f"{by_number(len(thriftier), 'needs', 'need')} fewer tokens than {escape(reference)} "
            "for the same loss."
        )
    yield f"**{headline}**"
    yield _at_most(items)


def _tallies(sweep: SweepResults) -> Iterator[str]:
    """The answer where lines differ in several kinds of name: a count for each two names."""
    items = []
    for (part, a, b), rows in sweep.asked.groupby(["part", "name_a", "name_b"], sort=False):
        each = listed([*(other for other in sweep.varied if other != part), "budget"])
        among = (
            f"{count(len(rows), 'comparison')} of {escape(b)} with {escape(a)} in {sweep.measure} "
            f"(one for each {each})"
        )
        items.append(f"**{tally(rows, escape(a), escape(b), among)}**")
    yield items[0] if len(items) == 1 else _at_most(items)


def _single_line(sweep: SweepResults) -> Iterator[str]:
    """The answer where nothing is compared: the best settings, and how the loss falls."""
    runs, winners = sweep.runs, sweep.best.to_dict("records")
    first, last = winners[0], winners[-1]
    budget = budget_words(last["horizon"], last["tokens"])
    words = f"The best {sweep.measure} is {last['loss_mean']:.4f} {unit_in(runs)} at {budget}"
    if len(winners) > 1:
        start = budget_words(first["horizon"], first["tokens"])
        words += f", against {first['loss_mean']:.4f} at {start}"
    sentences = [f"**{words}.**"]
    tuned = [name for name in tuned_columns(runs) if runs[name].nunique() > 1]
    if tuned:
        sentences.append(
            f"At {budget}, {escape(settings_label(last, tuned))} did best among "
            f"{count(last['configs'], 'configuration')}."
        )
    edges = [escape(name) for name in edges_of(last) if name in tuned]
    if edges:
        sentences.append(
            f"That is the lowest or highest {listed(edges)} tried, so a better value may lie "
            "beyond."
        )
    yield " ".join(sentences)


def _for(names: dict[str, str]) -> str:
    label = line_label(names)
    return "The" if label == ALONE else f"For {escape(label)}, the"


def _size_sentences(sweep: SweepResults) -> Iterator[str]:
    """The best model size, from budgets in FLOPs or else from the fit over sizes."""
    minima = sweep.table("horizon_isoflop")
    for names, fits in by_line(sweep.table("horizon_isoflop_fit")):
        (fit,), last = fits.to_dict("records"), matching(minima, names).to_dict("records")[-1]
        size = f"about {float(format(last['best_params'], '.2g')):,.0f} parameters"
        if last["at_edge"]:
            end = "largest" if last["size_to_add"] > last["best_params"] else "smallest"
            size = f"the {end} one tried ({size}), so the true best may lie beyond it"
        words = f"{_for(names)} best model size at {last['flops']:.3g} FLOPs is {size}."
        growth = f"compute^{fit['exponent']:.2f}{interval(fit, 'exponent', '.2f')}"
        wordings = {
            "above": f"It grows as {growth}.",
            "below": f"It falls with compute, as {growth}.",
            "tie": f"These budgets do not show that it grows: the estimate is {growth}.",
            "untested": f"Two budgets suggest that it goes as {growth}, which has no interval.",
        }
        if pd.notna(fit["exponent"]):
            words += " " + wordings[side(fit["exponent_low"], fit["exponent_high"])]
        yield words
    if len(minima):
        return
    for names, fits in by_line(sweep.table("horizon_joint_fit")):
        (fit,) = fits.to_dict("records")
        if pd.notna(fit["alpha"]) and not fit["note"]:
            yield (
                f"{_for(names)} fit over model sizes spends {fit['flops']:.3g} FLOPs best on "
                f"{fit['optimal_params']:.3g} parameters{interval(fit, 'optimal_params', '.3g')}."
            )


def _without_result(sweep: SweepResults) -> Iterator[str]:
    """Lines that have no winner at their own largest budget."""
    for names, line in by_line(sweep.runs):
        last = line.sort_values("horizon").to_dict("records")[-1]
        if matching(sweep.best, names | {"horizon": last["horizon"]}).empty:
            planned = line.loc[line["horizon"] == last["horizon"], "tokens"].max()
            yield (
                f"There is no result for {escape(line_label(names))} at "
                f"{budget_words(last['horizon'], planned)}: no configuration completed with "
                "every seed."
            )


def _blocks(sweep: SweepResults) -> Iterator[str]:
    if sweep.best.empty:
        diverged = int((sweep.runs["status"] == "diverged").sum())
        yield (
            f"**There is no answer: {diverged} of {count(len(sweep.runs), 'run')} diverged**, and "
            "no configuration completed with every seed."
        )
        return
    yield from _fairness(sweep)
    sizes = list(_size_sentences(sweep))
    if lacks_a_shared_measure(sweep.runs):
        yield (
            "**These losses cannot rank runs that read different data or tokens**, since each is "
            "scored on its own validation text."
        )
    if not sweep.varied:
        yield from _single_line(sweep)
    elif len(sweep.asked):
        yield from _league(sweep) if len(sweep.varied) == 1 else _tallies(sweep)
    elif not (sizes or lacks_a_shared_measure(sweep.runs)):
        yield (
            f"**The {sweep.subject} cannot be ranked**, since no two that the study compares have "
            "a result at the same budget."
        )
    for sentences in (sizes, list(_without_result(sweep))):
        if sentences:
            yield sentences[0] if len(sentences) == 1 else _at_most(sentences)


def answer(sweep: SweepResults) -> Iterator[Answer]:
    return map(Answer, _blocks(sweep))
