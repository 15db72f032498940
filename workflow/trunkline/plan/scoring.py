"""The jobs that score a section's runs, and those that check its evaluations before it trains.

A `Scorer` gives each planned run one job for all the evaluations that the store lacks. Scoring
reads stored weights, so a run that has lost them goes without the score unless it is trained again.
A check looks for an evaluation's items in a training corpus, and an overlap becomes a warning.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.evaluations import PlannedEvaluation, planned_evaluations
from trunkline.plan.functions import ModelCode, snapshot_of
from trunkline.plan.section import Run, Scoring, Section
from trunkline.spec.base import digest
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import Snapshot
from trunkline.spec.recipes import HubSource, Recipe, TrainedTokenizer
from trunkline.spec.scoring_jobs import CheckJob, Scored, ScoringJob
from trunkline.store.evaluations import (
    has_evaluation,
    known_overlap,
    lacks_weights_for,
    overlap_words,
)
from trunkline.store.store import Store

MOST_SCORES = 200_000


def refuse_too_many_scores(context: Context, runs: int) -> None:
    count = len(context.study.named_evaluations)
    if count * runs > MOST_SCORES:
        raise InputError(
            f"{context.place('evaluations')}: {count:,} evaluations of {runs:,} runs are "
            f"{count * runs:,} scores, and the limit is {MOST_SCORES:,}"
        )


class PlannedCheck(TypedDict):
    """One evaluation against one corpus, as a section lists it among its `inputs`."""

    evaluation: str
    corpus: str
    identity: str


def overlap_warnings(store: Store, checks: list[PlannedCheck]) -> dict[tuple[str, str], str]:
    """Describe each known overlap of an evaluation with a corpus, once for all tokenizers."""
    found = {}
    for check in checks:
        overlap = known_overlap(store, check["identity"])
        if overlap and overlap["found"]:
            found[check["evaluation"], check["corpus"]] = overlap_words(overlap, check["corpus"])
    return found


def overlap_advice(store: Store, section: Section) -> Iterator[str]:
    """Repeat the overlaps when a section is finished, since a cluster's jobs only log them."""
    for (evaluation, _), words in overlap_warnings(store, section.inputs).items():
        yield f"warning: evaluations.{evaluation}: {words}"


