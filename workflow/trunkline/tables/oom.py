"""A row for each OOM pair, in the published table's columns, and a row for each phase."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from trunkline.store.store import Named

ARMS = {"release": "a", "resident": "b"}
PHASES = ("initializing", "rollout", "reference_logprob", "actor_update", "weight_sync", "idle")


def _peak(arm: dict[str, Any]) -> float:
    return float(max(arm["peaks_mib"].values()))


def _pair_row(run: Named) -> dict[str, Any]:
    record, names = run
    recipe = record.recipe["a"]
    release, resident = record.result["a"], record.result["b"]
    freed, kept = release["status"] == "completed", resident["status"] == "completed"
    both = freed and kept
    # A failed arm's peak is only a lower bound, so it enters no difference.
    more_memory = _peak(resident) - _peak(release) if both else math.nan
    more_time = resident["seconds"] - release["seconds"] if both else math.nan
    return {
        "pair_id": record.identity,
        "model_family": "llama_{layers}x{width}".format(**recipe["model"]),
        "algorithm": recipe["kind"],
        "dataset": recipe["task"]["builtin"],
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


def _phase_rows(run: Named) -> Iterable[dict[str, Any]]:
    record, names = run
    for name, key in ARMS.items():
        arm, recipe = record.result[key], record.recipe[key]
        failed = "initializing_oom" if arm["status"] == "rollout_init_memory" else arm["status"]
        for phase, peak in arm["peaks_mib"].items():
            yield {
                "pair_id": record.identity,
                "source_config_id": names["configuration"],
                "training_seed": recipe["seed"],
                "arm": name,
                "phase": phase,
                "peak_mib": peak,
                "ran_out": failed == f"{phase}_oom",
                "cap_mib": recipe["cap_mib"],
            }


def oom_tables(runs: Iterable[Named]) -> dict[str, pd.DataFrame]:
    pairs = list(runs)
    return {
        "oom_pairs": pd.DataFrame(map(_pair_row, pairs)),
        "oom_phases": pd.DataFrame(row for pair in pairs for row in _phase_rows(pair)),
    }
