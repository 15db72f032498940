"""A sweep's findings in sentences, with their caveats."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.prose import Tables, count, escape, number, table
from trunkline.studies.horizon.columns import (
    PASSES,
    by_line,
    compared_columns,
    horizon_words,
    lacks_a_shared_measure,
    line_label,
    loss_words,
    ranked,
    tuned_columns,
    unit_in,
)
from trunkline.studies.horizon.fit_words import fit_sentences, interval


def _setting(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else escape(value)


def _winners(best: pd.DataFrame) -> str:
    compared, tuned = compared_columns(best), tuned_columns(best)
    return table(
        [*compared, "horizon", "tokens", *tuned, "seeds", "loss", "sd"],
        (
            [
                *(escape(row[name]) for name in compared),
                *(horizon_words(row["horizon"]), f"{row['tokens']:,}"),
                _setting(row["lr"]) + (" (edge)" if row["at_grid_edge"] else ""),
                *(_setting(row[name]) for name in tuned[1:]),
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


def _gap_cells(row: dict[Any, Any]) -> list[str]:
    speedup = row["token_speedup"]
    return [
        horizon_words(row["horizon"]),
        f"{row['gap']:+.4f}{interval(row, 'gap', '+.4f')}",
        f"{1 / speedup:.2f}x" if speedup > 0 else "",
        number(row["wall_clock_speedup"], ".2f"),
        f"{row['configs_b']} against {row['configs_a']}",
        row["note"],
    ]


def _comparisons(comparison: pd.DataFrame, unit: str) -> Iterator[str]:
    for (a, b), rows in comparison.groupby(["a", "b"], sort=False):
        a, b = escape(a), escape(b)
        yield f"**{b} against {a}.** {_verdict(a, b, rows)}"
        yield table(
            [
                "horizon",
                f"gap in {unit}",
                "tokens to match",
                "wall-clock speed-up",
                "tried",
                "note",
            ],
            map(_gap_cells, rows.to_dict("records")),
        )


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
    if len(comparison):
        uneven = (comparison["configs_a"] != comparison["configs_b"]).any()
        yield "A gap's interval does not count the luck of choosing winners on the same seeds" + (
            ", which favours the side that tried more configurations." if uneven else "."
        )
    edges = int(best["at_grid_edge"].sum())
    if edges:
        yield f"A better lr may lie outside the grid in the {count(edges, 'row')} marked (edge)."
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
    yield "## Loss against tokens"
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
    yield from _comparisons(tables("horizon_comparison"), unit_in(runs))
    yield "\n".join(f"- {caveat}" for caveat in _caveats(runs, best, tables))
