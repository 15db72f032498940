"""Planning and preparing a benchmark's study, in the working directory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.spec.jobs import write_job
from trunkline.spec.load import overlay, read_yaml
from trunkline.studies.planner import Plan, make_plan, read_study
from trunkline.worker.runner import run_job


def prepared(study: Mapping[str, Any]) -> Plan:
    Path("study.yaml").write_text(json.dumps(study))
    plan = make_plan(*read_study([Path("study.yaml")], {}))
    for job in plan.to_prepare.values():
        write_job(Path("data.json"), job)
        run_job(Path("data.json"))
    return plan


def default_sweep(**changes: Any) -> dict[str, Any]:
    return {"horizon": overlay(read_yaml(assets.DEFAULT_STUDY)["horizon"], changes)}


def published_sweep(**changes: Any) -> dict[str, Any]:
    """The published sweep on random tokens, whose frequencies follow Zipf's law as C4's do."""
    if not Path("tokens.npy").exists():
        import numpy as np

        shares = 1 / np.arange(1, 32_001)
        tokens = np.random.default_rng(0).choice(32_000, size=2**22, p=shares / shares.sum())
        np.save("tokens.npy", tokens.astype("uint16"))
    sweep = read_yaml(assets.ROOT / "config/full.yaml")["horizon"]
    del sweep["tokenizer"]
    data = {"tokens": "tokens.npy", "vocab_size": 32_000, "allow_repeats": True}
    return {"horizon": overlay(sweep, {"data": data, "prune": "none"} | changes)}
