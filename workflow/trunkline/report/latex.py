"""Tables for a paper, in LaTeX: a sweep's winners, its gaps and speed-ups, and its scores.

Each is a `tabular` that needs only booktabs, with the study's labels for its names. It shows the
same numbers and verdicts as the summary, from the same tables.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

from trunkline.analysis.columns import (
    compared_columns,
    horizon_words,
    in_unit,
    loss_words,
    tuned_columns,
    unit_in,
)
from trunkline.analysis.winners import as_reported, edges_of
from trunkline.report.sweeps import SweepReport

Labels = Mapping[str, str]
Row = Mapping[Any, Any]
TITLES = {"beta1": r"$\beta_1$", "beta2": r"$\beta_2$"}
# These print as other characters in LaTeX's default fonts. After a line break, a bracket or a
# star would belong to that.
BARE = {"|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def text(name: Any, labels: Labels | None = None) -> str:
    """Write a name, or the study's label for it, such that LaTeX prints it as it is."""
    words = f"{name:g}" if isinstance(name, float) and not math.isnan(name) else str(name)
    if labels:
        words = labels.get(words) or ", ".join(labels.get(p, p) for p in words.split(", "))
    words = "" if pd.isna(name) else " ".join(words.split())
    spelt = unicode_to_latex(words, unknown_char_policy="unihex", unknown_char_warning=False)
    return re.sub(r"[|\[*]", lambda found: BARE[found[0]], spelt)


def tabular(
    note: str, header: Sequence[str], rows: Iterable[Sequence[str]], names: int, of: pd.DataFrame
) -> str:
    """Set cells as a table, whose first `names` columns are words. `of` is their source."""
    head, *body = (" & ".join(cells) + r" \\" for cells in (header, *rows))
    if "partial" in of and len(of):
        mark = f"Partial: {text(of['partial'].iloc[0])}"
        body += [r"\midrule", rf"\multicolumn{{{len(header)}}}{{l}}{{{mark}}} \\"]
    columns = "l" * names + "r" * (len(header) - names)
    lines = [f"% {note}", rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}", ""])


def with_interval(value: float, low: float, high: float, form: str) -> str:
    if pd.isna(value):
        return ""
    return f"${value:{form}}$" + ("" if pd.isna(low) else f" $[{low:{form}}, {high:{form}}]$")


def winners_table(best: pd.DataFrame, labels: Labels) -> str:
    best, compared, tuned = as_reported(best), compared_columns(best), tuned_columns(best)
    names = [*compared, "horizon", "tokens", *tuned, "seeds"]

    def cells(row: Row) -> list[str]:
        found = {name: text(row[name], labels if name in compared else None) for name in names}
        found |= {"horizon": horizon_words(row["horizon"]), "tokens": f"{row['tokens']:,}"}
        for name in edges_of(row):
            found[name] += r"$^\dagger$"
        spread: str = "" if pd.isna(row["loss_sd"]) else rf" \pm {row['loss_sd']:.4f}"
        return [*found.values(), f"${row['loss_mean']:.4f}{spread}$"]

    header = [TITLES.get(name) or text(name, labels) for name in names]
    header.append(text(in_unit(loss_words(best), unit_in(best)), labels))
    note = r"The mean and sd over seeds, the fresh ones if any. \dagger: at an edge of the grid."
    return tabular(note, header, map(cells, best.to_dict("records")), len(compared), best)


def _speedup(row: Row) -> str:
    value, low, high = (row.get(f"token_speedup{end}", math.nan) for end in ("", "_low", "_high"))
    for sign, name in ((">", "speedup_over"), ("<", "speedup_under")):
        if pd.notna(row.get(name)):
            return f"${sign} {row[name]:.2f}$"
    is_rough = pd.isna(low) and 0 < value < math.inf
    return rf"$\approx {value:.2f}$" if is_rough else with_interval(value, low, high, ".2f")


def comparison_table(report: SweepReport, labels: Labels) -> str:
    """Set the gaps that a sweep asks about, with their verdicts and any speed-ups."""
    gap = text(in_unit("gap", report.quantity.unit), labels)
    rows = [
        {
            "line": text(row["b"], labels),
            "against": text(row["a"], labels),
            "budget": text(report.budget(row["horizon"], row["tokens_a"], row["tokens_b"])),
            "verdict": row["verdict"],
            "seeds": str(row["seeds"]),
            report.noun: f"${row['value_b']:.4f}$",
            f"{report.noun} of that": f"${row['value_a']:.4f}$",
            gap: with_interval(row["gap"], row["gap_low"], row["gap_high"], "+.4f"),
            "token speed-up": _speedup(row),
        }
        for row in report.asked.to_dict("records")
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)] if rows else ["line"]
    names = len({"line", "against", "budget", "verdict"} & set(header))
    note = f"A gap is the line's {report.noun} minus the other's. Brackets hold 95% intervals."
    return tabular(note, header, ([row[n] for n in header] for row in rows), names, report.runs)
