"""Whether a change keeps the result and what it saves, how sure that is, and what to run next."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.blocks import ENOUGH_SEEDS, TIE, Answer, Doubt, NextStep, seeds_key, side
from trunkline.report.prose import bullets, code, count, escape, listed

Row = dict[Any, Any]
RATIO_WORDS = {"peak_ratio": "peak memory", "time_ratio": "time"}
ENDED = {
    "oom": "ran out of memory",
    "stopped": "stopped early",
    "missing": "has no run",
}


def arm_names(pairs: pd.DataFrame) -> dict[str, str]:
    """What sets each arm apart, as it stands in a sentence."""
    described = {arm: str(pairs[f"arm_{arm}"].iloc[0]) for arm in "ab"}
    return {arm: code(text) if text != "the base" else text for arm, text in described.items()}


def is_published(pairs: pd.DataFrame) -> bool:
    return bool((pairs["identity"].astype("str").fillna("") == "").all())


def _set_ups(rows: pd.DataFrame) -> str:
    return listed(map(escape, rows["variant"].unique()))


def _unequal_steps(pairs: pd.DataFrame) -> Iterator[str]:
    finished = pairs[(pairs["status_a"] == "completed") & (pairs["status_b"] == "completed")]
    unequal = finished[finished["steps_a"] != finished["steps_b"]]
    if len(unequal):
        yield (
            f"**The comparison was not at equal budgets** in {_set_ups(unequal)}, where the two "
            "runs took different numbers of steps."
        )


def _agreement(pairs: pd.DataFrame, together: pd.DataFrame) -> str:
    """Whether the arms compute the same thing, which decides what their ratios mean."""
    a, b = arm_names(pairs).values()
    judged = together[together["finished"] > 0]
    among = f"{count(len(judged), 'set-up')} in which both finished"
    if judged.empty:
        return f"**{b} cannot be compared with {a}**: in no set-up did both finish."
    if is_published(pairs):
        return (
            f"Whether {b} computes the same as {a} cannot be checked, since no first gradient was "
            "published."
        )
    differing = judged[judged["verdict"] == "differs"]
    if differing.empty:
        return (
            f"**Training with {b} gives the same first loss and gradient as with {a}**, to within "
            f"rounding, in {'each of the' if len(judged) > 1 else 'the'} {among}."
        )
    return (
        f"**Training with {b} does not compute the same as with {a}** in {len(differing)} of "
        f"{among} ({_set_ups(differing)}). There the first loss or gradient differs by more than "
        "rounding, so memory and time are not compared like for like."
    )


def _span(values: "pd.Series[float]") -> str:
    low, high = f"{values.min():.2f}", f"{values.max():.2f}"
    return low if low == high else f"{low} to {high}"


def _sides(together: pd.DataFrame, column: str, of: float) -> "pd.Series[str]":
    ends = zip(together[f"{column}_low"], together[f"{column}_high"], strict=True)
    return pd.Series([side(low, high, of) for low, high in ends], together.index, str)


def _tally(sides: "pd.Series[str]") -> str:
    if (sides == "untested").all():
        return "That is from one seed, and has no interval."
    wordings = {"below": "lower", "above": "higher", "tie": "tied", "untested": "untested"}
    counts = sides.value_counts()
    parts = (f"{words} in {counts[key]}" for key, words in wordings.items() if key in counts)
    return f"By the 95% intervals it is {listed(parts)} of {count(len(sides), 'set-up')}."


def _costs(pairs: pd.DataFrame, together: pd.DataFrame) -> Iterator[str]:
    a, b = arm_names(pairs).values()
    for column, words in RATIO_WORDS.items():
        rows = together.dropna(subset=column)
        if len(rows):
            yield (
                f"With {b}, the **{words} is {_span(rows[column])} times** that with {a}. "
                + _tally(_sides(rows, column, of=1))
            )
    rows = together.dropna(subset="final_loss_gap")
    if len(rows):
        gaps = rows["final_loss_gap"]
        ends = dict.fromkeys(f"{gap:+.2g}" for gap in (gaps.min(), gaps.max()))
        yield (
            f"With {b}, the **final training loss changes by {' to '.join(ends)} nats**. "
            f"{_tally(_sides(rows, 'final_loss_gap', of=0))}"
        )


def _failures(pairs: pd.DataFrame) -> Iterator[str]:
    names = arm_names(pairs)
    for statuses, rows in pairs.groupby(["status_a", "status_b"], sort=False):
        if statuses == ("completed", "completed"):
            continue
        a, b = ("finished" if s == "completed" else ENDED.get(str(s), s) for s in statuses)
        ending = f"both {a}" if a == b else f"{names['a']} {a} and {names['b']} {b}"
        seeds = pairs[pairs["variant"].isin(rows["variant"])]
        some = ", with some seeds" if len(rows) < len(seeds) else ""
        yield f"In {_set_ups(rows)}, {ending}{some}."


def _longest_rows(searches: pd.DataFrame, names: dict[str, str]) -> Iterator[str]:
    def length(row: Row) -> str:
        if not row["longest"]:
            return f"under {row['fails_at']:,.0f}"
        return f"{'' if row['limited_by'] == 'memory' else 'at least '}{row['longest']:,}"

    for variant, arms in searches.groupby("variant", sort=False):
        found = (
            f"{length(row)} tokens with {names[row['arm']]}" for row in arms.to_dict("records")
        )
        yield f"In {escape(variant)}, the longest rows that fit have {listed(found)}."


def _doubts(together: pd.DataFrame) -> Iterator[str]:
    if not together["finished"].any():
        return
    yield (
        "Only the first step decides whether two runs compute the same, since training amplifies "
        "rounding. The details give the gaps between their later losses."
    )
    if (together["finished"] > 1).any():
        yield f"An interval is over the seeds with which both runs finished. {TIE}"
    yield "Times vary with whatever else the machine was doing."


def _next_steps(
    pairs: pd.DataFrame, together: pd.DataFrame, searches: pd.DataFrame
) -> Iterator[str]:
    differing = together[together["verdict"] == "differs"]
    if len(differing):
        words = (
            f"If the two should compute the same, begin with {escape(differing['variant'].iloc[0])}"
            ": `tables/variants.csv` has its `first_loss_gap` and `first_gradient_gap`."
        )
        if pairs["note"].astype("str").str.contains("dropout").any():
            words += " Rule out dropout with `dropout: false` under `base`."
        yield words
    out_of_memory = pairs[(pairs["status_a"] == "oom") & (pairs["status_b"] == "oom")]
    if len(out_of_memory):
        yield f"Lower `batch_size` or `max_length` in {_set_ups(out_of_memory)}, where nothing fit."
    seeds = pairs["seed"].nunique()
    sides = {s for column in RATIO_WORDS for s in _sides(together.dropna(subset=column), column, 1)}
    if sides & {"untested", "tie"}:
        key = seeds_key("seeds", pairs["seed"], pairs["seed"], max(ENOUGH_SEEDS, 2 * seeds))
        purpose = "get intervals" if "untested" in sides else "narrow the ties' intervals"
        yield f"To {purpose} for memory and time, run more seeds: {key}."
    if searches.empty and (together["peak_ratio"] < 1).any():
        key = f"`longest: {{cap_mib: {math.ceil(pairs['peak_mib_a'].max())}}}`"
        yield f"To see whether the memory that is saved allows longer rows, add {key}."


def opening(pairs: pd.DataFrame, together: pd.DataFrame, searches: pd.DataFrame) -> Iterator[str]:
    """`together` has a row for each set-up, and `searches` those of `variants_longest`."""
    yield from map(Answer, _unequal_steps(pairs))
    yield Answer(_agreement(pairs, together))
    found = [*_costs(pairs, together), *_failures(pairs)]
    if len(searches):
        found += _longest_rows(searches, arm_names(pairs))
    yield Answer(bullets(found))
    if is_published(pairs):
        yield Doubt("Each ratio is from one published pair of runs, and has no interval.")
        return
    yield from map(Doubt, _doubts(together))
    yield from map(NextStep, _next_steps(pairs, together, searches))
