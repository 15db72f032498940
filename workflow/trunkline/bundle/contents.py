"""The files of a bundle: the study, its code, and the records of its runs."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.base.folders import RESULTS
from trunkline.bundle.privacy import Privacy
from trunkline.bundle.relocation import Relocation
from trunkline.inputs.code import OUTSIDE
from trunkline.inputs.known import BUNDLE, key_of
from trunkline.plan.context import LOCK_FILE
from trunkline.plan.evaluations import planned_evaluations
from trunkline.spec.jobs import PairJob, PretrainJob
from trunkline.spec.load import dump_yaml
from trunkline.store.entries import CHECKSUMS, check_entry
from trunkline.store.store import FORMAT
from trunkline.studies.horizon.budget import budgeting
from trunkline.studies.imported.plan import files_of
from trunkline.studies.planner import LOCAL_STUDY, Plan

STORE, RECORD, PROFILE = RESULTS / "store", "record.json", "profiles/default/config.yaml"
# These say where things lie on this machine, and change no result.
LOCAL_KEYS = ("store", "tensorboard", "trackio")
README = """\
# A Trunkline study with its records

`config/config.yaml` describes the study, and `results/store` holds the record of each of its runs.
With Trunkline installed, this makes the tables, the figures and `summary.html` under `{results}`:

    snakemake

It trains nothing, and needs no corpus, weights, GPU or network.
"""
Files = dict[str, bytes]


def _json(content: Any) -> bytes:
    return (json.dumps(content, indent=1) + "\n").encode()


class Contents:
    def __init__(self, plan: Plan, content: dict[str, Any]) -> None:
        """`content` is what the study's files say."""
        self.plan, self.store = plan, plan.store
        self._moved = Relocation()
        kept = {key: value for key, value in content.items() if key not in LOCAL_KEYS}
        is_inside = not plan.study.results_path.is_absolute()
        self._results = plan.study.results_path if is_inside else RESULTS
        if "results" in kept:
            kept["results"] = str(self._results)
        self.study = self._moved.of_study(kept)
        self.privacy = Privacy([*self._moved.folders, self.store.root])

    def _in_store(self, path: Path) -> str:
        return (STORE / path.relative_to(self.store.root)).as_posix()

    def _entry(self, folder: Path) -> Files:
        """A run or an evaluation, with new checksums for its record."""
        check_entry(folder)
        names = json.loads((folder / CHECKSUMS).read_text())
        files = {name: (folder / name).read_bytes() for name in names}
        files[RECORD] = _json(self.privacy.of_record(json.loads(files[RECORD])))
        sums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        files[CHECKSUMS] = _json(sums)
        return {self._in_store(folder / name): content for name, content in files.items()}

    def _header(self) -> bytes:
        used = self.plan.context.known.used
        notes = {key_of(*self._moved.renamed(json.loads(key))): fact for key, fact in used.items()}
        return _json({"format": FORMAT, "id": BUNDLE, "generation": 0, "inputs": {BUNDLE: notes}})

    def _records(self) -> Files:
        files = {(STORE / "store.json").as_posix(): self._header()}
        for run in self.plan.runs:
            if not run.cached:
                continue
            files |= self._entry(self.store.run_path(run.identity))
            for identity in filter(None, run.scoring.identities.values()):
                scored = self.store.evaluations_path(run.identity) / identity
                files |= self._entry(scored) if scored.is_dir() else {}
        checks = sorted(self.store.root.glob("checks/*.json"))
        return files | {self._in_store(path): path.read_bytes() for path in checks}

    def _budget(self) -> Files:
        """What a budget has chosen and spent, under the study's new name."""
        if not any(section.budget for section in self.plan.parts.values()):
            return {}
        allocation = budgeting.allocation_of(self.plan.origin)
        charges = sorted(self.store.root.glob(f"ledgers/{allocation['ledger']}/*.json"))
        files = {self._in_store(path): path.read_bytes() for path in charges}
        return files | {str(budgeting.FILE): _json({str(LOCAL_STUDY): allocation})}

    def _code(self) -> Iterator[tuple[str, Path]]:
        """The user's code, by the names that its identity has for its files."""
        for evaluation in planned_evaluations(self.plan.context).values():
            if evaluation.function:
                yield from ((name, f.path) for name, f in evaluation.function.code.files.items())
        for job in (run.job for run in self.plan.runs):
            snapshots = []
            if isinstance(job, PretrainJob) and job.snapshot:
                snapshots = [job.snapshot]
            elif isinstance(job, PairJob):
                snapshots = [command.snapshot for command in job.commands.values()]
            yield from ((f.name, f.path) for each in snapshots for f in each.files if f.copied)

    def _logs(self) -> Iterator[tuple[str, Path]]:
        """The logs that the study imports, which its tables are read from."""
        entries = self.plan.parts["imported"].inputs if "imported" in self.plan.parts else []
        for file in files_of([Path(path) for entry in entries for path in entry["paths"]]):
            yield str(self._moved.of_file(file)), file

    def files(self) -> Files:
        """Every file's content, by its path in the bundle."""
        users = {name: path for name, path in self._code() if not name.startswith(OUTSIDE)}
        users |= dict(self._logs())
        if LOCK_FILE.is_file():
            users[str(LOCK_FILE)] = LOCK_FILE
        texts = {
            "README.md": README.format(results=self._results),
            "Snakefile": assets.PROJECT_SNAKEFILE,
            PROFILE: (assets.ROOT / PROFILE).read_text(),
            str(LOCAL_STUDY): dump_yaml(self.study),
        }
        files = {name: text.encode() for name, text in texts.items()}
        files |= {name: path.read_bytes() for name, path in users.items()}
        return files | self._budget() | self._records()
