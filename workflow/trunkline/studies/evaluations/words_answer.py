"""What the evaluations show, how sure that is, and what to run next."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from trunkline.report.blocks import (
    ENOUGH_SEEDS,
    TIE,
    Answer,
    Doubt,
    NextStep,
    seeds_key,
    side,
)
from trunkline.report.prose import Tables, bullets, code, count, escape, if_there, listed
from trunkline.studies.evaluations.comparison import ACCURACIES
from trunkline.studies.evaluations.shown import of_metric, short_names, shown_metrics
from trunkline.studies.horizon.analysis.winners import tuning_runs
from trunkline.studies.horizon.columns import measure_in
from trunkline.studies.horizon.fit_words import interval

Row = dict[Any, Any]
LESS_IS_BETTER = ("bits_per_byte", "loss")
METRIC_WORDS = {
    "bits_per_byte": "{} bits per byte",
    "loss": "a loss of {}",
    "acc": "an accuracy of {}",
}
FINETUNE_NAMES = {"base": "the model before fine-tuning", "finetune": "the fine-tuned model"}


def longest(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Of each group of rows, those with the most tokens."""
    return rows[rows["tokens"] == rows.groupby(keys)["tokens"].transform("max")]


def is_better(metric: str, gap: float) -> bool | None:
    """Whether a change in a metric is for the better. None for a metric of the user's own."""
    if metric in LESS_IS_BETTER:
        return gap < 0
    return gap > 0 if metric in ACCURACIES else None


def _names(best: pd.DataFrame) -> dict[str, str]:
    """Each line's name in a sentence. A sweep's lines drop what they share among themselves."""
    of_sweep = best["horizon"].notna()
    names = short_names(best[of_sweep])
    if len(names) == 1:
        names = dict.fromkeys(names, "the pretrained model")
    names |= {line: FINETUNE_NAMES.get(line, line) for line in best.loc[~of_sweep, "line"]}
    return {line: escape(f"({name})" if ", " in name else name) for line, name in names.items()}


def _score(row: Row) -> str:
    value = f"{row['mean']:.4g}"
    if row["metric"] in METRIC_WORDS:
        return METRIC_WORDS[row["metric"]].format(value)
    return f"{value} in {escape(row['metric'])}"


def _leader(last: pd.DataFrame) -> Row:
    """The row with the best mean. Of a metric of the user's own, that with the highest."""
    is_ascending = last["metric"].iloc[0] in LESS_IS_BETTER
    return last.sort_values("mean", ascending=is_ascending, kind="stable").to_dict("records")[0]


def _standings(leader: Row, gaps: pd.DataFrame) -> dict[str, list[str]]:
    """The lines that the leader was compared with at its budget, by how it stands to them."""
    if pd.notna(leader["horizon"]):
        gaps = gaps[gaps["horizon"] == leader["horizon"]]
    is_known = is_better(leader["metric"], 0) is not None
    found: dict[str, list[str]] = {}
    for gap in gaps.to_dict("records"):
        if leader["line"] not in (gap["a"], gap["b"]):
            continue
        rival, lead = gap["a"], gap["gap"]
        if rival == leader["line"]:
            rival, lead = gap["b"], -lead
        standing = "higher than" if lead > 0 else "lower than"
        if is_known:
            standing = "better than" if is_better(gap["metric"], lead) else "worse than"
        unsure = {"tie": "tied with", "untested": "untested"}
        standing = unsure.get(side(gap["gap_low"], gap["gap_high"]), standing)
        found.setdefault(standing, []).append(rival)
    return found


def _ranking(last: pd.DataFrame, gaps: pd.DataFrame, names: Mapping[str, str]) -> Iterator[str]:
    """Who leads on one metric, and against whom the intervals bear that out."""
    leader = _leader(last)
    name, standings = names[leader["line"]], _standings(leader, gaps)
    if len(last) == 1:
        ends = {"mean_low": leader["low"], "mean_high": leader["high"]}
        yield f"{name} scores {_score(leader)}{interval(ends, 'mean', '.4g')}."
        return
    top = "highest" if is_better(leader["metric"], 0) is None else "best"
    yield f"{name} has the {top} mean, with {_score(leader)}."
    compared = {line for lines in standings.values() for line in lines} | {leader["line"]}
    untested = standings.pop("untested", [])
    clauses = [f"{how} {listed(map(names.__getitem__, who))}" for how, who in standings.items()]
    if clauses:
        yield f"It is {', and '.join(clauses)}."
    if untested:
        others = listed(map(names.__getitem__, untested))
        yield f"With one seed, its lead over {others} may be luck."
    left_out = [names[line] for line in last["line"] if line not in compared]
    if left_out:
        yield f"There is no like-for-like comparison of it with {listed(left_out)}."


