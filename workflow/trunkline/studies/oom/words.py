"""An oom study's part of the summary. Configurations come first, since they are the evidence.

The opening says whether releasing memory helps and what fits, how sure that is, and what to run
next. The details give the statistics of the pairs, which `trunkline pairs` prints too, and a table
for each search over settings.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from trunkline.analysis.claims import Claim, Quantity
from trunkline.report import prose
from trunkline.report.claims import sentence
from trunkline.report.prose import (
    Answer,
    Doubt,
    NextStep,
    Tables,
    bullets,
    code,
    count,
    escape,
    if_there,
    listed,
    number,
)
from trunkline.studies.oom.statistics import (
    OUTCOMES,
    PHASE_COUNTS,
    by_configuration,
    configuration_labels,
    pair_statistics,
)
from trunkline.sweep.verdicts import LEVEL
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
QUANTITIES = {
    "peak_delta_mib": Quantity("peak memory", "MiB"),
    "time_delta_seconds": Quantity("time", "seconds"),
}


def optional(tables: Tables, name: str, key: str) -> list[tuple[Any, pd.DataFrame]]:
    """Group a table by `key`, or give no groups if it is absent, as in the published results."""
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


def _differences(found: dict[str, Any]) -> Iterator[str]:
    """Say how resident's peak and time stand to release's, where both finished."""
    for key, quantity in QUANTITIES.items():
        each = found[key]
        gap = {"gap": each["mean"], "gap_low": each["t_low"], "gap_high": each["t_high"]}
        claim = Claim.of_interval(
            quantity, "release", "resident", gap, "gap", each["configurations"]
        )
        if claim.size:
            yield f"Where both finished, {sentence(claim._replace(over='configuration'))}"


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
    """Yield whether releasing memory helps and what fits, how sure that is, and what to run."""
    pairs = tables("oom_pairs")
    found = pair_statistics(pairs) if len(pairs) else None
    is_command = (pairs["algorithm"] == "command").any()
    if found:
        yield Answer(_outcome(found))
        yield Answer(bullets(_differences(found)))
    yield from map(Answer, _searches(tables))
    yield Answer(f"{TRIALS} {OF_A_COMMAND}" if is_command else TRIALS)
    yield from map(Doubt, _doubts(tables, found))
    if found:
        yield from map(NextStep, _after_pairs(tables, found))
    yield from map(NextStep, _after_searches(tables))


Layout = Callable[[Sequence[str], Iterable[Sequence[Any]]], str]
OUTCOME_WORDS = dict(
    zip(OUTCOMES, ("both finish", "release only", "resident only", "neither"), strict=True)
)
DIFFERENCES = {
    "completion_difference": ("share that finishes, release - resident", "+.3f"),
    "peak_delta_mib": ("peak MiB, resident - release", "+,.1f"),
    "time_delta_seconds": ("seconds, resident - release", "+.2f"),
}
# Below this many configurations, a bootstrap's interval is well short of 95%.
FEW = 10


def _interval_row(label: str, form: str, found: dict[str, Any]) -> list[Any]:
    ends = (
        f"{found[low]:{form}} to {found[high]:{form}}" if not pd.isna(found[low]) else "none"
        for low, high in (("low", "high"), ("t_low", "t_high"))
    )
    return [label, found["configurations"], format(found["mean"], form), *ends]


def pair_blocks(
    pairs: pd.DataFrame,
    table: Layout = prose.table,
    name: Callable[[Any], str] = escape,
    bold: str = "**",
) -> Iterator[str]:
    """Write the statistics of some pairs: in Markdown, unless the last three arguments differ."""
    found, counts = pair_statistics(pairs), by_configuration(pairs)
    yield (
        f"{bold}Release rescued {found['rescued']} of {count(len(counts), 'configuration')} and "
        f"harmed {found['harmed'] or 'none'}{bold} (sign test p = {found['sign_test_p']:.3g})."
    )

    def failures(configuration: str) -> str:
        seeds = pairs[pairs["source_config_id"] == configuration]
        return "; ".join(
            f"{arm}: {name(kind)}"
            for arm in ("release", "resident")
            for kind in sorted(set(seeds[f"{arm}_failure_kind"]) - {""})
        )

    labels = configuration_labels(pairs)
    rows = [[name(label), *counts.loc[key], failures(key)] for key, label in labels.items()]
    yield table(
        ["configuration", *OUTCOME_WORDS.values(), "failures"],
        [*rows, [f"all {count(len(pairs), 'pair')}", *counts.sum(), ""]],
    )
    yield (
        f"McNemar's exact test over the pairs gives p = {found['mcnemar_p']:.3g}. It counts each "
        "seed as independent evidence, but seeds tend to end alike: here they disagree in "
        f"{found['seeds_disagree'] or 'none'} of the configurations. So quote the sign test, which "
        "counts each configuration once."
    )
    rows = [
        _interval_row(prefix + label, form, effects[key])
        for prefix, effects in (("", found), ("order effect on ", found["order_effect"]))
        for key, (label, form) in DIFFERENCES.items()
        if effects[key]["configurations"]
    ]
    yield table(["difference", "configurations", "mean", "95% bootstrap", "95% t"], rows)
    explanation = (
        "Both intervals are over configurations, and peak and time count only where both trials "
        "finished."
    )
    if any(label.startswith("order effect") for label, *_ in rows):
        explanation += (
            " An order effect shows whether it matters which trial of a pair ran first: it is the "
            "difference with release first, minus that with resident first."
        )
    if any(1 < configurations < FEW for _, configurations, *_ in rows):
        explanation += (
            " With so few configurations the bootstrap is too narrow, so trust the t interval."
        )
    yield explanation
    for key in ("tier", "order"):
        groups = found[f"by_{key}"]
        if len(groups) > 1:
            rows = [[name(g[key]), g["configurations"], *(g[o] for o in OUTCOMES)] for g in groups]
            yield table([key, "configurations", *OUTCOME_WORDS.values()], rows)
    phases = found["by_phase"]
    if phases:
        yield (
            "The next table counts the trials that failed in each phase, and those that finished "
            "and had their peak in it."
        )
        titles = ["phase", "release fails", "resident fails", "release peaks", "resident peaks"]
        yield table(titles, ([name(p["phase"]), *(p[key] for key in PHASE_COUNTS)] for p in phases))


def _search_blocks(name: str, cases: pd.DataFrame) -> Iterator[str]:
    rows = cases.to_dict("records")
    yield (
        f"The search for **{escape(name)}** tried {int(cases['tried'].sum())} of "
        f"{count(len(rows), 'combination')} of settings. It skips those that need at least as much "
        "memory as one that failed. Headroom is what the peak leaves of the cap."
    )

    def outcome(row: dict[Any, Any]) -> str:
        if not row["tried"]:
            return f"must fail, since {escape(row['implied_by'])} did"
        if row["failed_phase"]:
            return f"fails in {escape(row['failed_phase'])}, step {row['failed_step']:.0f}"
        if row["growing"] is True:
            return f"fits, but grows by {row['growth_mib']:,.1f} MiB a step"
        words = "fits" if row["status"] == "completed" else "diverged"
        if row["safe"]:
            words = "safe"
        if pd.isna(row["growing"]):
            words += "; too few steps were marked to see growth"
        return words

    yield prose.table(
        ["settings", "headroom (MiB)", "seconds a step", "outcome"],
        (
            [
                escape(r["settings"]),
                number(r["headroom_mib"], "z,.0f"),
                number(r["step_seconds"], ".3g"),
                outcome(r),
            ]
            for r in rows
        ),
    )


def oom_section(tables: Tables) -> Iterator[str]:
    yield "## Memory trials"
    yield from opening(tables)
    pairs = tables("oom_pairs")
    if len(pairs):
        yield (
            "Each configuration ran as a *pair* of trials for each seed, one with release and one "
            "with resident. Release *rescues* a configuration if it finishes with more seeds than "
            "resident does, and *harms* it if with fewer. The first table counts pairs."
        )
        yield from pair_blocks(pairs)
    for name, cases in optional(tables, "oom_search", "source_config_id"):
        yield from _search_blocks(name, cases)
