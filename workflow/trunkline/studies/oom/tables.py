"""An oom study's tables: pairs in the published columns, arms, phases, and both searches."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.plan.kind import Stored
from trunkline.report.findings import findings_table, pair_findings
from trunkline.report.health import Finding
from trunkline.store.store import Named
from trunkline.studies.oom.published_pairs import published_as
from trunkline.trial import headroom

ARMS = {"release": "a", "resident": "b"}
PHASES = ("initializing", "rollout", "reference_logprob", "actor_update", "weight_sync", "idle")


PAIR_COLUMNS = [
    *("pair_id", "model_family", "algorithm", "dataset", "risk_tier", "training_seed"),
    *("release_success", "resident_success", "release_rescues_failure"),
    *("resident_rescues_failure", "both_success", "resident_minus_release_peak_mib"),
    *("resident_minus_release_elapsed_seconds", "release_dominant_phase"),
    *("resident_dominant_phase", "release_failure_kind", "resident_failure_kind", "sequence"),
    "source_config_id",
]
ARM_KEYS = ["pair_id", "source_config_id", "training_seed", "arm"]
FIGURES = [
    *("status", "failed_phase", "failed_step", "cap_mib", "peak_mib", "headroom_mib"),
    *("step_seconds", "growth_mib", "growing"),
]
COLUMNS = {
    "oom_pairs": PAIR_COLUMNS,
    "oom_phases": [*ARM_KEYS, "phase", "peak_mib", "ran_out", "cap_mib", "reserved_mib"],
    "oom_arms": [*ARM_KEYS, *FIGURES, "first_reward", "last_reward", "evidence", "published_as"],
    "oom_boundary": [
        *("source_config_id", "arm", "fits_from_mib", "fails_at_mib", "failed_phase"),
        *("confirmed", "growing", "trials", "cap_mib", "identity"),
    ],
    "oom_boundary_trials": ["source_config_id", "arm", *FIGURES],
    "oom_search": [
        *("source_config_id", "settings", "tried", *FIGURES, "safe", "fastest_safe"),
        *("implied_by", "headroom_percent", "identity"),
    ],
}
Rows = Iterator[tuple[str, dict[str, Any]]]


def _pair_row(run: Named) -> dict[str, Any]:
    record, names = run
    recipe = record.recipe["a"]
    release, resident = record.result["a"], record.result["b"]
    freed, kept = release["status"] == "completed", resident["status"] == "completed"
    both = freed and kept
    # A failed arm's peak is only a lower bound, so it enters no difference.
    more_memory = headroom.peak_mib(resident) - headroom.peak_mib(release) if both else math.nan
    more_time = resident["seconds"] - release["seconds"] if both else math.nan
    return {
        "pair_id": record.identity,
        "model_family": names["model_family"],
        "algorithm": recipe["kind"],
        "dataset": names["dataset"],
        "risk_tier": names["risk_tier"],
        "training_seed": recipe["seed"],
        "release_success": int(freed),
        "resident_success": int(kept),
        "release_rescues_failure": int(freed and not kept),
        "resident_rescues_failure": int(kept and not freed),
        "both_success": int(both),
        "resident_minus_release_peak_mib": more_memory,
        "resident_minus_release_elapsed_seconds": more_time,
        "release_dominant_phase": max(release["peaks_mib"], key=release["peaks_mib"].get),
        "resident_dominant_phase": max(resident["peaks_mib"], key=resident["peaks_mib"].get),
        "release_failure_kind": "" if freed else release["status"],
        "resident_failure_kind": "" if kept else resident["status"],
        "sequence": "release_first" if record.recipe["first"] == "a" else "resident_first",
        "source_config_id": names["configuration"],
    }


def _of_pair(run: Named) -> Rows:
    record, names = run
    yield "oom_pairs", _pair_row(run)
    for name, key in ARMS.items():
        arm, recipe = record.result[key], record.recipe[key]
        keys = (record.identity, names["configuration"], recipe["seed"], name)
        row = dict(zip(ARM_KEYS, keys, strict=True)) | headroom.figures(arm, recipe["cap_mib"])
        rewards = arm.get("rewards", [None])
        more = {"first_reward": rewards[0], "last_reward": rewards[-1]}
        more |= {"evidence": arm.get("evidence"), "published_as": published_as(recipe)}
        yield "oom_arms", row | more
        for phase, peak in arm["peaks_mib"].items():
            found = {"phase": phase, "peak_mib": peak, "ran_out": phase == row["failed_phase"]}
            yield (
                "oom_phases",
                row | found | {"reserved_mib": arm.get("reserved_mib", {}).get(phase)},
            )


def _of_boundary(run: Named) -> Rows:
    record, names = run
    for name, key in ARMS.items():
        found, row = record.result[key], {"source_config_id": names["configuration"], "arm": name}
        trials = [headroom.figures(trial, None) for trial in found["trials"]]
        yield from (("oom_boundary_trials", row | trial) for trial in trials)
        failed = (trial for trial in trials if trial["failed_phase"])
        last = max(failed, key=lambda trial: trial["cap_mib"], default={})
        row |= {"fails_at_mib": last.get("cap_mib"), "failed_phase": last.get("failed_phase")}
        row |= {"growing": any(trial.get("growing") for trial in trials), "trials": len(trials)}
        source = {"cap_mib": record.recipe[key]["cap_mib"], "identity": record.identity}
        yield "oom_boundary", found | row | source


def _of_search(run: Named) -> Rows:
    record, names = run
    source = {"source_config_id": names["configuration"], "identity": record.identity}
    for row in headroom.judged(record.recipe, record.result, names["headroom_percent"]):
        yield "oom_search", row | names | source


def oom_tables(stored: Stored) -> dict[str, pd.DataFrame]:
    readers = {"pair": _of_pair, "boundary": _of_boundary, "settings": _of_search}
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in COLUMNS}
    findings: list[Finding] = []
    for record, names in stored.runs:
        for table, row in readers[record.recipe["kind"]]((record, names)):
            rows[table].append(row)
        findings += pair_findings(names["configuration"], record, ARMS)
    tables = {name: pd.DataFrame(rows[name], columns=COLUMNS[name]) for name in COLUMNS}
    return tables | {"oom_audit": findings_table(findings)}
