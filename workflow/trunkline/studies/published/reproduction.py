"""A study beside the published results: by value where it has their recipe, else by direction.

`CLAIMS` has a function for each published claim. It is applied to the published tables and to the
study's, and the verdict says whether the signs agree. A run with a published recipe is also
compared by its loss, and an OOM pair with published settings by its outcome.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from trunkline.analysis.columns import by_line
from trunkline.importing.recorded_pairs import PEAK
from trunkline.report.prose import Tables, count, if_there
from trunkline.studies.horizon.findings import sweep_tables
from trunkline.studies.oom.statistics import by_configuration, configuration_labels, outcomes
from trunkline.studies.oom.words import OUTCOME_WORDS
from trunkline.studies.published.tables import published_finetune, published_tables

COLUMNS = ["claim", "published", "ours", "comparable", "verdict"]
RUN_KEYS = ["method", "horizon", "lr", "beta1", "beta2", "seed"]
BY_VALUE, BY_OUTCOME, BY_DIRECTION = "value", "outcome", "direction only"
# How many sd of the difference between two seeds still count as the same result.
NOISE_SDS = 3

# What tables say on a claim: in words, and as numbers that are positive where the claim holds.
Finding = tuple[str, Iterable[float]] | None


def _best(tables: Tables, method: str) -> list[pd.DataFrame]:
    lines = by_line(tables("horizon_best"))
    return [won for names, won in lines if names["method"] == method and len(won) > 1]


def _falls(method: str, column: str, form: str) -> Callable[[Tables], Finding]:
    """Make the test of a claim that a column of a method's winners falls with the horizon."""

    def find(tables: Tables) -> Finding:
        ends = [(won[column].iloc[0], won[column].iloc[-1]) for won in _best(tables, method)]
        words = "; ".join(f"{first:{form}} to {last:{form}}" for first, last in ends)
        return words, [first - last for first, last in ends]

    return find


def _awc8_over_sync(tables: Tables) -> list[pd.DataFrame]:
    """Select the comparisons of awc8 with sync, each turned so that sync is side a."""
    found = []
    for (a, b), rows in tables("horizon_comparison").groupby(["a", "b"], sort=False):
        methods = [str(label).split(", ")[0] for label in (a, b)]
        if methods == ["awc8", "sync"]:
            rows = rows.assign(
                gap=-rows["gap"],
                token_speedup=1 / rows["token_speedup"],
                matched_a_lower=rows["matched_configs"] - rows["matched_a_lower"],
            )
        if sorted(methods) == ["awc8", "sync"]:
            found.append(rows)
    return found


def _column(parts: list[pd.DataFrame], name: str) -> list[float]:
    return [value for rows in parts for value in rows[name].dropna()]


def _gap(tables: Tables) -> Finding:
    gaps = _column(_awc8_over_sync(tables), "gap")
    return f"at {sum(gap > 0 for gap in gaps)} of {len(gaps)} horizons", gaps


def _gap_narrows(tables: Tables) -> Finding:
    ends = [rows["gap"].iloc[[0, -1]] for rows in _awc8_over_sync(tables) if len(rows) > 1]
    words = "; ".join(f"from {first:.4f} to {last:.4f} nats" for first, last in ends)
    return words, [abs(first) - abs(last) for first, last in ends]


def _more_tokens(tables: Tables) -> Finding:
    ratios = [1 / speedup for speedup in _column(_awc8_over_sync(tables), "token_speedup")]
    if not ratios:
        return None
    return f"{min(ratios):.2f} to {max(ratios):.2f} times", np.log(ratios)


def _matched(tables: Tables) -> Finding:
    parts = _awc8_over_sync(tables)
    lower, total = (sum(_column(parts, name)) for name in ("matched_a_lower", "matched_configs"))
    return (f"in {lower} of {total}", [lower - total / 2]) if total else None


def _less_memory(tables: Tables) -> Finding:
    pairs = tables("variants").query("arm_a == 'loss=nll' and arm_b == 'loss=chunked_nll'")
    ratios = pairs["peak_ratio"].dropna()
    return f"{ratios.min():.2f} to {ratios.max():.2f} of the plain loss's", 1 - ratios


def _finetune_falls(tables: Tables) -> Finding:
    runs = tables("finetune")
    # Of a sweep, it is the winner that counts.
    won = runs[runs["winner"]] if "winner" in runs and runs["winner"].any() else runs
    first, final = won[["first_loss", "final_loss"]].iloc[0]
    return None if pd.isna(final) else (f"from {first:.4f} to {final:.4f}", [first - final])


def _rescues(tables: Tables) -> Finding:
    if tables("oom_pairs").empty:
        return None
    counts = by_configuration(tables("oom_pairs"))
    net = counts["release_only"] - counts["resident_only"]
    among = count(len(net), "configuration")
    words = f"rescued {(net > 0).sum()} and harmed {(net < 0).sum()} of {among}"
    return words, net[net != 0] if net.any() else [0]


def _resident_peaks_higher(tables: Tables) -> Finding:
    pairs = tables("oom_pairs").dropna(subset=PEAK)
    means = pairs.groupby("source_config_id")[PEAK].mean()
    return f"by {means.mean():+,.1f} MiB, over {count(len(means), 'configuration')}", means