class Scorer:
    """Plans the evaluations of one section.

    `tokenizer` is the study's for runs on token files, and `chosen` has each evaluation and
    metric that picks the winners.
    """

    def __init__(
        self,
        context: Context,
        tokenizer: HubSource | None = None,
        chosen: Iterable[Sequence[str]] = (),
    ) -> None:
        self.context, self.store, self.tokenizer = context, context.store, tokenizer
        self._chosen = list(chosen)
        self.evaluations = planned_evaluations(context)
        self._snapshots: dict[Hashable, Snapshot] = {}

    @property
    def items(self) -> dict[str, DataJob]:
        """The jobs that store the evaluations' items, by identity."""
        jobs = (evaluation.items for evaluation in self.evaluations.values())
        return {job.identity: job for job in jobs if job}

    def scored(self, name: str, run: str, of: Recipe) -> Scored:
        """Plan an evaluation of one run. `of` is its recipe, or that of its data."""
        scored = self.evaluations[name].scored
        needs_ours = not of.has_a_tokenizer and scored.recipe.metric != "tokens"
        changes: dict[str, Any] = {"run": run, "tokenizer": self.tokenizer if needs_ours else None}
        if getattr(of, "trainer", None) and scored.recipe.metric != "tokens":
            changes["reads_its_saved_tokenizer"] = True
        recipe = scored.recipe.model_copy(update=changes)
        chosen = [metric for evaluation, metric in self._chosen if evaluation == name]
        return scored.model_copy(update={"recipe": recipe, "chosen_metrics": chosen})

    def _snapshot(self, name: str | None, model: ModelCode | None) -> Snapshot | None:
        """Snapshot the code of a user's model, with that of this evaluation if it is a function."""
        own = self.evaluations[name].code if name else None
        codes = [code for code in (*(model.codes if model else ()), own) if code]
        if not codes:
            return None
        key = tuple(map(id, codes))
        if key not in self._snapshots:
            keys, sources, ignored = "horizon", [], model.ignored if model else []
            if name:
                spec = self.evaluations[name].spec
                keys, sources = f"evaluations.{name}", spec.sources or []
                ignored = ignored + (spec.ignored or [])
            self._snapshots[key] = snapshot_of(codes, self.context.place(keys), sources, ignored)
        return self._snapshots[key]

    def _job(self, run: Run, wanted: list[Scored], model: ModelCode | None) -> ScoringJob:
        job, evaluations = run.job, []
        for scored in wanted:
            if model and (scored.recipe.generating or scored.recipe.prompting):
                raise InputError(
                    f"{scored.place}: it needs a Transformers model, and some runs train a model "
                    'of your own. Score those with a "function".'
                )
            # Each function has a snapshot of its own, so that it sees only its own files.
            own = self._snapshot(scored.name, model) if self.evaluations[scored.name].code else None
            evaluations.append(scored.model_copy(update={"snapshot": own}) if own else scored)
        is_temporary = not run.cached and job.keep.weights == "none"
        return ScoringJob(
            store=job.store,
            label=f"score {', '.join(scored.name for scored in wanted)} on {job.label}",
            place=job.place,
            run=run.identity,
            evaluations=evaluations,
            threads=job.threads,
            hardware=job.hardware,
            mfu=job.mfu,
            snapshot=self._snapshot(None, model),
            allowance=job.allowance,
            drops_weights_after=[s.recipe.identity for s in wanted] if is_temporary else [],
            **job.for_scoring,
        )

    def with_trials(self, run: Run, model: ModelCode | None = None) -> Run:
        """Make a run try the study's evaluation functions on an untrained model first."""
        specs = {name: evaluation.spec for name, evaluation in self.evaluations.items()}
        names = {name for name, spec in specs.items() if spec.function and spec.try_first}
        # An earlier stage has called them on the model that this one starts from.
        if run.cached or not names or run.job.recipe.made_from:
            return run
        trials, tried = [], [scored for scored in self._all_scored(run) if scored.name in names]
        for job in self._job(run, tried, model).parts:
            label = f"try {job.evaluations[0].name} on an untrained model"
            trials.append(job.model_copy(update={"is_a_first_try": True, "label": label}))
        return replace(run, job=run.job.model_copy(update={"trials": trials}))

    def _all_scored(self, run: Run) -> list[Scored]:
        return [self.scored(name, run.identity, run.job.recipe) for name in self.evaluations]

    def _is_scored(self, run: Run) -> bool:
        """Say whether a run gets scores. One that pruning stops needs them only to be ranked."""
        return bool(self.evaluations) and (bool(self._chosen) or not run.job.is_stopped)

    def if_retrained(self, run: Run) -> Run:
        """Mark a stored run for training again, if it lacks both an evaluation and its weights."""
        if not (run.cached and self._is_scored(run)):
            return run
        identities = [scored.recipe.identity for scored in self._all_scored(run)]
        if not lacks_weights_for(self.store, run.identity, identities):
            return run
        return replace(run, cached=False, job=run.job.model_copy(update={"again_for": identities}))

    def with_scoring(self, run: Run, model: ModelCode | None = None) -> Run:
        """Add to a run the jobs for the evaluations that it lacks. None of those trains."""
        if not self._is_scored(run):
            return self.with_trials(run, model)
        job, store = run.job, self.store
        wanted = self._all_scored(run)
        identities: dict[str, str | None] = {each.name: each.recipe.identity for each in wanted}
        if run.cached:
            wanted = [
                s for s in wanted if not has_evaluation(store, run.identity, s.recipe.identity)
            ]
            if wanted and store.read(run.identity).result["status"] != "completed":
                wanted = []
            if wanted and not store.weights_path(run.identity).is_dir():
                identities |= dict.fromkeys(scored.name for scored in wanted)
                wanted = []
        scoring = Scoring(identities, [self._job(run, wanted, model)] if wanted else [])
        if not run.cached and job.keep.weights == "none":
            job = job.model_copy(update={"keep": job.keep.model_copy(update={"weights": "all"})})
        return self.with_trials(replace(run, job=job, scoring=scoring), model)

    def with_base(self, run: Run, base: str, name: str) -> Run:
        """Add the evaluations of the model that a run starts from, to show what it forgot.

        That model is scored under the identity `base`, and the study calls it `name`.
        """
        scored = [self.scored(each, base, run.job.recipe) for each in self.evaluations]
        wanted = [s for s in scored if not has_evaluation(self.store, base, s.recipe.identity)]
        named = run.job.model_copy(update={"label": f"{name}, before any training"})
        before = replace(run, identity=base, job=named, cached=True)
        jobs = [self._job(before, wanted, None)] if wanted else []
        marked = [job.model_copy(update={"scores_the_base": True}) for job in jobs]
        identities = {base: {each.name: each.recipe.identity for each in scored}}
        scoring = replace(run.scoring, jobs=run.scoring.jobs + marked, base_scores=identities)
        return replace(run, scoring=scoring)

    def _refuse_misfit(self, evaluation: PlannedEvaluation, data: DataJob) -> None:
        """Refuse an evaluation that a run on this data could not read."""
        spec, place = evaluation.spec, evaluation.scored.place
        if spec.tokens and data.vocab_size not in (None, spec.vocab_size):
            raise InputError(
                f"{place}: its tokens have a vocabulary of {spec.vocab_size:,}, and some runs have "
                f"one of {data.vocab_size:,}. Give its text instead."
            )
        if spec.tokens and isinstance(data.recipe.tokenizer, TrainedTokenizer):
            raise InputError(
                f"{place}: the runs' tokenizer is made by this study, so these tokens cannot be "
                "its own. Give the evaluation's text instead."
            )
        if not (spec.tokens or spec.function or data.recipe.tokenizer or self.tokenizer):
            raise InputError(
                f"{place}: the runs read token files, so name the tokenizer that made those, as in "
                '"tokenizer: {hub: NAME, vocab_size: N}", or give this evaluation "tokens"'
            )

    def checks(
        self, corpora: Mapping[str, tuple[str, DataJob]], context: int | None
    ) -> tuple[list[PlannedCheck], list[CheckJob]]:
        """List each check of an evaluation against a corpus, and plan jobs for the missing ones.

        `corpora` has the name and the job of each, and `context` is the shortest of any model.
        """
        planned, jobs = [], []
        for corpus, data in corpora.values():
            unknown = {}
            for name, evaluation in self.evaluations.items():
                self._refuse_misfit(evaluation, data)
                if evaluation.spec.function or evaluation.spec.harness:
                    continue
                scored = self.scored(name, "", data.recipe)
                extent = data.demand.prepare if data.demand else None
                identity = digest([scored.recipe.identity, data.identity, extent, context])
                planned.append(PlannedCheck(evaluation=name, corpus=corpus, identity=identity))
                if known_overlap(self.store, identity) is None:
                    unknown[identity] = scored
            if unknown:
                jobs.append(
                    CheckJob(
                        store=self.store.root,
                        label=f"look for the evaluations in {corpus}",
                        place=data.place,
                        corpus=corpus,
                        data=data,
                        evaluations=unknown,
                        context=context,
                    )
                )
        return planned, jobs

    def warnings(
        self, corpora: Mapping[str, tuple[str, DataJob]], checks: list[PlannedCheck]
    ) -> list[str]:
        """Warn of overlaps that earlier checks have found, or else of files that both name."""
        found = overlap_warnings(self.store, checks)
        for name, evaluation in self.evaluations.items():
            items = evaluation.items
            if items is None or items.folder or evaluation.spec.corpus:
                continue
            for corpus, data in corpora.values():
                trained = {(file.format, file.sha256) for file in data.files}
                shared = [file for file in items.files if (file.format, file.sha256) in trained]
                if shared:
                    words = f'"{shared[0].path.name}" is also in the training data of {corpus}'
                    found.setdefault((name, corpus), words)
        places = {name: evaluation.scored.place for name, evaluation in self.evaluations.items()}
        return [f"{places[name]}: {words}" for (name, _), words in found.items()]
