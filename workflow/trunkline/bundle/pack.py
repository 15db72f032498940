"""Packing a study with the records of its runs into a zip file, from which it can be redrawn.

`Contents` gathers the study, its code and the records, without weights or corpora, and with this
machine's paths and secrets replaced. `write_bundle` refuses files that would still give something
away. It also plans the study in an unpacked copy, to see that it finds all its runs there.
"""

import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.base.errors import InputError
from trunkline.base.folders import RESULTS
from trunkline.base.written import replacing
from trunkline.bundle.privacy import Privacy, Relocation
from trunkline.bundle.withheld import Withheld
from trunkline.inputs.code import OUTSIDE, CodeFile
from trunkline.inputs.known import BUNDLE, key_of
from trunkline.inputs.variables import PROGRAMS
from trunkline.plan.context import LOCK_FILE
from trunkline.plan.evaluations import planned_evaluations
from trunkline.spec.base import noting_digests
from trunkline.spec.load import dump_yaml
from trunkline.store.entries import CHECKSUMS, check_entry
from trunkline.store.evaluations import SAMPLES_FILE, check_path, evaluation_path
from trunkline.store.store import FORMAT
from trunkline.studies.imported.plan import files_of
from trunkline.studies.planner import LOCAL_STUDY, Plan, make_plan, read_study
from trunkline.sweep import budget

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


def _is_a_program(file: CodeFile) -> bool:
    if file.content is None:
        return False
    return file.path.suffix.lower() in (".py", *PROGRAMS) or file.content.startswith(b"#!")


class Contents:
    def __init__(self, plan: Plan, content: dict[str, Any], as_is: bool) -> None:
        """`content` is what the study's files say. With `as_is`, none of that is withheld."""
        self.plan, self.store = plan, plan.store
        self._moved = Relocation()
        kept = {key: value for key, value in content.items() if key not in LOCAL_KEYS}
        is_inside = not plan.study.results_path.is_absolute()
        self._results = plan.study.results_path if is_inside else RESULTS
        if "results" in kept:
            kept["results"] = str(self._results)
        self._withheld = Withheld(kept, plan.runs[0].identity, keeps_values=as_is)
        self.study = self._withheld.of(self._moved.of_study(kept))
        self.privacy = Privacy([*self._moved.folders, self.store.root], self._withheld.secrets)

    def _in_store(self, path: Path) -> str:
        return (STORE / path.relative_to(self.store.root)).as_posix()

    def _entry(self, folder: Path) -> Files:
        """Pack a run or an evaluation, with its record made anonymous and new checksums."""
        check_entry(folder)
        # The answers stand beside their questions, which may be private.
        names = json.loads((folder / CHECKSUMS).read_text()).keys() - {SAMPLES_FILE}
        files = {name: (folder / name).read_bytes() for name in sorted(names)}
        record = self.privacy.of_record(json.loads(files[RECORD]))
        files[RECORD] = _json(record | {"recipe": self._withheld.of(record["recipe"])})
        sums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        files[CHECKSUMS] = _json(sums)
        return {self._in_store(folder / name): content for name, content in files.items()}

    def _header(self) -> bytes:
        """Make the packed store's header, with the notes on inputs and the stand-ins' aliases."""
        used = self.plan.context.known.used
        notes = {key_of(*self._moved.renamed(json.loads(key))): fact for key, fact in used.items()}
        with noting_digests() as digested:
            make_plan(self.plan.study, self.plan.origin)
        self._withheld.add_aliases(digested)
        header = {"format": FORMAT, "id": BUNDLE, "generation": 0, "inputs": {BUNDLE: notes}}
        aliases = self.store.aliases() | self._withheld.aliases
        return _json(header | {"aliases": aliases} if aliases else header)

    def _records(self) -> Files:
        files = {(STORE / "store.json").as_posix(): self._header()}
        for run in self.plan.runs:
            if run.cached:
                files |= self._entry(self.store.run_path(run.identity))
            for owner, identities in run.scores.items():
                paths = (evaluation_path(self.store, owner, key) for key in identities.values())
                for path in filter(Path.is_dir, paths):
                    files |= self._entry(path)
        planned = (check for part in self.plan.sections.values() for check in part.inputs)
        checks = (
            check_path(self.store, check["identity"]) for check in planned if "corpus" in check
        )
        return files | {self._in_store(p): p.read_bytes() for p in checks if p.is_file()}

    def _budget(self) -> Files:
        """Pack what a budget has chosen and spent, under the study's new name."""
        if not any(section.budget for section in self.plan.parts.values()):
            return {}
        allocation = budget.allocation_of(self.plan.context)
        charges = sorted(self.store.root.glob(f"ledgers/{allocation['ledger']}*/*.json"))
        files = {self._in_store(path): path.read_bytes() for path in charges}
        return files | {str(budget.FILE): _json({str(LOCAL_STUDY): allocation})}

    def _code_files(self) -> Iterator[tuple[str, CodeFile]]:
        """List the user's files that identities hold, by the names that they have there."""
        for evaluation in planned_evaluations(self.plan.context).values():
            if evaluation.code and evaluation.spec.function:
                yield from evaluation.code.files.items()
        jobs = [run.job for run in self.plan.runs]
        snapshots = {each.path: each for job in jobs for each in job.snapshots}
        # The function of `metrics` is in no run's identity, and says which values are shown.
        own = (getattr(job, "metrics_snapshot", None) for job in jobs)
        snapshots |= {each.path: each for each in own if each}
        for file in (file for snapshot in snapshots.values() for file in snapshot.files):
            yield file.name, self.plan.context.code_files.read(file.path)

    def _code(self) -> Files:
        """Pack programs as they are. Other files may hold data or secrets, and get stand-ins."""
        return {
            name: file.content or b"" if _is_a_program(file) else self._withheld.file(file)
            for name, file in self._code_files()
            if not name.startswith(OUTSIDE)
        }

    def _logs(self) -> Iterator[tuple[str, Path]]:
        """List the logs that the study imports, which its tables are read from."""
        entries = self.plan.parts["imported"].inputs if "imported" in self.plan.parts else []
        for file in files_of([Path(path) for entry in entries for path in entry["paths"]]):
            yield str(self._moved.of_file(file)), file

    def files(self) -> Files:
        """Gather every file's content, by its path in the bundle."""
        users = dict(self._logs())
        if LOCK_FILE.is_file():
            users[str(LOCK_FILE)] = LOCK_FILE
        texts = {
            "README.md": README.format(results=self._results),
            "Snakefile": assets.PROJECT_SNAKEFILE,
            PROFILE: (assets.ROOT / PROFILE).read_text(),
            str(LOCAL_STUDY): dump_yaml(self.study),
        }
        files = {name: text.encode() for name, text in texts.items()} | self._code()
        files |= {name: path.read_bytes() for name, path in users.items()}
        return files | self._budget() | self._records()


