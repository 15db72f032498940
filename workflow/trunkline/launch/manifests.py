"""Manifests: for each part of the results, all that its files are made from.

A part is up to date only if its manifest is unchanged and the store has all its runs. The test
rests on content, so it holds whatever has become of time stamps and of `.snakemake/`.
"""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.base.folders import WORK
from trunkline.spec.base import digest
from trunkline.store.entries import file_digest
from trunkline.studies.planner import Plan

CURRENT = WORK / "current"


def _content(files: Iterable[Path]) -> str:
    return digest(sorted(map(file_digest, files)))


@functools.cache
def _code() -> str:
    """The digest of the whole package, since a list of the files that count would go stale."""
    return _content(assets.PACKAGE.rglob("*.py"))


def manifests(plan: Plan) -> dict[str, dict[str, Any]]:
    store = {"path": str(plan.store.root), "header": plan.store.header()}
    parts: dict[str, dict[str, Any]] = {
        name: {
            "code": _code(),
            "store": store,
            "runs": [{"identity": identity, **names} for identity, names in section.rows],
            "decisions": section.decisions,
        }
        for name, section in plan.sections.items()
    }
    if plan.imports:
        parts["imported"] = {"code": _code(), "imports": plan.imports}
        parts.get("horizon", {})["imports"] = plan.imports
    parts["summary"] = {
        "code": _code(),
        "sections": {name: digest(part) for name, part in parts.items()},
        "store": store["path"],
        "identities": {name: [r.identity for r in own.runs] for name, own in plan.sections.items()},
        "demonstration": plan.study.demonstration,
    }
    parts["published"] = {"code": _code(), "tables": _content(assets.PUBLISHED.glob("*.csv"))}
    return parts


def current_path(part: str) -> Path:
    return CURRENT / f"{part}.json"


def outdated_parts(plan: Plan, parts: dict[str, dict[str, Any]]) -> set[str]:
    incomplete = {name for name, section in plan.sections.items() if section.missing}
    changed = {part for part, manifest in parts.items() if _current(part) != manifest}
    return incomplete | changed | ({"summary"} if incomplete else set())


def _current(part: str) -> Any:
    try:
        return json.loads(current_path(part).read_text())
    except (OSError, ValueError):
        return None
