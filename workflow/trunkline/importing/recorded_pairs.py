"""Finding paired OOM trials in anyone's table, and giving them the published table's columns.

A row is one pair: an arm that releases the rollout engine's memory, and one that keeps it resident.
It must name its configuration and say whether each arm finished. Differences in peak memory and in
time are optional, and count only where both arms finished.
"""

import pandas as pd

from trunkline.base.errors import InputError
from trunkline.base.numerals import MISSING
from trunkline.importing.foreign import Foreign, first_row, plain_name

PEAK, SECONDS = "resident_minus_release_peak_mib", "resident_minus_release_elapsed_seconds"
FINISHED = {"1", "true", "yes", "y", "ok", "pass", "passed", "success", "completed", "finished"}
FAILED = {"0", "false", "no", "n", "fail", "failed", "oom", "rollout_init_memory"}
CONFIGURATION = ("source_config_id", r"config(uration)?(_id|_name)?")
# A column of differences, or else one for each arm.
DIFFERENCES = {
    PEAK: (r"(peak_delta|delta_peak)_mib", r"{}_peak_mib|peak_mib_{}"),
    SECONDS: (r"(time_delta|delta_time|delta)_seconds", r"{}_(elapsed_)?seconds|seconds_{}"),
}
LABELS = {
    "risk_tier": "tier",
    "sequence": "order|first",
    **dict.fromkeys(("model_family", "dataset"), ""),
    **{
        f"{arm}_{name}": ""
        for arm in ("release", "resident")
        for name in ("failure_kind", "dominant_phase")
    },
}


def _finished(table: Foreign, column: str) -> "pd.Series[int]":
    words = table.cells[column].str.casefold().str.replace(r"[.,]0+$", "", regex=True)
    failed = words.isin(FAILED) | words.str.endswith("_oom")
    row = first_row(~(words.isin(FINISHED) | failed))
    if row is not None:
        raise InputError(
            f'{table.place(row)}: "{column}" must be 1 or 0, not "{table.cells[column].loc[row]}". '
            "Leave out a pair that has no result."
        )
    return (~failed).astype(int)


def _difference(table: Foreign, name: str) -> "pd.Series[float] | None":
    """Read or compute the resident arm's figure less the release arm's, if the table has it."""
    of_difference, of_arm = DIFFERENCES[name]
    column = table.find(None, "", [name, of_difference])
    if column:
        return table.numbers(column)
    release = table.find(None, "", [of_arm.format("release", "release")])
    resident = table.find(None, "", [of_arm.format("resident", "resident")])
    return table.numbers(resident) - table.numbers(release) if release and resident else None


def _configurations(table: Foreign, given: list[str]) -> "pd.Series[str]":
    columns = [table.named(name, "--configuration") for name in given]
    if not columns:
        columns = [table.require(None, "--configuration", CONFIGURATION)]
    for column in columns:
        row = first_row(table.cells[column] == "")
        if row is not None:
            raise InputError(f'{table.place(row)}: "{column}" is empty')
        table.refuse_two_spellings(column)
    return table.cells[columns].agg(", ".join, axis=1)


def recorded_pairs(
    table: Foreign, release: str | None, resident: str | None, configuration: list[str]
) -> pd.DataFrame:
    """Read anyone's table of paired trials into the columns of our own."""
    pairs = pd.DataFrame({"source_config_id": _configurations(table, configuration)})
    used = set()
    for arm, given in (("release", release), ("resident", resident)):
        patterns = (f"{arm}_success", f"{arm}(_(ok|completed|finished|fits|status))?")
        column = table.require(given, f"--{arm}", patterns)
        used.add(column)
        pairs[f"{arm}_success"] = _finished(table, column)
    if len(used) == 1:
        raise InputError(f"{table.origin}: one column cannot be both arms")
    both = (pairs["release_success"] & pairs["resident_success"]) == 1
    for name in DIFFERENCES:
        # A failed arm's figure is only a lower bound.
        values = _difference(table, name)
        pairs[name] = (
            float("nan") if values is None else values.where(both & (values.abs() < 1e100))
        )
    for name, other in LABELS.items():
        label = table.find(None, "", [name, *filter(None, [other])])
        pairs[name] = table.cells[label] if label else ""
        pairs[name] = pairs[name].mask(pairs[name].str.casefold().isin(MISSING), "")
    pairs["sequence"] = pairs["sequence"].map(
        lambda text: plain_name(text).removesuffix("_first") + "_first"
    )
    for column in table.like(["pair_id"]):
        names = table.cells[column]
        row = first_row(names.duplicated() & (names != ""))
        if row is not None:
            raise InputError(f'{table.place(row)}: the pair "{names.loc[row]}" stands twice')
    return pairs
