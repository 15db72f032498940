"""An oom study's part of the summary. Configurations come first, since they are the evidence."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from trunkline.report import prose
from trunkline.report.prose import Tables, count, escape, number
from trunkline.studies.oom.statistics import (
    OUTCOMES,
    PHASE_COUNTS,
    by_configuration,
    configuration_labels,
    pair_statistics,
)
from trunkline.studies.oom.words_answer import opening, optional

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
    """The statistics of some pairs in words: Markdown, unless the last three arguments differ."""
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
