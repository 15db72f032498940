"""The findings in sentences, with their caveats."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from trunkline.analysis.pairs import by_configuration, configuration_labels, sign_test

Tables = Callable[[str], pd.DataFrame]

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


def escape(text: Any) -> str:
    """Keep a name from being read as Markdown, HTML or mathematics."""
    # An underscore inside a word is no emphasis.
    return re.sub(r"([\\`*\[\]<>|$&~#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", str(text))


def _number(value: float, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _fit_sentences(fit: dict[Any, Any]) -> Iterator[str]:
    method = escape(fit["method"])
    if math.isnan(fit["alpha"]):
        yield f"**{method}** has no fit."
    else:
        yield f"**{method}** follows L = {fit['E']:.4f} + {fit['A']:.5g} D^-{fit['alpha']:.3f}."
    if not math.isnan(fit["alpha_low"]):
        high = "no upper limit" if math.isinf(fit["alpha_high"]) else f"{fit['alpha_high']:.3f}"
        yield f"The 95% interval for alpha runs from {fit['alpha_low']:.3f} to {high}."
    if not math.isnan(fit["holdout_error"]):
        yield (
            "With the longest horizon held out, its predicted loss is off by "
            f"{fit['holdout_error']:+.2g} nats."
        )
    if not math.isnan(fit["E_without_shortest"]):
        yield (
            f"Without the shortest, E is {fit['E_without_shortest']:.3f} "
            f"and alpha is {fit['alpha_without_shortest']:.3f}."
        )
    if fit["note"]:
        yield f"Caution: {fit['note']}."


def horizon_section(tables: Tables) -> Iterator[str]:
    runs, best, fits = tables("horizon_runs"), tables("horizon_best"), tables("horizon_fit")
    diverged = int((runs["status"] == "diverged").sum())
    yield "## Loss against tokens"
    yield (
        f"The sweep has {_count(len(runs), 'run')}, of which {diverged or 'none'} diverged. "
        "A winner has the lowest mean validation loss among the configurations that completed "
        "with every seed."
    )
    yield _table(
        ["method", "horizon", "tokens", "lr", "beta1", "beta2", "seeds", "loss", "sd"],
        (
            [
                *(escape(row["method"]), f"{row['horizon']:g}", f"{row['tokens']:,}"),
                f"{row['lr']:g}" + (" (edge)" if row["at_grid_edge"] else ""),
                *(row["beta1"], row["beta2"], row["seeds"]),
                *(f"{row['loss_mean']:.4f}", _number(row["loss_sd"], ".4f")),
            ]
            for row in best.to_dict("records")
        ),
    )
    for fit in fits.to_dict("records"):
        yield " ".join(_fit_sentences(fit))
    caveats = []
    if fits["alpha"].notna().any():
        caveats.append(
            "An interval assumes that the curve has this form. E and alpha trade off closely: "
            "trust near predictions more than either, and read no difference into two floors."
        )
    if edges := int(best["at_grid_edge"].sum()):
        caveats.append(
            f"In {edges} of {len(best)} rows the winner has the lowest or highest lr that was "
            "tried (edge), so a better one may lie outside the grid."
        )
    if lacking := runs.groupby(["method", "horizon"]).ngroups - len(best):
        caveats.append(
            f"No winner at {_count(lacking, 'horizon')}: nothing completed with every seed."
        )
    if "passes" in runs and (passes := runs["passes"].max()) > 1:
        caveats.append(
            f"The longest runs read the corpus {passes:.2f} times, which bends the curve."
        )
    yield "\n".join(f"- {caveat}" for caveat in caveats)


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
        + ", ".join(f'"{verdict}" for {_count(n, "pair")}' for verdict, n in verdicts.items())
        + "."
    )
    yield (
        f"Arm a is {escape(pairs['arm_a'].iloc[0])}, and arm b is "
        f"{escape(pairs['arm_b'].iloc[0])}. Ratios are b over a. {judged}"
    )
    yield _table(
        ["variant", "seed", "peak memory", "time", "largest loss gap", "verdict"],
        (
            [
                *(escape(pair["variant"]), _number(pair["seed"], ".0f")),
                *(_number(pair["peak_ratio"], ".3f"), _number(pair["time_ratio"], ".3f")),
                _number(pair["max_loss_gap"], ".3g"),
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
        f"**Release rescued {rescued} of {_count(len(counts), 'configuration')} and harmed "
        f"{harmed or 'none'}** (sign test p = {sign_test(rescued, harmed):.3g}). Seeds of one "
        f"configuration are not independent evidence, so that counts configurations, not the "
        f"{_count(len(pairs), 'pair')}."
    )

    def failures(name: str) -> str:
        own = pairs[pairs["source_config_id"] == name]
        return "; ".join(
            f"{arm}: {kind}"
            for arm in ("release", "resident")
            for kind in sorted(set(own[f"{arm}_failure_kind"]) - {""})
        )

    yield _table(
        ["configuration", "both finish", "release only", "resident only", "neither", "failures"],
        ([escape(labels[name]), *counts.loc[name], failures(name)] for name in labels),
    )
    joint = pairs[pairs["both_success"] == 1].groupby("source_config_id")
    if joint.ngroups:
        peak = joint["resident_minus_release_peak_mib"].mean().mean()
        seconds = joint["resident_minus_release_elapsed_seconds"].mean().mean()
        yield (
            f"Where both finished, resident minus release is {peak:+,.1f} MiB in peak memory "
            f"and {seconds:+.2f} s in time: means over {_count(joint.ngroups, 'configuration')}."
        )
    yield "- A short trial that fits does not show that a long job will."


SECTIONS = {"horizon": horizon_section, "variants": variants_section, "oom": oom_section}


def summary(title: str, preface: str, sections: Iterable[str], tables: Tables) -> str:
    blocks = [f"# {title}", preface]
    for section in sections:
        heading, *rest = SECTIONS[section](tables)
        blocks += [heading, *rest, f"![{heading.removeprefix('## ')}](figures/{section}.png)"]
    return "\n\n".join(block for block in blocks if block) + "\n"
