"""A sweep's winners as a LaTeX table. It needs only booktabs."""

import re
from typing import Any

import pandas as pd

from trunkline.studies.horizon.analysis.edges import edges_of
from trunkline.studies.horizon.columns import (
    compared_columns,
    horizon_words,
    loss_words,
    tuned_columns,
    unit_in,
)

SPELT = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}
TITLES = {"beta1": r"$\beta_1$", "beta2": r"$\beta_2$"}


def escape(text: Any) -> str:
    def spelt(found: re.Match[str]) -> str:
        # At the start of a row, a bracket or a star would belong to the line break before.
        bare = f"{{{found[0]}}}" if found[0] in "[*" else f"\\{found[0]}"
        return f"\\{SPELT[found[0]]}{{}}" if found[0] in SPELT else bare

    return re.sub(
        r"[\\~^<>|&%$#_{}\[*]", spelt, f"{text:g}" if isinstance(text, float) else str(text)
    )


def winners_table(best: pd.DataFrame) -> str:
    compared, tuned = compared_columns(best), tuned_columns(best)
    names = [*compared, "horizon", "tokens", *tuned, "seeds"]
    lines = [[*(TITLES.get(name) or escape(name) for name in names), escape(loss_words(best))]]
    for row in best.to_dict("records"):
        cells = {name: escape(row[name]) for name in names} | {"tokens": f"{row['tokens']:,}"}
        cells["horizon"] = horizon_words(row["horizon"])
        for name in edges_of(row):
            cells[name] += r"$^\dagger$"
        spread = "" if pd.isna(row["loss_sd"]) else rf" \pm {row['loss_sd']:.4f}"
        lines.append([*cells.values(), f"${row['loss_mean']:.4f}{spread}$"])
    head, *body = (" & ".join(line) + r" \\" for line in lines)
    columns = "l" * len(compared) + "r" * (len(names) - len(compared) + 1)
    if "partial" in best and len(best):
        mark = f"Partial: {escape(best['partial'].iloc[0])}"
        body += [r"\midrule", rf"\multicolumn{{{len(columns)}}}{{l}}{{{mark}}} \\"]
    return "\n".join(
        [
            f"% Loss in {unit_in(best)}: the mean and sd over seeds. "
            r"\dagger: the setting is at the grid's edge.",
            *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body),
            *(r"\bottomrule", r"\end{tabular}", ""),
        ]
    )
