"""The findings in sentences, with their caveats."""

from collections.abc import Iterable, Iterator
from typing import Any

from trunkline.analysis.pairs import by_configuration, configuration_labels, sign_test
from trunkline.analysis.prose import Tables, count, escape, number, table
from trunkline.analysis.sweep_summary import horizon_section

DEMONSTRATION = (
    "**This study is a demonstration.** Its models, budgets and memory caps were sized to show "
    "each kind of outcome on a laptop, so its numbers are no evidence about training at scale."
)
PARTIAL_WARNING = (
    "**These results are partial** ({counts}). Winners, fits and counts can change as more runs "
    "finish, and those that finish first are no fair sample. Do not publish them."
)
CREDIT = (
    "These are other people's results, put through Trunkline's analysis: the WSD horizon study of "
    "WangZesen/tiny-llm, the benchmark runs of huggingface/trl pull requests 5575 and 5676, and "
    "RLVRAMBench (kobzaond/RLVRAMBench-reproduce). Nothing was trained here."
)


def variant_trouble(pair: dict[Any, Any]) -> str:
    """What kept a pair from finishing, or nothing."""
    return "; ".join(
        f"{arm}: {status}" + (f" at step {pair[f'steps_{arm}']}" if pair[f"steps_{arm}"] else "")
        for arm in "ab"
        if (status := pair[f"status_{arm}"]) != "completed"
    )


def variants_section(tables: Tables) -> Iterator[str]:
    pairs = tables("variants")
    verdicts = pairs["verdict"].value_counts()
    yield "## Variants"
    published = (pairs["identity"] == "").all()
    judged = (
        "No first gradient was published, so no pair can be given a verdict."
        if published
        else "A verdict compares the first step's loss and gradient. It is "
        + ", ".join(f'"{verdict}" for {count(n, "pair")}' for verdict, n in verdicts.items())
        + "."
    )
    yield (
        f"Arm a is {escape(pairs['arm_a'].iloc[0])}, and arm b is "
        f"{escape(pairs['arm_b'].iloc[0])}. Ratios are b over a. {judged}"
    )
    yield table(
        ["variant", "seed", "peak memory", "time", "largest loss gap", "verdict"],
        (
            [
                *(escape(pair["variant"]), number(pair["seed"], ".0f")),
                *(number(pair["peak_ratio"], ".3f"), number(pair["time_ratio"], ".3f")),
                number(pair["max_loss_gap"], ".3g"),
                pair["verdict"] + (f" ({why})" if (why := variant_trouble(pair)) else ""),
            ]
            for pair in pairs.to_dict("records")
        ),
    )
    if not published:
        yield "- Each ratio is one measurement, with no interval. Times vary with other load."


def oom_section(tables: Tables) -> Iterator[str]:
    pairs = tables("oom_pairs")
    counts, labels = by_configuration(pairs), configuration_labels(pairs)
    net = counts["release_only"] - counts["resident_only"]
    rescued, harmed = int((net > 0).sum()), int((net < 0).sum())
    yield "## Releasing rollout memory"
    yield (
        f"**Release rescued {rescued} of {count(len(counts), 'configuration')} and harmed "
        f"{harmed or 'none'}** (sign test p = {sign_test(rescued, harmed):.3g}). Seeds of one "
        f"configuration are not independent evidence, so that counts configurations, not the "
        f"{count(len(pairs), 'pair')}."
    )

    def failures(name: str) -> str:
        own = pairs[pairs["source_config_id"] == name]
        return "; ".join(
            f"{arm}: {kind}"
            for arm in ("release", "resident")
            for kind in sorted(set(own[f"{arm}_failure_kind"]) - {""})
        )

    yield table(
        ["configuration", "both finish", "release only", "resident only", "neither", "failures"],
        ([escape(labels[name]), *counts.loc[name], failures(name)] for name in labels),
    )
    joint = pairs[pairs["both_success"] == 1].groupby("source_config_id")
    if joint.ngroups:
        peak = joint["resident_minus_release_peak_mib"].mean().mean()
        seconds = joint["resident_minus_release_elapsed_seconds"].mean().mean()
        yield (
            f"Where both finished, resident minus release is {peak:+,.1f} MiB in peak memory "
            f"and {seconds:+.2f} s in time: means over {count(joint.ngroups, 'configuration')}."
        )
    yield "- A short trial that fits does not show that a long job will."


SECTIONS = {"horizon": horizon_section, "variants": variants_section, "oom": oom_section}


def summary(
    title: str, preface: str, sections: Iterable[str], tables: Tables, closing: Iterable[str] = ()
) -> str:
    blocks = [f"# {title}", preface]
    for section in sections:
        heading, *rest = SECTIONS[section](tables)
        blocks += [heading, *rest, f"![{heading.removeprefix('## ')}](figures/{section}.png)"]
    return "\n\n".join(block for block in (*blocks, *closing) if block) + "\n"