CLAIMS: dict[str, dict[str, Callable[[Tables], Finding]]] = {
    "horizon": {
        "sync: the best loss falls with the horizon": _falls("sync", "loss_mean", ".4f"),
        "awc8: the best loss falls with the horizon": _falls("awc8", "loss_mean", ".4f"),
        "sync: the winning lr falls with the horizon": _falls("sync", "lr", "g"),
        "awc8: the winning lr falls with the horizon": _falls("awc8", "lr", "g"),
        "sync reaches a lower loss than awc8": _gap,
        "the gap between sync and awc8 narrows with the horizon": _gap_narrows,
        "awc8 needs more tokens than sync for the same loss": _more_tokens,
        "at matched settings, sync is mostly lower than awc8": _matched,
    },
    "variants": {"the chunked loss needs less peak memory": _less_memory},
    "finetune": {"the fine-tune's loss falls": _finetune_falls},
    "oom": {
        "releasing rollout memory lets more configurations finish": _rescues,
        "where both finish, resident has the higher peak": _resident_peaks_higher,
    },
}


def _direction(claim: str, theirs: Finding, ours: Finding) -> list[str]:
    assert theirs
    signs = {np.sign(value) for value in ours[1]} if ours else set()
    if not (ours and signs):
        return [claim, theirs[0], "", "no", "not tested"]
    verdicts = {1: "same direction", 0: "no change", -1: "opposite direction"}
    verdict = verdicts[signs.pop()] if len(signs) == 1 else "mixed"
    return [claim, theirs[0], ours[0], BY_DIRECTION, verdict]


def _value(claim: str, theirs: float, ours: float, allowed: float) -> list[str]:
    verdict = "agrees" if abs(ours - theirs) <= allowed else "differs"
    shown = "diverged" if math.isnan(ours) else f"{ours:.6f}"
    return [f"{claim}, within {allowed:.4f}", f"{theirs:.6f}", shown, BY_VALUE, verdict]


def _run_by_run(published: Tables, tables: Tables) -> Iterator[list[str]]:
    """Compare the loss of each run that has a published recipe with the published loss.

    The source was not deterministic, so the measure is its own noise between seeds.
    """
    theirs, runs = published("horizon_runs"), tables("horizon_runs")
    if "published_recipe" not in runs:
        return
    variances = theirs.groupby(RUN_KEYS[:-1])["loss"].var().groupby(RUN_KEYS[:2]).mean()
    ours = runs[runs["published_recipe"]].drop_duplicates(RUN_KEYS)[[*RUN_KEYS, "loss"]]
    both = theirs.merge(ours, on=RUN_KEYS, suffixes=("", "_ours"))
    run: dict[Any, Any]
    for run in both.to_dict("records"):
        allowed = NOISE_SDS * math.sqrt(2 * variances[run["method"], run["horizon"]])
        settings = " ".join(f"{key}={run[key]:g}" for key in RUN_KEYS[1:])
        yield _value(
            f"the loss of {run['method']} {settings}", run["loss"], run["loss_ours"], allowed
        )


def _with_endings(pairs: pd.DataFrame) -> pd.DataFrame:
    """Add to the pairs their outcome, and words for it that name the failures."""
    kinds = (pairs["release_failure_kind"] + " " + pairs["resident_failure_kind"]).str.split()
    failures = kinds.map(lambda names: f" ({', '.join(names)})" if names else "")
    outcome = outcomes(pairs).map(OUTCOME_WORDS)
    return pairs.assign(outcome=outcome, words=outcome + failures)


def _pair_by_pair(published: Tables, tables: Tables) -> Iterator[list[str]]:
    """Compare each pair that has published settings with the published pair.

    Only outcomes are compared: our engine is not vLLM, and the allocator's figures are not NVML's.
    """
    theirs, arms = published("oom_pairs"), if_there(tables, "oom_arms")
    if arms is None or arms.empty:
        return
    # A pair is a published one if both its arms are.
    named = arms.groupby("pair_id")["published_as"].agg(
        lambda names: names.iloc[0] if names.nunique() == 1 else ""
    )
    ours = _with_endings(tables("oom_pairs"))
    ours = ours.assign(source_config_id=ours["pair_id"].map(named))
    labels, keys = configuration_labels(theirs), ["source_config_id", "training_seed"]
    both = _with_endings(theirs).merge(ours, on=keys, suffixes=("", "_ours"))
    for pair in both.to_dict("records"):
        claim = f"the outcome of {labels[pair['source_config_id']]}, seed {pair['training_seed']}"
        verdict = "agrees" if pair["outcome"] == pair["outcome_ours"] else "differs"
        yield [claim, pair["words"], pair["words_ours"], BY_OUTCOME, verdict]


# The sections whose single results can be set beside the published ones.
ONE_BY_ONE = {"horizon": _run_by_run, "oom": _pair_by_pair}


def reproduction_table(sections: Iterable[str], tables: Tables) -> pd.DataFrame:
    published = published_tables() | {"finetune": published_finetune()}
    published |= sweep_tables(published["horizon_runs"])
    rows = []
    for section in sections:
        for claim, find in CLAIMS.get(section, {}).items():
            rows.append(_direction(claim, find(published.__getitem__), find(tables)))
        if section in ONE_BY_ONE:
            rows += ONE_BY_ONE[section](published.__getitem__, tables)
    return pd.DataFrame(rows, columns=COLUMNS)
