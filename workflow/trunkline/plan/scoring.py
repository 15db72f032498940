"""The jobs that score a section's runs, and those that check its evaluations before it trains."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import TypedDict

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.evaluations import PlannedEvaluation, planned_evaluations
from trunkline.plan.functions import ModelCode, snapshot_of
from trunkline.plan.section import Run, Scoring, Section
from trunkline.spec.base import digest
from trunkline.spec.files import Snapshot
from trunkline.spec.jobs import CheckJob, DataJob, FinetuneJob, PretrainJob, Scored, ScoringJob
from trunkline.spec.recipes import HubSource, TrainedTokenizer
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
    """Words for each evaluation and corpus that are known to overlap, whatever the tokenizer."""
    found = {}
    for check in checks:
        overlap = known_overlap(store, check["identity"])
        if overlap and overlap["found"]:
            found[check["evaluation"], check["corpus"]] = overlap_words(overlap, check["corpus"])
    return found


def overlap_advice(store: Store, section: Section) -> Iterator[str]:
    """The overlaps again when a section is finished, since a cluster's jobs only log them."""
    for (evaluation, _), words in overlap_warnings(store, section.inputs).items():
        yield f"warning: evaluations.{evaluation}: {words}"


class Scorer:
    """Plans the evaluations of one section.

    `tokenizer` is the study's for runs on token files, and `chosen` names the evaluation and the
    metric that pick the winners.
    """

    def __init__(
        self,
        context: Context,
        tokenizer: HubSource | None = None,
        chosen: tuple[str, str] | None = None,
    ) -> None:
        self.context, self.store, self.tokenizer = context, context.store, tokenizer
        self._chosen_metrics = dict([chosen] if chosen else [])
        self.evaluations = planned_evaluations(context)
        self._snapshots: dict[Hashable, Snapshot] = {}

    @property
    def items(self) -> dict[str, DataJob]:
        """The jobs that store the evaluations' items, by identity."""
        jobs = (evaluation.items for evaluation in self.evaluations.values())
        return {job.identity: job for job in jobs if job}

    def scored(self, name: str, run: str, has_tokenizer: bool) -> Scored:
        """An evaluation of one run."""
        scored = self.evaluations[name].scored
        needs_ours = not has_tokenizer and scored.recipe.metric != "tokens"
        changes = {"run": run, "tokenizer": self.tokenizer if needs_ours else None}
        recipe, chosen = scored.recipe.model_copy(update=changes), self._chosen_metrics.get(name)
        return scored.model_copy(update={"recipe": recipe, "chosen_metric": chosen})

    def _snapshot(self, name: str | None, model: ModelCode | None) -> Snapshot | None:
        """The code of a user's model, with that of this evaluation if it is a function."""
        function = self.evaluations[name].function if name else None
        codes = [part.code for part in (model, function) if part]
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

    def _jobs(
        self, run: Run, wanted: list[Scored], model: ModelCode | None
    ) -> Iterator[ScoringJob]:
        """A job for all built-in metrics, and one for each function, which sees only its files."""
        job = run.job
        assert isinstance(job, PretrainJob | FinetuneJob)
        groups: dict[str | None, list[Scored]] = {}
        for scored in wanted:
            groups.setdefault(scored.name if scored.recipe.function else None, []).append(scored)
        is_temporary = not run.cached and job.keep.weights == "none"
        folders = job.folders.values() if isinstance(job, FinetuneJob) else ()
        for function, group in groups.items():
            yield ScoringJob(
                store=job.store,
                label=f"score {', '.join(scored.name for scored in group)} on {job.label}",
                place=job.place,
                run=run.identity,
                recipe=job.recipe,
                evaluations=group,
                threads=job.threads,
                hardware=job.hardware,
                mfu=job.mfu,
                sizes=job.sizes if isinstance(job, FinetuneJob) else {},
                base_folder=next((folder.path for folder in folders), None),
                snapshot=self._snapshot(function, model),
                allowance=job.allowance if isinstance(job, PretrainJob) else None,
                drops_weights_after=[s.recipe.identity for s in wanted] if is_temporary else [],
            )

    def with_trials(self, run: Run, model: ModelCode | None = None) -> Run:
        """A run that tries the study's functions before it trains."""
        specs = {name: evaluation.spec for name, evaluation in self.evaluations.items()}
        names = {name for name, spec in specs.items() if spec.function and spec.try_first}
        if run.cached or not names:
            return run
        trials = []
        for job in self._jobs(run, [s for s in self._all_scored(run) if s.name in names], model):
            label = f"try {job.evaluations[0].name} on an untrained model"
            trials.append(job.model_copy(update={"is_a_trial": True, "label": label}))
        return replace(run, job=run.job.model_copy(update={"trials": trials}))

    def _all_scored(self, run: Run) -> list[Scored]:
        assert isinstance(run.job, PretrainJob | FinetuneJob)
        has_tokenizer = run.job.recipe.data.tokenizer is not None
        return [self.scored(name, run.identity, has_tokenizer) for name in self.evaluations]

    def if_retrained(self, run: Run) -> Run:
        """A stored run as one to train again, if it lacks both an evaluation and its weights."""
        if not (run.cached and self.evaluations):
            return run
        identities = [scored.recipe.identity for scored in self._all_scored(run)]
        if not lacks_weights_for(self.store, run.identity, identities):
            return run
        return replace(run, cached=False, job=run.job.model_copy(update={"again_for": identities}))

    def with_scoring(self, run: Run, model: ModelCode | None = None) -> Run:
        """A run with the jobs for the evaluations that it lacks. None of those trains anything."""
        if not self.evaluations:
            return run
        job, store = run.job, self.store
        assert isinstance(job, PretrainJob | FinetuneJob)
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
        scoring = Scoring(identities, list(self._jobs(run, wanted, model)))
        if not run.cached and job.keep.weights == "none":
            job = job.model_copy(update={"keep": job.keep.model_copy(update={"weights": "all"})})
        return self.with_trials(replace(run, job=job, scoring=scoring), model)

    def of_the_base(self, run: Run) -> tuple[str, dict[str, str], list[ScoringJob]]:
        """Of the model that a fine-tune starts from: an identity, its evaluations, their jobs."""
        assert isinstance(run.job, FinetuneJob)
        base = run.job.recipe.base_identity
        scored = [self.scored(name, base, has_tokenizer=True) for name in self.evaluations]
        wanted = [s for s in scored if not has_evaluation(self.store, base, s.recipe.identity)]
        named = run.job.model_copy(update={"label": f"{run.job.base}, before any training"})
        jobs = self._jobs(replace(run, identity=base, job=named, cached=True), wanted, None)
        marked = [job.model_copy(update={"scores_the_base": True}) for job in jobs]
        return base, {each.name: each.recipe.identity for each in scored}, marked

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
        """Every check of an evaluation against a corpus, and the jobs for those yet to be made.

        `corpora` has the name and the job of each, and `context` is the shortest of any model.
        """
        planned, jobs = [], []
        for corpus, data in corpora.values():
            unknown = {}
            for name, evaluation in self.evaluations.items():
                self._refuse_misfit(evaluation, data)
                if evaluation.function:
                    continue
                scored = self.scored(name, "", data.recipe.tokenizer is not None)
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
        """What is known of overlaps: from earlier checks, or else from files that both name."""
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
