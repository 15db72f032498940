"""An oom study's tables: pairs in the published columns, arms, phases, and both searches.

Each stored pair or search gives rows to several of these. The table of pairs has the columns of the
published one, so that one analysis serves both. `published_as` names the published configuration
whose settings an arm has, so that the two outcomes can be compared.
"""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.base import assets
from trunkline.plan.kind import Stored
from trunkline.report.findings import findings_table, pair_findings
from trunkline.report.health import Finding
from trunkline.spec.base import leaves
from trunkline.spec.parts import GrpoSettings
from trunkline.store.store import Named
from trunkline.tables.csvfile import read_table
from trunkline.trial import headroom

# Telling whether an arm has the settings of one of the published OOM configurations.

MODELS = {"qwen25_1p5b": "Qwen/Qwen2.5-1.5B-Instruct", "qwen25_3b": "Qwen/Qwen2.5-3B-Instruct"}
DATASETS = {"gsm8k": "openai/gsm8k", "math": "DigitalLearningGmbH/MATH-lighteval"}
# By their place among the fields of a `source_config_id`.
NUMBERS = {
    3: "world_size",
    4: "samples",
    5: "prompt_length",
    6: "response_length",
    7: "prompts",
    9: "actor_micro_batch",
    10: "old_micro_batch",
    11: "reference_micro_batch",
    12: "engine_fraction",
    21: "max_sequences",
}
SWITCHES = {13: "param_offload", 14: "optimizer_offload"}
SHARED = {
    "steps": 1,
    "lora.rank": 64,
    "lora.alpha": 32,
    "optimizer.lr": 3e-6,
    "kl": 0.001,
    "gradient_checkpointing": True,
    "precision": "bf16",
    "device": "cuda",
}
# What a 40 GB card leaves to the allocator.
CAP_MIB = range(37 * 1024, 40 * 1024 + 1)


def settings_of(source_config_id: str) -> dict[str, Any]:
    """Parse a published `source_config_id` into the fields of a recipe."""
    fields = source_config_id.split("|")
    found: dict[str, Any] = {name: fields[at] == "True" for at, name in SWITCHES.items()}
    found |= {name: float(re.sub("[a-z]", "", fields[at])) for at, name in NUMBERS.items()}
    return found | {"model.hub": MODELS[fields[1]], "task.corpus.hub": DATASETS[fields[2]]}


@functools.cache
def _published() -> dict[str, dict[str, Any]]:
    names = read_table(assets.PUBLISHED / "oom_pairs.csv")["source_config_id"]
    return {name: settings_of(name) | SHARED for name in names}


def published_as(recipe: dict[str, Any]) -> str:
    """Find the published `source_config_id` that has an arm's settings, or else return ""."""
    defaults = {name: field.default for name, field in GrpoSettings.model_fields.items()}
    settings = defaults | leaves(recipe)
    if settings["cap_mib"] not in CAP_MIB or settings["full_length"]:
        return ""
    for name, wanted in _published().items():
        if all(settings.get(key) == value for key, value in wanted.items()):
            return name
    return ""


# The tables.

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
