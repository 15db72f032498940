"""What the rules ask of a plan during one start of Snakemake.

Each launch has a folder of its own for job files and receipts. So a receipt is never left over from
another store or a dropped run, and a study that is edited cannot reach jobs that already wait.
Rules ask for receipts only of runs that the store lacks: nothing that Snakemake decides, with
`--forceall` or without, can retrain or delete a finished run.
"""

import atexit
import contextlib
import functools
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trunkline.base.cards import visible_cards
from trunkline.base.errors import InfrastructureError, InputError, TrunklineError
from trunkline.base.folders import OWN, RESULTS, WORK
from trunkline.base.written import is_noted
from trunkline.launch.manifests import Manifests, edited_files, manifests, outdated_parts
from trunkline.launch.outdated import Outdated
from trunkline.launch.outputs import LOOK, SUMMARY, SUMMARY_PAGE, Outputs
from trunkline.plan.kind import STAGES, stage_of_part
from trunkline.plan.section import Run, chains, scoring_bundles
from trunkline.spec.jobs import Job, write_job
from trunkline.spec.options import Keep
from trunkline.spec.scoring_jobs import CheckJob
from trunkline.store.entries import write_json
from trunkline.store.roots import launch_lock
from trunkline.studies.garbage import leave_root
from trunkline.studies.kinds import KINDS, kind_of
from trunkline.studies.planner import Plan

LAUNCHES = WORK / "launches"
ALONE = {name for name, kind in KINDS.items() if kind.stands_alone}


@dataclass(frozen=True)
class JobSequence:
    """What one process does in turn: train a trunk's runs and score them, or only score some."""

    runs: list[Run]
    # The data and the checks that it waits for.
    needs: list[str]

    @property
    def jobs(self) -> list[Job]:
        return [job for run in self.runs for job in run.jobs]

    @property
    def identity(self) -> str:
        return self.runs[0].jobs[0].identity

    @property
    def receipt(self) -> str:
        return f"{self.identity}.{'scored' if self.runs[0].cached else 'stored'}"


def _sequences(plan: Plan, part: str) -> Iterator[JobSequence]:
    section = plan.parts[part]
    for chain in chains(section.missing):
        yield JobSequence(chain, [key for run in chain for key in run.needs] + plan.checks(part))
    for runs in scoring_bundles(section.to_score):
        yield JobSequence(runs, [key for run in runs for key in run.needs])


