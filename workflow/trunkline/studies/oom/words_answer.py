"""Whether releasing memory helps and what fits, how sure that is, and what to run next."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.blocks import Answer, Doubt, NextStep, side
from trunkline.report.prose import Tables, bullets, code, count, escape, if_there, listed
from trunkline.stats.intervals import LEVEL
from trunkline.studies.oom.statistics import by_configuration, pair_statistics
from trunkline.trial import headroom

Row = dict[Any, Any]
TRIALS = (
    "These trials run a few steps of reinforcement learning under a cap on memory. With *release*, "
    "the engine that generates responses frees its memory while the model trains. With *resident*, "
    "it keeps that memory."
)
OF_A_COMMAND = "Where the study names a command, those are the two ways in which it runs that."
# A sign test reaches p < 0.05 with this many configurations that all go one way.
FEWEST_FOR_A_TEST = 6


def optional(tables: Tables, name: str, key: str) -> list[tuple[Any, pd.DataFrame]]:
    """The groups of a table that the published results lack."""
    table = if_there(tables, name)
    return [] if table is None else list(table.groupby(key, sort=False))


def size_words(mib: float) -> str:
    return f"{mib / 1024:.1f} GiB ({mib:,.0f} MiB)" if mib >= 1024 else f"{mib:,.0f} MiB"


def _outcome(found: dict[str, Any]) -> str:
    rescued, harmed = found["rescued"], found["harmed"]
    among = count(found["configurations"], "configuration")
    if not (rescued or harmed):
        return (
            f"**Release and resident finished equally often in {among}**: both finished in "
            f"{found['both']} of {count(found['pairs'], 'pair')} of trials."
        )
    return (
        f"**Release finished where resident failed in {rescued or 'none'} of {among}, and the "
        f"reverse happened in {harmed or 'none'}.**"
    )


def _difference(found: dict[str, Any], what: str, unit: str, form: str) -> Iterator[str]:
    """By how much resident's figure exceeds release's or falls short of it, where both finished."""
    if not found["configurations"]:
        return
    mean, low, high = found["mean"], found["t_low"], found["t_high"]
    direction = "higher" if mean >= 0 else "lower"
    if mean < 0:
        mean, low, high = -mean, -high, -low
    where = f"Where both finished ({count(found['configurations'], 'configuration')}),"
    words = f"resident's {what} was {mean:{form}} {unit} {direction} than release's"
    if side(low, high) == "untested":
        yield f"{where} {words}. That has no interval, and may be noise."
        return
    words += f" (95%: {low:{form}} to {high:{form}})"
    yield f"{where} {words}, which is a tie." if side(low, high) == "tie" else f"{where} {words}."


def _boundary(row: Row) -> str:
    if pd.isna(row["fits_from_mib"]):
        words = f"does not fit in {size_words(row['fails_at_mib'])}, the most that was tried"
    else:
        words = f"fits from {size_words(row['fits_from_mib'])}"
        if not pd.isna(row["fails_at_mib"]):
            phase = escape(row["failed_phase"])
            words += f" (at {row['fails_at_mib']:,.0f} MiB it fails in the phase {phase})"
    if not row["confirmed"]:
        words += ", **but repeated trials disagreed**"
    if row["growing"]:
        words += ", **and its peak grows with each step**"
    return f"{row['arm']} {words}"


def _searches(tables: Tables) -> Iterator[str]:
    for name, arms in optional(tables, "oom_boundary", "source_config_id"):
        found = "; ".join(map(_boundary, arms.to_dict("records")))
        yield f"**The least memory for {escape(name)}**: {found}."
    for name, cases in optional(tables, "oom_search", "source_config_id"):
        rows = cases.to_dict("records")
        yield (
            f"**For {escape(name)}, {escape(headroom.advice(rows))}.** Settings are safe if they "
            f"leave {rows[0]['headroom_percent']:g}% of the cap free, and their peak does not grow."
        )


def _doubts(tables: Tables, found: dict[str, Any] | None) -> Iterator[str]:
    if found and (found["rescued"] or found["harmed"]):
        test = f"A sign test over the configurations gives p = {found['sign_test_p']:.2g}"
        if found["sign_test_p"] < 1 - LEVEL:
            yield f"{test}, so the pattern is unlikely to be chance."
        else:
            yield (
                f"{test}. So the outcomes hold for these configurations, and do not show that "
                "others would go the same way."
            )
    if found and found["pairs"] == found["configurations"]:
        yield "Each configuration was tried with one seed, and close to the cap another may differ."
    if found and found["seeds_disagree"]:
        unsteady = count(found["seeds_disagree"], "configuration")
        yield (
            f"The outcome changed with the seed in {unsteady}. The counts above go by which side "
            "finished with more seeds."
        )
    if optional(tables, "oom_search", "source_config_id"):
        yield "Each time is from one short trial, so settings with close times may change places."
    yield "A short trial that fits does not show that a long job will."
    for name, arms in optional(tables, "oom_arms", "source_config_id"):
        growing = sorted(set(arms.loc[arms["growing"].eq(True), "arm"]))
        if growing:
            yield f"In {escape(name)}, the peak of {listed(growing)} grows with each step."


def _boundary_key(names: "pd.Index[str]") -> str:
    return code(f"boundary: {{configurations: {json.dumps(list(names), ensure_ascii=False)}}}")


def _after_pairs(tables: Tables, found: dict[str, Any]) -> Iterator[str]:
    counts = by_configuration(tables("oom_pairs"))
    searched = [name for name, _ in optional(tables, "oom_boundary", "source_config_id")]
    failing = counts.index[counts["both"] < counts.sum(axis=1)]
    unsearched = (failing if len(failing) else counts.index[:1]).difference(searched, sort=False)
    if len(unsearched):
        yield f"To find the least memory that each side needs, add {_boundary_key(unsearched[:3])}."
    decided = found["rescued"] + found["harmed"]
    if decided and found["sign_test_p"] >= 1 - LEVEL:
        yield (
            "For a general claim, add `configurations` that come close to the cap. The sign test "
            f"needs at least {FEWEST_FOR_A_TEST} in which only one side finishes, and has "
            f"{decided}."
        )


def _after_searches(tables: Tables) -> Iterator[str]:
    for name, arms in optional(tables, "oom_boundary", "source_config_id"):
        too_large = arms[arms["fits_from_mib"].isna()]
        if len(too_large):
            key = f"`up_to_mib: {2 * too_large['fails_at_mib'].max():.0f}`"
            yield f"Search higher for {escape(name)}, with {key} under `boundary`."
        elif not arms["confirmed"].all():
            yield f"Raise `repeats` under `boundary`, since trials of {escape(name)} disagreed."
    for name, cases in optional(tables, "oom_search", "source_config_id"):
        fastest = cases[cases["fastest_safe"].astype(bool)]
        if fastest.empty:
            yield f"For {escape(name)}, add smaller values to `search.settings`, or more memory."
        else:
            yield (
                f"Before a long job, try {code(fastest['settings'].iloc[0])} for {escape(name)} "
                "with more steps, as with `steps: 20` under `search`."
            )


def opening(tables: Tables) -> Iterator[str]:
    pairs = tables("oom_pairs")
    found = pair_statistics(pairs) if len(pairs) else None
    is_command = (pairs["algorithm"] == "command").any()
    yield Answer(f"{TRIALS} {OF_A_COMMAND}" if is_command else TRIALS)
    if found:
        yield Answer(_outcome(found))
        peak = _difference(found["peak_delta_mib"], "peak memory", "MiB", ",.1f")
        time = _difference(found["time_delta_seconds"], "time", "seconds", ".2f")
        yield Answer(bullets([*peak, *time]))
    yield from map(Answer, _searches(tables))
    yield from map(Doubt, _doubts(tables, found))
    if found:
        yield from map(NextStep, _after_pairs(tables, found))
    yield from map(NextStep, _after_searches(tables))
