"""A sweep's findings in sentences, with their caveats."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.prose import Tables, count, escape, number, table
from trunkline.studies.horizon.analysis.comparison import against_the_baseline
from trunkline.studies.horizon.analysis.edges import edges_of
from trunkline.studies.horizon.analysis.fairness import FAIR, unfairness
from trunkline.studies.horizon.analysis.winners import judging_runs, winning_runs
from trunkline.studies.horizon.columns import (
    PASSES,
    by_line,
    compared_columns,
    horizon_words,
    is_modelled,
    lacks_a_shared_measure,
    line_label,
    loss_words,
    matching,
    ranked,
    tuned_columns,
    unit_in,
)
from trunkline.studies.horizon.fit_words import (
    fit_sentences,
    interval,
    isoflop_sentences,
    trend_sentence,
)


def _setting(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else escape(value)


def _won_setting(row: dict[Any, Any], name: str) -> str:
    return _setting(row[name]) + (" (edge)" if name in edges_of(row) else "")


def _winners(best: pd.DataFrame) -> str:
    compared, tuned = compared_columns(best), tuned_columns(best)
    return table(
        [*compared, "horizon", "tokens", *tuned, "seeds", "loss", "sd"],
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


def _verdict(a: str, b: str, rows: pd.DataFrame) -> str:
    """What the gaps between two lines show, over all their horizons."""
    verdict = "With one seed, no gap has an interval."
    if rows["gap_low"].notna().any():
        worse, better = int((rows["gap_low"] > 0).sum()), int((rows["gap_high"] < 0).sum())
        verdict = f"The 95% intervals show no difference at any of {count(len(rows), 'horizon')}."
        if worse or better:
            verdict = (
                f"By the 95% intervals, **{b}** is worse at {worse or 'none'} of "
                f"{count(len(rows), 'horizon')} and better at {better or 'none'}."
            )
    matched = int(rows["matched_configs"].sum())
    if matched:
        verdict += (
            f" At matched settings {a} is lower in {int(rows['matched_a_lower'].sum())} of "
            f"{count(matched, 'configuration')}."
        )
    return verdict


def _speedup_cell(row: dict[Any, Any]) -> str:
    if not row["token_speedup"] > 0:
        return ""
    return f"{row['token_speedup']:.2f}{interval(row, 'token_speedup', '.2f')}"


def _gap_cells(row: dict[Any, Any]) -> dict[str, str]:
    has_gap = pd.notna(row["gap"])
    return {
        "horizon": horizon_words(row["horizon"]),
        "gap": f"{row['gap']:+.4f}{interval(row, 'gap', '+.4f')}" if has_gap else "",
        "token speed-up": _speedup_cell(row),
        "wall-clock speed-up": number(row["wall_clock_speedup"], ".2f"),
        "tried": f"{row['configs_b']:g} against {row['configs_a']:g}" if has_gap else "",
        "note": row["note"],
    }


def _pooled_sentence(pooled: pd.DataFrame) -> str:
    if pooled.empty:
        return ""
    row = pooled.to_dict("records")[0]
    return f" Over {count(row['horizons'], 'horizon')}, its token speed-up is {_speedup_cell(row)}."


def comparison_blocks(
    runs: pd.DataFrame, comparison: pd.DataFrame, pooled: pd.DataFrame
) -> Iterator[str]:
    """Each pair of lines in words and as a table. With a baseline, only the pairs that have it."""
    for (a, b), rows in against_the_baseline(runs, comparison).groupby(["a", "b"], sort=False):
        speedup = _pooled_sentence(matching(pooled, {"a": a, "b": b}))
        a, b = escape(a), escape(b)
        yield f"**{b} against {a}.** {_verdict(a, b, rows)}{speedup}"
        cells = pd.DataFrame(map(_gap_cells, rows.to_dict("records")))
        cells = cells.loc[:, (cells != "").any()].rename(columns={"gap": f"gap in {unit_in(runs)}"})
        yield table(list(cells.columns), cells.to_numpy().tolist())


def fairness_blocks(runs: pd.DataFrame, faults: list[str]) -> Iterator[str]:
    if faults:
        yield "**The contest was not fair in every way.** Read the numbers below with this in mind:"
        yield "\n".join(f"- {escape(fault)}" for fault in faults)
    elif len(list(by_line(runs))) > 1:
        yield f"**The contest was fair**: {FAIR}."


def _isoflop_blocks(tables: Tables) -> Iterator[str]:
    for names, fit in by_line(tables("horizon_isoflop_fit")):
        minima = matching(tables("horizon_isoflop"), names).to_dict("records")
        subject = f"**{escape(line_label(names))}**"
        yield " ".join(isoflop_sentences(subject, fit.to_dict("records")[0], minima))


def _trend_blocks(trends: pd.DataFrame) -> Iterator[str]:
    for names, rows in by_line(trends):
        subject = f"**{escape(line_label(names))}**"
        yield " ".join(trend_sentence(subject, row) for row in rows.to_dict("records"))


def _repeated(runs: pd.DataFrame) -> str:
    """The corpora that some run reads more than once, with the most passes over each."""
    columns = [name for name in runs.columns if name.startswith(PASSES)]
    most = {escape(name.removeprefix(PASSES)): runs[name].max() for name in columns}
    most = most or {"the corpus": runs["passes"].max()}
    return " and ".join(f"{name} {passes:.2f} times" for name, passes in most.items() if passes > 1)


def _caveats(runs: pd.DataFrame, best: pd.DataFrame, tables: Tables) -> Iterator[str]:
    if tables("horizon_fit")["alpha"].notna().any():
        yield (
            "An interval assumes that the curve has this form. E and alpha trade off closely: "
            "trust near predictions more than either, and read no difference into two floors."
        )
    comparison = tables("horizon_comparison")
    won = winning_runs(runs, best)
    if len(comparison) and len(judging_runs(won)) < len(won):
        yield "Gaps and speed-ups are taken on the seeds that had no say in choosing the winners."
    elif len(comparison):
        yield "A gap's interval does not count the luck of choosing winners on the same seeds."
    if comparison["token_speedup"].notna().any():
        yield (
            "A token speed-up of 2 means the same loss on half the tokens. One without an interval "
            "is only an estimate. A wall-clock speed-up needs steady timings on one kind of GPU."
        )
    edges = int(best["at_grid_edge"].sum())
    if edges:
        yield (
            f"A better setting may lie outside the grid in the {count(edges, 'row')} marked "
            "(edge). To let the search go there, name that setting under `extend`."
        )
    lacking = runs.groupby([*compared_columns(runs), "horizon"]).ngroups - len(best)
    if lacking:
        yield f"No winner at {count(lacking, 'horizon')}: nothing completed with every seed."
    lost = int(runs[runs["winner_seed"]]["loss"].isna().sum()) if "winner_seed" in runs else 0
    if lost:
        yield f"{count(lost, 'extra seed')} of a winner diverged, which its mean does not show."
    passes = runs["passes"].max() if "passes" in runs else 0
    if passes > 1:
        yield f"The longest runs read {_repeated(runs)}, which bends the curve."
    if "tokenizer" in runs and runs["tokenizer"].nunique() > 1:
        yield (
            "At equal tokens, a larger vocabulary reads more text and has more parameters. "
            "Its gap includes both."
        )
    grids = (line.groupby("horizon").size().nunique() for _, line in by_line(runs))
    if any(kinds > 1 for kinds in grids) and "partial" not in runs:
        yield "Pruning or a budget left runs out, so a winner is the best of what was tried."


def horizon_section(tables: Tables) -> Iterator[str]:
    runs, best = ranked(tables("horizon_runs")), tables("horizon_best")
    diverged = int((runs["status"] == "diverged").sum())
    comparison = tables("horizon_comparison")
    yield "## Loss against tokens"
    yield from fairness_blocks(runs, unfairness(runs, best, comparison))
    yield (
        f"The sweep has {count(len(runs), 'run')}, of which {diverged or 'none'} diverged. "
        f"A winner has the lowest mean {escape(loss_words(runs))} among the configurations that "
        "completed with every seed."
    )
    if "measure" in runs:
        yield f"Every loss, fit and gap in this part is of that measure, in {unit_in(runs)}."
    if lacks_a_shared_measure(runs):
        yield (
            "**These losses cannot rank lines that read different data or tokens**, since each is "
            "on its line's own validation text. To compare those, name held-out text under "
            "`evaluations`, and one of those as `choose_by`."
        )
    yield _winners(best)
    for name, subject in (
        ("horizon_fit", "**{}**"),
        ("horizon_joint_fit", "Over all sizes, **{}**"),
    ):
        for names, fit in by_line(tables(name)):
            label = subject.format(escape(line_label(names)))
            yield " ".join(fit_sentences(label, fit.to_dict("records")[0], unit_in(runs)))
    yield from _isoflop_blocks(tables)
    if is_modelled(runs):
        yield from _trend_blocks(tables("horizon_trends"))
    yield from comparison_blocks(runs, comparison, tables("horizon_speedup"))
    yield "\n".join(f"- {caveat}" for caveat in _caveats(runs, best, tables))