class HeadLaunch:
    """A launch that trains on this machine."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.root = plan, plan.context.root
        self._held = contextlib.ExitStack()
        # The section of each job that trains or scores.
        self._sections: dict[str, str] = {}
        self.outputs = Outputs.of(plan.study.results_path, plan.parts)
        self._marked = Outdated(self.outputs.root)
        self.folder = LAUNCHES / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self.jobs: dict[str, Job] = dict(plan.to_prepare)
        # What each process does in turn, by the identity of its first job.
        self.sequences: dict[str, JobSequence] = {}
        for name in plan.sections:
            self._take_runs(name)
        # The parts of the results that Snakemake has asked for.
        self.asked: set[str] = set()
        # The receipts of each round of pruning that has been reached.
        self._rounds: list[list[Path]] = []
        # The parts whose manifests list runs that a later round will choose.
        self._open_ended = {
            name for name in plan.parts if set(plan.read_by(name)) & {*plan.undecided}
        }
        if plan.undecided:
            self._open_ended.add(SUMMARY)
        self._written: set[str] = set()
        self._rounds_over = 0
        parts = manifests(plan)
        self.outdated = outdated_parts(plan, parts)
        atexit.register(shutil.rmtree, self.folder.absolute(), ignore_errors=True)
        self._propose(parts)
        for part in {*self.outdated, LOOK}:
            # Snakemake compares time stamps, and this one may lie in the future. It ignores zero.
            with contextlib.suppress(FileNotFoundError):
                os.utime(self.outputs.manifest(part), (1, 1))

    def _propose(self, parts: Manifests) -> None:
        for part, manifest in parts.items():
            write_json(self.folder / f"{part}.json", manifest, indent=None)

    def _take_runs(self, part: str) -> None:
        for sequence in _sequences(self.plan, part):
            # Two stages can have a run in common, and only one of them a base to score after it.
            other = self.sequences.get(sequence.identity, sequence)
            self.sequences[sequence.identity] = max(sequence, other, key=lambda s: len(s.jobs))
            self.jobs |= {job.identity: job for job in sequence.jobs}
            self._sections |= {job.identity: part for job in sequence.jobs}

    @functools.cached_property
    def _cards(self) -> int:
        return max(1, len(visible_cards()))

    def threads(self, identity: str, cores: int) -> int:
        """Count the cores that a job takes. With all of them, it has the machine to itself."""
        job = self.jobs[identity]
        if not job.SHARES_THE_MACHINE:
            return cores
        if job.device == "cpu":
            return job.devices
        # Each card's share of them, so that Snakemake starts a job for every card.
        return max(1, cores // self._cards) * job.ranks

    def targets(self) -> list[Path]:
        """List every file of the study's results."""
        study, files = self.plan.study, []
        for kind in study.kinds:
            files += self.outputs.of_kind(kind, kind.figures_for(study))
        if self.plan.summarized:
            files += self.outputs.of_part(SUMMARY)
        return files

    def _prepared(self, identities: Iterable[str]) -> list[Path]:
        """List the receipts of whichever of these data and checks the store lacks."""
        jobs = {key: self.plan.to_prepare[key] for key in identities if key in self.plan.to_prepare}
        return [
            self.folder / f"{key}.{'checked' if isinstance(job, CheckJob) else 'prepared'}"
            for key, job in jobs.items()
        ]

    def prerequisites(self, identity: str) -> list[Path]:
        """List the receipts that a sequence of jobs, or a check, waits for."""
        sequence = self.sequences.get(identity)
        return self._prepared(sequence.needs if sequence else self.jobs[identity].uses)

    def job_files(self, identity: str) -> list[str]:
        return [f"{self.folder}/{job.identity}.json" for job in self.sequences[identity].jobs]

    def runs_label(self, identity: str) -> str:
        return ", then ".join(run.job.label for run in self.sequences[identity].runs)

    def receipts(self, part: str) -> list[Path]:
        """List the receipts of all that a part's tables wait for."""
        self._require(part)
        return [path for name in self.plan.read_by(part) for path in self._own_receipts(name)]

    def _own_receipts(self, part: str) -> list[Path]:
        sequences = (self.folder / sequence.receipt for sequence in _sequences(self.plan, part))
        return [*sequences, *self._prepared(self.plan.checks(part))]

    def is_open_ended(self, part: str) -> bool:
        """Say whether a part depends on rounds yet to come, and so has to wait for `settle`."""
        return part in self._open_ended

    def settle(self, wait_for: Callable[[int], object]) -> None:
        """Take the plan through its rounds. `wait_for` raises unless that round is over."""
        while not self.plan.decided:
            undecided = self.plan.undecided
            awaited = sorted(self.plan.with_earlier_stages(undecided))
            if len(self._rounds) == self._rounds_over:
                self._rounds.append([path for name in awaited for path in self.receipts(name)])
            wait_for(self._rounds_over)
            if self._rounds_over and not any(self._rounds[-2:]):
                refusals = (part.refusal for part in self.plan.parts.values() if part.refusal)
                stuck = f'{self.plan.origin}: "{undecided[0]}" waits for runs that nothing trains'
                raise InputError(next(refusals, stuck))
            self._rounds_over += 1
            runs = (run for name in awaited for run in self.plan.parts[name].runs)
            have_run = {job.identity for run in runs for job in run.jobs}
            self.plan = self.plan.advanced()
            for name in undecided:
                self._refuse_lost(name, have_run)
                self._take_round(name)
            self._write_jobs()

    def _refuse_lost(self, section: str, have_run: set[str]) -> None:
        for job in (job for run in self.plan.parts[section].runs for job in run.jobs):
            if job.identity in have_run:
                raise InfrastructureError(
                    f"{job.place}: {job.label} has run, and is not in the store. "
                    "Start the workflow again."
                )

    def _take_round(self, section: str) -> None:
        """Add the runs that a section asks for in its new round."""
        self._take_runs(section)

    def round_receipts(self, number: int) -> list[Path]:
        return self._rounds[number]

    def outlook(self) -> Iterator[str]:
        """Yield the plan's warnings, and a line on the runs that later rounds will add."""
        yield from (f"warning: {words}" for words in self.plan.warnings())
        for name in self.plan.undecided:
            section = self.plan.parts[name]
            cost = section.cost()
            first = (
                f"The sweep's next round has {len(section.missing):,} runs, whose results choose "
                "the rest."
            )
            if section.waits:
                earlier = '" and "'.join(map(stage_of_part, section.starts_from))
                first = f'"{stage_of_part(name)}" waits for the winner of "{earlier}".'
            yield (
                f"{first} In all, at most {cost['runs'] - cost['cached']:,} runs and "
                f"{cost['tokens_to_train']:,} tokens are left to train. `trunkline plan` says what "
                "to expect."
            )

    def advice(self) -> Iterator[str]:
        """Yield what the parts that were asked for have to say when they are finished."""
        for name, section in self.plan.parts.items():
            advice = kind_of(name).advice
            if advice and name in self.asked:
                yield from advice(self.plan.store, section)
        if SUMMARY in self.asked:
            yield f"The answer and the figures are in {self.outputs.root / SUMMARY_PAGE}"

    def proposal(self, part: str) -> Path:
        """Note that a part is asked for, and give the file with its proposed manifest."""
        self._require(part)
        self.asked.update(self.plan.read_by(part) if part in self.plan.parts else [part])
        return self.folder / f"{part}.json"

    def _require(self, part: str) -> None:
        if part in self.outputs.kinds and part not in self.plan.parts:
            raise InputError(f'{self.plan.origin}: this target needs the "{part}" section')

    @functools.cached_property
    def to_remake(self) -> list[Path]:
        """The results that are outdated, now or since an earlier launch."""
        return [
            path for part in self.outdated for path in self.outputs.of_part(part)
        ] + self._marked.listed()

    def _refuse_others_files(self, written: Collection[Path]) -> None:
        """Refuse to write over a file that is not ours. Earlier versions kept fewer notes."""
        root, known = self.outputs.root, (*self.outputs.kinds, SUMMARY)
        parts = (part for part in known if self.outputs.manifest(part).exists())
        earlier = {path for part in parts for path in self.outputs.of_part(part)}
        earlier.update(self._marked.listed())
        if (root / OWN).is_dir():
            earlier.update(path for path in written if path.suffix == ".log")
        others = [p for p in written if p.exists() and not (is_noted(p) or p in earlier)]
        if others and root != RESULTS:
            raise InputError(
                f"{self.plan.origin}: results: the study would replace these files, which it did "
                f"not write: {', '.join(map(str, sorted(others)))}. Move them, or name "
                'another "results".'
            )

    def begin(self, written: Collection[Path]) -> None:
        """Write the job files and mark outdated results, once Snakemake holds its lock.

        `written` has the files that the rules are about to write.
        """
        root = self.outputs.root
        of_parts = {path for part in self.asked for path in self.outputs.of_part(part)}
        logs = [path for path in written if path.suffix == ".log" and path.is_relative_to(root)]
        # Under pruning, the rules that come after a round are not known yet.
        results = of_parts.intersection([*written, *self.targets()])
        self._refuse_others_files([*results, *logs])
        parts = self.outdated & ALONE & self.asked
        if self.asked - ALONE:
            self._write_jobs()
            # While this is held, `gc` does not put an edited study in the place of this one.
            self._held.enter_context(self.plan.store.shared_lock(launch_lock(self.root)))
            absent = set(self.outputs.kinds) - set(self.plan.parts)
            parts |= absent | (self.outdated - ALONE)
        (root / OWN).mkdir(parents=True, exist_ok=True)
        replaced = {path for part in parts for path in self.outputs.of_part(part)}
        edited = (path for part in parts for path in edited_files(self.outputs, part))
        self._marked.keep_edits([*edited, *results.intersection([*written, *replaced])])
        # What another study left must not pass for this one's, even if this launch then fails.
        self._marked.mark(replaced)
        for part in parts:
            self.outputs.manifest(part).unlink(missing_ok=True)

    def end(self) -> Iterator[str]:
        """Settle the outdated results, and say if any are left."""
        self._held.close()
        if self._written and self.plan.study.keep != Keep():
            # Update the root: what `keep` drops can be given up only now that the jobs have run.
            with contextlib.suppress(TrunklineError):
                leave_root(self.plan.advanced(self.plan.sections))
        self._marked.settle()
        parts = {*self.outputs.kinds, SUMMARY} - ALONE
        of_the_study = [path for part in parts for path in self.outputs.of_part(part)]
        of_stages = self.outputs.root / STAGES
        of_the_study += (path for path in self._marked.listed() if path.is_relative_to(of_stages))
        self._marked.remove_superseded(self.targets(), of_the_study)
        left = self._marked.listed()
        if left:
            yield f"{len(left)} files of earlier results are outdated: see {self._marked.notice}"

    def _write_jobs(self) -> None:
        """Refuse a plan that cannot run, record the study's root, and write the new job files."""
        if self.plan.unpinned:
            raise InputError(
                f"{self.plan.origin}: cannot run until {', '.join(sorted(self.plan.unpinned))} is "
                'pinned. Run `trunkline plan` where the Hub can be reached, or give a "revision".'
            )
        shortage = self.plan.shortage(self.asked)
        if shortage:
            raise InputError(shortage)
        self.plan.refuse_misfits(self.asked)
        waiting = (name for name in self.asked if name in self.plan.undecided)
        awaited = self.plan.with_earlier_stages(waiting)
        for name, section in self.plan.parts.items():
            if section.refusal and name in self.asked | awaited:
                raise InputError(section.refusal)
            if section.budget and name in self.asked | awaited:
                section.budget.check(section)
        self.plan.store.create()
        leave_root(self.plan)
        self._propose(manifests(self.plan))  # A new store has an id only now.
        for identity in self.jobs.keys() - self._written:
            named = {"root": self.root, "section": self._sections.get(identity, "")}
            write_job(
                self.folder / f"{identity}.json", self.jobs[identity].model_copy(update=named)
            )
            self._written.add(identity)