def _at_chance(rows: pd.DataFrame) -> bool:
    last = longest(rows.dropna(subset="chance"), ["line"])
    return bool(len(last)) and not (last["low"] > last["chance"]).any()


def _main_metric(rows: pd.DataFrame) -> str:
    """Accuracy for a task with choices that is above chance, and else the first that is shown."""
    if "acc" in set(rows["metric"]) and not _at_chance(rows):
        return "acc"
    return shown_metrics(rows)[0][1]


def _answers(best: pd.DataFrame, gaps: pd.DataFrame) -> Iterator[str]:
    names = _names(best)
    for (evaluation, _), rows in best.groupby(["evaluation", best["horizon"].isna()], sort=False):
        metric = _main_metric(rows)
        last = longest(rows[rows["metric"] == metric], ["line"])
        words = " ".join(_ranking(last, of_metric(gaps, str(evaluation), metric), names))
        subject = f"On the evaluation **{escape(evaluation)}**,"
        if _at_chance(rows):
            subject += " no accuracy is shown to be above chance. In predicting the right choice,"
        yield f"{subject} {words}"


def _chosen_on(tables: Tables) -> list[str]:
    """The evaluations that picked winners."""
    found = (if_there(tables, f"{name}_best") for name in ("horizon", "finetune"))
    measures = (measure_in(winners) for winners in found if winners is not None)
    return list(dict.fromkeys(measure.evaluation for measure in measures if measure))


def _had_a_choice(tables: Tables) -> bool:
    found = (if_there(tables, f"{name}_best") for name in ("horizon", "finetune"))
    return any((winners["configs"] > 1).any() for winners in found if winners is not None)


def _doubts(tables: Tables, gaps: pd.DataFrame) -> Iterator[str]:
    if gaps["gap_low"].notna().any():
        yield (
            "A score counts as better only if the 95% interval of the difference, over seeds and "
            "test items, leaves out zero. Where two things are truly equal, up to one interval in "
            f"twenty still does that. {TIE}"
        )
    elif len(gaps):
        yield "One seed gives a difference no interval, so none is shown to be more than luck."
    elif (tables("evaluations_best")["seeds"] == 1).all():
        yield "Each score is from one seed, so an interval covers only the choice of test items."
    if _had_a_choice(tables):
        for name in _chosen_on(tables):
            yield f"The best settings were picked on {escape(name)}, which flatters them there."
    audit = tables("evaluations_audit")
    for finding in audit[audit["severity"] == "warning"].to_dict("records"):
        yield f"In the evaluation {escape(finding['run'])}: {escape(finding['message'])}."


def _more_seeds(tables: Tables, gaps: pd.DataFrame) -> Iterator[str]:
    is_finetune = gaps.loc[gaps["gap_low"].isna(), "horizon"].isna()
    purpose = "To get intervals for the differences, run more seeds"
    runs = if_there(tables, "horizon_runs")
    if runs is not None and not is_finetune.all():
        extra = set(runs["seed"]) - set(tuning_runs(runs)["seed"])
        key = seeds_key("winner_seeds", extra, runs["seed"], ENOUGH_SEEDS)
        yield f"{purpose}: {key} under `horizon`."
    runs = if_there(tables, "finetune")
    if runs is not None and is_finetune.any():
        key = seeds_key("seeds", runs["seed"], runs["seed"], ENOUGH_SEEDS)
        yield f"{purpose}: {key} under `finetune`."


def _next_steps(tables: Tables, best: pd.DataFrame, gaps: pd.DataFrame) -> Iterator[str]:
    yield from _more_seeds(tables, gaps)
    for evaluation, rows in best.groupby("evaluation", sort=False):
        if _at_chance(rows):
            yield (
                f"To measure accuracy on {code(evaluation)}, give it more than its "
                f"{count(int(rows['items'].max()), 'item')}, or train larger models for longer."
            )
    chosen = _chosen_on(tables)
    if _had_a_choice(tables) and set(best["evaluation"]) == set(chosen):
        yield "Add an entry to `evaluations` that picks nothing, and report the score on that one."


def opening(tables: Tables) -> Iterator[str]:
    best, gaps = tables("evaluations_best"), tables("evaluations_gaps")
    if best.empty:
        yield Answer("**No run has been scored**: the runs diverged, or their weights are gone.")
        return
    if best["horizon"].notna().any():
        yield Answer("These are the scores of the best settings at their largest budget.")
    yield Answer(bullets(_answers(best, gaps)))
    yield from map(Doubt, _doubts(tables, gaps))
    yield from map(NextStep, _next_steps(tables, best, gaps))
