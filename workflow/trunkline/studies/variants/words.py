"""A variants study's part of the summary: its opening, and then each set-up in detail.

The opening says whether the two arms compute the same, what the change does to memory, time and the
final loss, how sure that is, and what to run next. The details have a row for each set-up, the
longest rows that fit, and the pairs' notes.
"""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.analysis.claims import Claim, Quantity
from trunkline.report.claims import RULE, sentence, size, tally
from trunkline.report.prose import (
    Answer,
    Doubt,
    NextStep,
    Tables,
    bullets,
    code,
    count,
    escape,
    listed,
    number,
    seeds_key,
    table,
)
from trunkline.studies.finetune.words import rows_lost
from trunkline.studies.variants.tables import ENDS, RATIOS, by_variant
from trunkline.sweep.verdicts import ENOUGH_SEEDS, LEVEL

Row = dict[Any, Any]
QUANTITIES = {
    "peak_ratio": Quantity("peak memory", change="ratio"),
    "time_ratio": Quantity("time", change="ratio"),
    "final_loss_gap": Quantity("final training loss", "nats"),
}
ENDED = {
    "oom": "ran out of memory",
    "stopped": "stopped early",
    "missing": "has no run",
}


def arm_names(pairs: pd.DataFrame) -> dict[str, str]:
    """Name each arm for a sentence, by what sets it apart."""
    described = {arm: str(pairs[f"arm_{arm}"].iloc[0]) for arm in "ab"}
    return {arm: code(text) if text != "the base" else text for arm, text in described.items()}


def is_published(pairs: pd.DataFrame) -> bool:
    """Say whether these are the published pairs, which have no identities."""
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
    """Say whether the arms compute the same thing, which decides what their ratios mean."""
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


def _costs(pairs: pd.DataFrame, together: pd.DataFrame) -> Iterator[str]:
    """Make a claim of each quantity. Over several set-ups, give its span and count the verdicts."""
    a, b = arm_names(pairs).values()
    for column, quantity in QUANTITIES.items():
        rows = together.dropna(subset=column).to_dict("records")
        claims = [
            Claim.of_interval(quantity, a, b, row, column, row["finished"])._replace(
                verdict=row[f"{column}_verdict"]
            )
            for row in rows
        ]
        if len(claims) == 1:
            yield sentence(claims[0], (a, b))
        elif claims:
            ends = (end(claims, key=lambda claim: claim.estimate) for end in (min, max))
            span = " to ".join(dict.fromkeys(size(c._replace(low=math.nan)) for c in ends))
            words = f"**In {quantity.name}, the {quantity.change} of {b} to {a} is {span}"
            words += f"{quantity.unit and ' '}{quantity.unit}.** "
            if max(claim.size for claim in claims) == 1:
                yield f"{words}That is from one seed, and has no interval."
            else:
                yield words + tally((claim.verdict for claim in claims), "set-up")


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
        yield f"{RULE} With several set-ups, the verdicts are corrected for their number."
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
    verdicts = (together.dropna(subset=column)[f"{column}_verdict"] for column in RATIOS)
    if any((each == "undecided").any() for each in verdicts):
        key = seeds_key("seeds", pairs["seed"], pairs["seed"], max(ENOUGH_SEEDS, 2 * seeds))
        yield f"To decide what is open in memory and time, run more seeds: {key}."
    if searches.empty and (together["peak_ratio"] < 1).any():
        key = f"`longest: {{cap_mib: {math.ceil(pairs['peak_mib_a'].max())}}}`"
        yield f"To see whether the memory that is saved allows longer rows, add {key}."


def opening(pairs: pd.DataFrame, together: pd.DataFrame, searches: pd.DataFrame) -> Iterator[str]:
    """Yield what the change does, how sure that is, and what to run next.

    `together` has a row for each set-up, and `searches` has those of `variants_longest`.
    """
    yield from map(Answer, _unequal_steps(pairs))
    agreement, found = _agreement(pairs, together), [*_costs(pairs, together), *_failures(pairs)]
    # A ratio means little between arms that compute different things, so that is said first.
    if found and not (together["verdict"] == "differs").any():
        agreement = f"{found.pop(0)} {agreement}"
    yield Answer(agreement)
    if len(searches):
        found += _longest_rows(searches, arm_names(pairs))
    yield Answer(bullets(found))
    if is_published(pairs):
        yield Doubt("Each ratio is from one published pair of runs, and has no interval.")
        return
    yield from map(Doubt, _doubts(together))
    yield from map(NextStep, _next_steps(pairs, together, searches))


TITLES = (
    *("set-up", "pairs finished", "peak memory, b / a", "time, b / a"),
    *("final loss, b - a", "largest loss gap", "verdict"),
)
ENDINGS = {"oom": "out of memory"}
LIMITS = {"memory": "", "up_to": " or more", "model": " (the model's limit)"}


def trouble(pair: dict[Any, Any]) -> list[str]:
    """Say what kept each arm of a pair from finishing."""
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
    """Map each note to the variants that it holds for."""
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
