"""Whether a sweep's lines met on equal terms, and each way in which they did not."""

from collections.abc import Iterator

import pandas as pd

from trunkline.report.prose import listed
from trunkline.studies.horizon.analysis.edges import tuned_edges
from trunkline.studies.horizon.analysis.winners import tuning_runs
from trunkline.studies.horizon.columns import (
    are_equal_budgets,
    by_line,
    horizon_words,
    is_modelled,
    lacks_a_shared_measure,
    line_label,
    matching,
    tuned_columns,
)

FAIR = (
    "equal budgets, one measure, as much tuning on each side, and no winner at the edge of a tuned "
    "setting"
)
# Runs come whole, so two efforts are equal within this ratio.
EQUAL_EFFORT = 1.25


def _unequal_within(runs: pd.DataFrame) -> Iterator[str]:
    """Lines whose own configurations train on different tokens, as with sizes in a grid."""
    for names, line in by_line(runs):
        tokens = line.groupby("horizon")["tokens"].agg(["min", "max"]).iloc[-1]
        if not are_equal_budgets(tokens["min"], tokens["max"]):
            yield (
                f"The configurations of {line_label(names)} train on unequal tokens, by up to "
                f"{tokens['max'] / tokens['min']:.2f} times. Give the horizons in tokens or FLOPs."
            )


def _effort(line: pd.DataFrame) -> float:
    """The tokens that chose a line's winners, over those of its longest run."""
    runs = tuning_runs(line)
    trunks = runs.groupby([*tuned_columns(runs), "seed"], dropna=False)["fork_tokens"].max()
    tokens = trunks.sum() + (runs["tokens"] - runs["fork_tokens"]).sum()
    return float(tokens / runs["tokens"].max())


def _unequal_pairs(runs: pd.DataFrame, comparison: pd.DataFrame) -> Iterator[str]:
    # A search with a model tries as many settings as it needs, within an equal effort.
    lines = by_line(runs) if is_modelled(runs) else ()
    efforts = {line_label(names): _effort(line) for names, line in lines}
    for (a, b), rows in comparison.dropna(subset="tokens_b").groupby(["a", "b"], sort=False):
        last = rows.iloc[-1]
        if "flops" not in runs and not are_equal_budgets(last["tokens_a"], last["tokens_b"]):
            ratio = last["tokens_b"] / last["tokens_a"]
            yield f"The budgets are unequal: {b} trains on {ratio:.2f} times the tokens of {a}."
        tried = rows["configs_a"].max(), rows["configs_b"].max()
        if is_modelled(runs):
            ratio = efforts[str(b)] / efforts[str(a)]
            if max(ratio, 1 / ratio) > EQUAL_EFFORT:
                yield f"The search for {b} took {ratio:.2f} times the effort of that for {a}."
        elif tried[0] != tried[1]:
            yield (
                f"{b} tried {tried[1]:g} settings and {a} tried {tried[0]:g}, which favours the "
                "one that tried more."
            )


def _edges(runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[str]:
    for names, winners in by_line(best):
        for name, at_edge in tuned_edges(matching(runs, names), winners).items():
            horizons = listed(map(horizon_words, at_edge), most=len(at_edge))
            yield (
                f"The best {name} of {line_label(names)} is at an edge of the values tried, at "
                f"{'horizon' if len(at_edge) == 1 else 'horizons'} {horizons}."
            )


def _twins(runs: pd.DataFrame) -> Iterator[str]:
    seen: dict[frozenset[str], str] = {}
    for names, line in by_line(runs):
        identities, label = frozenset(line.get("identity", ())) - {""}, line_label(names)
        if identities and seen.setdefault(identities, label) != label:
            yield f"{seen[identities]} and {label} are the same runs under two names."


def unfairness(runs: pd.DataFrame, best: pd.DataFrame, comparison: pd.DataFrame) -> list[str]:
    """A sentence for each thing that tilts the contest. With one line, only its budgets can."""
    found = [] if "flops" in runs else list(_unequal_within(runs))
    if len(list(by_line(runs))) < 2:
        return found
    if lacks_a_shared_measure(runs):
        found.append("Runs that read different data or tokens have no measure in common.")
    if runs["lr"].notna().any() and all(line["lr"].nunique() == 1 for _, line in by_line(runs)):
        found.append("The learning rate was not tuned, and one rate need not suit every side.")
    return [*found, *_twins(runs), *_unequal_pairs(runs, comparison), *_edges(runs, best)]
