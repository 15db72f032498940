"""A variants study's part of the summary: its opening, and then each set-up in detail."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.prose import Tables, bullets, escape, listed, number, table
from trunkline.stats.intervals import LEVEL
from trunkline.studies.finetune.words import rows_lost
from trunkline.studies.variants.over_seeds import ENDS, RATIOS, by_variant
from trunkline.studies.variants.words_answer import arm_names, is_published, opening

TITLES = (
    *("set-up", "pairs finished", "peak memory, b / a", "time, b / a"),
    *("final loss, b - a", "largest loss gap", "verdict"),
)
ENDINGS = {"oom": "out of memory"}
LIMITS = {"memory": "", "up_to": " or more", "model": " (the model's limit)"}


def trouble(pair: dict[Any, Any]) -> list[str]:
    """What kept each arm of a pair from finishing, in words."""
    found = []
    for arm in "ab":
        status, failed = pair[f"status_{arm}"], pair[f"failed_step_{arm}"]
        if status == "completed":
            continue
        words = f"{arm}: {ENDINGS.get(status, status)}"
        step = pair[f"steps_{arm}"] if pd.isna(failed) else failed
        if step:
            words += f" at step {step:.0f}"
        elif status == "oom":
            words += " on loading"
        found.append(words)
    return found


def notes(pairs: pd.DataFrame) -> dict[str, list[str]]:
    """Each note, with the variants that it holds for."""
    found: dict[str, dict[str, None]] = {}
    for name, text in zip(pairs["variant"], pairs["note"].astype("str").fillna(""), strict=True):
        for note in filter(None, text.split("; ")):
            found.setdefault(note, {})[name] = None
    return {note: list(names) for note, names in found.items()}


def longest_words(search: dict[Any, Any]) -> str:
    if not search["longest"]:
        return f"not even {search['fails_at']:,.0f}"
    return f"{search['longest']:,}{LIMITS[search['limited_by']]}"


def _with_interval(row: dict[Any, Any], column: str, form: str) -> str:
    mean, low, high = (number(row[column + end], form) for end in ENDS)
    return f"{mean} [{low}, {high}]" if low else mean


def _rows_lost(pairs: pd.DataFrame) -> Iterator[str]:
    found: dict[tuple[float, ...], dict[str, None]] = {}
    for pair in pairs.to_dict("records"):
        kinds = ("", "_cut", "_without_targets")
        a, b = (tuple(pair[f"rows{kind}_{arm}"] for kind in kinds) for arm in "ab")
        arms = {a: ""} if a == b else {a: " (arm a)", b: " (arm b)"}
        for counts, arm in arms.items():
            if counts[1] > 0 or counts[2] > 0:
                found.setdefault(counts, {})[pair["variant"] + arm] = None
    for counts, names in found.items():
        yield f"In {listed(map(escape, names), most=len(names))}: {rows_lost(*counts)}"


def _variant_cells(row: dict[Any, Any], pairs: pd.DataFrame) -> list[str]:
    seeds = pairs[pairs["variant"] == row["variant"]].to_dict("records")
    causes = "; ".join(dict.fromkeys(cause for pair in seeds for cause in trouble(pair)))
    return [
        escape(row["variant"]),
        f"{row['finished']} of {row['pairs']}",
        *(_with_interval(row, column, ".3f") for column in RATIOS),
        _with_interval(row, "final_loss_gap", "+.2g"),
        number(row["max_loss_gap"], ".3g"),
        f"{row['verdict']} ({causes})" if causes else row["verdict"],
    ]


def _longest_blocks(searches: pd.DataFrame) -> Iterator[str]:
    if searches.empty:
        return
    yield (
        "The next table gives the longest rows that fit, in tokens. The rows that were tried have "
        "no padding, and a loss on every token."
    )
    rows = (
        [escape(row["variant"]), row["arm"], number(row["cap_mib"], ",.0f"), longest_words(row)]
        for row in searches.to_dict("records")
    )
    yield table(["set-up", "arm", "cap (MiB)", "longest"], rows)


def _remarks(pairs: pd.DataFrame) -> Iterator[str]:
    for note, names in notes(pairs).items():
        yield f"In {listed(map(escape, names), most=len(names))}: {escape(note)}."
    yield from _rows_lost(pairs)


def variants_section(tables: Tables) -> Iterator[str]:
    pairs = tables("variants")
    together, published = by_variant(pairs), is_published(pairs)
    searches = pd.DataFrame() if published else tables("variants_longest")
    a, b = arm_names(pairs).values()
    yield "## Variants"
    yield from opening(pairs, together, searches)
    words = (
        f"Each set-up was trained as a *pair* of runs for each seed: *arm a* with {a}, and *arm b* "
        f"with {b}. A pair agrees if its first loss and gradient are the same to within rounding, "
        "and is incomplete if that could not be checked."
    )
    if (together["finished"] > 1).any():
        words += f" Brackets are {LEVEL:.0%} t intervals over the pairs that finished."
    yield words
    yield table(TITLES, (_variant_cells(row, pairs) for row in together.to_dict("records")))
    if not published:
        yield from _longest_blocks(searches)
        yield bullets(_remarks(pairs))