MOST_SHOWN = 5
NO_TIME = (1980, 1, 1, 0, 0, 0)


def _stored(plan: Plan) -> dict[str, bool]:
    """Map each run that the store has to whether it is fully scored too."""
    return {
        run.identity: not (run.scoring.jobs or run.scoring.lacking)
        for run in plan.runs
        if run.cached
    }


def _try_out(archive: bytes, plan: Plan) -> None:
    """Refuse a bundle in which the study would not find all the runs that it finds here."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        zipfile.ZipFile(io.BytesIO(archive)).extractall()
        try:
            there = _stored(make_plan(*read_study([], {})))
        except InputError as error:
            cause = str(error).replace(folder, "the bundle")
            raise InputError(f"{plan.origin}: its bundle could not be redrawn: {cause}") from None
    lost = {identity for identity, _ in _stored(plan).items() - there.items()}
    if lost:
        label = next(run.job.label for run in plan.runs if run.identity in lost)
        raise InputError(
            f"{plan.origin}: a bundle would not find {len(lost):,} run(s), such as {label}. Their "
            "identity holds a file outside the project, which cannot be packed."
        )


def _zipped(files: Files) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(files.items()):
            member = zipfile.ZipInfo(name, NO_TIME)
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED, 9)
    return buffer.getvalue()


def write_bundle(plan: Plan, content: dict[str, Any], path: Path, as_is: bool) -> list[str]:
    """Write the bundle of a study whose files say `content`, and return the names in it."""
    plan.refuse_stale()
    if not _stored(plan):
        raise InputError(f"{plan.origin}: no run has finished yet, so there is nothing to pack")
    contents = Contents(plan, content, as_is)
    files = contents.files()
    leaks = [*dict.fromkeys(contents.privacy.leaks(files, str(LOCAL_STUDY)))]
    if leaks and not as_is:
        listed = "".join(f"  {leak}\n" for leak in leaks[:MOST_SHOWN])
        raise InputError(
            f"{plan.origin}: nothing was written, since the bundle would give this away:\n{listed}"
            "It cannot be taken out without changing an identity or a file of yours. If the "
            "bundle's readers may see it, add --as-is."
        )
    archive = _zipped(files)
    _try_out(archive, plan)
    with replacing(path) as scratch:
        scratch.write_bytes(archive)
    return sorted(files)
