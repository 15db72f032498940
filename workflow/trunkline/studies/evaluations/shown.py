"""Which metrics and which gaps the figure and the summary show. The tables have all."""

import pandas as pd

from trunkline.studies.horizon.columns import compared_columns

MOST_METRICS = 3


def shown_metrics(best: pd.DataFrame) -> list[tuple[str, str]]:
    """Each evaluation with its metrics. Bits per byte come first, since they move at any size."""
    shown = []
    for evaluation, rows in best.groupby("evaluation", sort=False):
        metrics = list(rows["metric"].unique())
        if metrics == ["loss", "bits_per_byte"]:
            metrics = ["bits_per_byte"]
        metrics.sort(key=lambda metric: metric != "bits_per_byte")
        shown += [(str(evaluation), metric) for metric in metrics[:MOST_METRICS]]
    return shown


def of_metric(table: pd.DataFrame, evaluation: str, metric: str) -> pd.DataFrame:
    return table[(table["evaluation"] == evaluation) & (table["metric"] == metric)]


def against_first_rivals(gaps: pd.DataFrame) -> pd.DataFrame:
    """The gaps of each line to the first that it is compared with."""
    return gaps[gaps["a"] == gaps.groupby("b")["a"].transform("first")]


def short_names(best: pd.DataFrame) -> dict[str, str]:
    """For each line, only those of its names in which the lines differ."""
    lines = best.drop_duplicates("line").to_dict("records")
    parts = compared_columns(best)
    varied = [part for part in parts if best[part].nunique() > 1] or parts
    named = {line["line"]: [line[part] for part in varied if line[part]] for line in lines}
    return {line: ", ".join(names) or line for line, names in named.items()}
