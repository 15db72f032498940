"""Manifests: for each part of the results, all that its files are made from.

A part is up to date only if its manifest is unchanged, the store has all its runs, and none of its
files has been edited. The test rests on content, so it holds whatever has become of time stamps
and of `.snakemake/`.
"""

import functools
import json
from pathlib import Path
from typing import Any, TypedDict

from trunkline.base import assets
from trunkline.base.written import is_as_written, is_noted
from trunkline.launch.outputs import LOOK, SUMMARY, Outputs
from trunkline.plan.kind import Kind, Stored
from trunkline.plan.section import Section
from trunkline.spec.base import digest
from trunkline.store.entries import file_digest
from trunkline.store.store import Header, Named, Store
from trunkline.studies.kinds import kind_of
from trunkline.studies.planner import Plan


class StoreStamp(TypedDict):
    path: str
    # With the store's id and generation. None until the store is created.
    header: Header | None


class KindManifest(TypedDict):
    code: str
    # None for a kind that reads no runs.
    store: StoreStamp | None
    # Each row's identity, with the study's names for it.
    runs: list[dict[str, Any]]
    decisions: list[dict[str, Any]]
    predictions: dict[str, list[Any]]
    inputs: dict[str, list[Any]]
    # The `runs` of the sections that it follows.
    followed: dict[str, list[dict[str, Any]]]


class SummaryManifest(TypedDict):
    code: str
    name: str
    # The digest of each section's manifest.
    sections: dict[str, str]
    store: str
    identities: dict[str, list[str]]
    demonstration: bool
    published: bool


class LookManifest(TypedDict):
    options: dict[str, Any]


Manifests = dict[str, KindManifest | SummaryManifest | LookManifest]


@functools.cache
def _code() -> str:
    """Digest the whole package, since a list of the files that count would go stale."""
    return digest(sorted(map(file_digest, assets.PACKAGE.rglob("*.py"))))


def _rows(section: Section) -> list[dict[str, Any]]:
    return [{"identity": identity, **names} for identity, names in section.rows]


def _kind_manifest(plan: Plan, kind: Kind, store: StoreStamp) -> KindManifest:
    section = plan.parts[kind.name]
    followed = plan.followed_by(kind.name)
    read = (kind.name, *kind.also_reads, *followed)
    return KindManifest(
        code=_code(),
        store=store if kind.reads_runs else None,
        runs=_rows(section),
        decisions=section.decisions,
        predictions=section.predictions,
        inputs={name: plan.parts[name].inputs if name in plan.parts else [] for name in read},
        followed={name: _rows(plan.parts[name]) for name in followed},
    )


def _name(plan: Plan) -> str:
    """Name a study after its last file, or after its project if the file has the usual name."""
    stem = Path(plan.context.study_file.rpartition(", ")[2]).stem
    return Path.cwd().name if stem in ("config", "study") else stem


def manifests(plan: Plan) -> Manifests:
    """Make the manifest that each part of a plan's results should have."""
    store = StoreStamp(path=str(plan.store.root), header=plan.store.header())
    parts: Manifests = {name: _kind_manifest(plan, kind_of(name), store) for name in plan.parts}
    parts[SUMMARY] = SummaryManifest(
        code=_code(),
        name=_name(plan),
        sections={kind.name: digest(parts[kind.name]) for kind in plan.summarized},
        store=store["path"],
        identities={
            name: [run.identity for run in section.runs] for name, section in plan.sections.items()
        },
        demonstration=plan.study.demonstration,
        published=plan.study.published,
    )
    parts[LOOK] = LookManifest(options=plan.study.figures.model_dump(mode="json"))
    return parts


def read_stored(path: Path) -> Stored:
    """Read what a kind's manifest lists from the store."""
    manifest: KindManifest = json.loads(path.read_text())
    if manifest["store"] is None:
        return Stored(inputs=manifest["inputs"])
    store = Store(Path(manifest["store"]["path"]))

    def named(rows: list[dict[str, Any]]) -> list[Named]:
        return [(store.read(names["identity"]), names) for names in rows]

    followed = {name: named(rows) for name, rows in manifest["followed"].items()}
    runs = named(manifest["runs"])
    return Stored(
        store, runs, manifest["decisions"], manifest["inputs"], followed, manifest["predictions"]
    )


def read_summary(path: Path) -> SummaryManifest:
    return json.loads(path.read_text())


def outdated_parts(plan: Plan, parts: Manifests) -> set[str]:
    """Find the parts whose files have to be made again."""
    outputs = Outputs.of(plan.study.results_path, plan.parts)
    busy = {name for name, part in plan.parts.items() if not part.is_finished or plan.checks(name)}
    outdated = {name for name in plan.parts if busy.intersection(plan.read_by(name))}
    outdated |= {part for part in parts if _read(outputs.manifest(part)) != parts[part]}
    outdated |= {part for part in parts if part != LOOK and edited_files(outputs, part)}
    if any(part in plan.parts and not kind_of(part).stands_alone for part in outdated):
        outdated.add(SUMMARY)
    return outdated


def edited_files(outputs: Outputs, part: str) -> list[Path]:
    ours = filter(is_noted, outputs.of_part(part))
    return [path for path in ours if path.exists() and not is_as_written(path)]


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None
