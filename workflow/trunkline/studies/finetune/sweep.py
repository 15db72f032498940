"""All that a fine-tune's sweep could run: the job and the stored loss of any of its candidates.

A search's horizons are percentages of a run's steps. A run that goes on continues its own state.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from trunkline.plan.arms import job_fields, most_tokens
from trunkline.plan.context import Context
from trunkline.plan.evaluations import planned_evaluations
from trunkline.plan.scoring import Scorer, refuse_too_many_scores
from trunkline.plan.section import Run, Unpaid
from trunkline.plan.tuning import finetune_choices
from trunkline.spec.jobs import FinetuneJob
from trunkline.spec.recipes import FinetuneRecipe
from trunkline.store.states import saved_states
from trunkline.store.steplog import validation_loss
from trunkline.store.stopped import longer_run
from trunkline.studies.finetune.configs import Configuration, label, tuned
from trunkline.studies.finetune.spec import FinetuneStudy
from trunkline.studies.horizon.lines import Candidate, Config
from trunkline.studies.horizon.measure import chosen_measure, stored_score
from trunkline.studies.horizon.search.state import Search, Span

WHOLE = 100
STOPS = (25, 50, WHOLE)


class FinetuneSweep:
    def __init__(
        self, context: Context, study: FinetuneStudy, configs: Sequence[Configuration]
    ) -> None:
        self.context, self.study, self.store = context, study, context.store
        self.configs = {self.key(config): config for config in configs}
        self.tuned = tuned(configs)
        refuse_too_many_scores(context, len(configs) * len(study.all_seeds))
        several = len({repr(config.recipe.data.tokenizer) for config in configs}) > 1
        evaluations, place = planned_evaluations(context), context.place("finetune")
        self.measure = chosen_measure(study.choose_by, several, evaluations, place)
        self.scorer = Scorer(context, chosen=self.measure)

    @staticmethod
    def key(config: Configuration) -> Config:
        return tuple(config.settings.values())

    def recipe(self, candidate: Candidate) -> FinetuneRecipe:
        recipe = self.configs[candidate.config].recipe
        every = recipe.validations or 0
        stop = math.ceil(every * candidate.horizon / WHOLE)
        changes = {"seed": candidate.seed, "stop_after": stop if stop < every else None}
        return recipe.model_copy(update=changes)

    def outcome(self, candidate: Candidate) -> float | None:
        """What a candidate is ranked by: NaN if it diverged, and None if that is not known yet."""
        identity = self.recipe(candidate).identity
        if self.measure:
            scored = self.scorer.scored(self.measure.evaluation, identity, has_tokenizer=True)
            return stored_score(self.store, identity, scored.recipe.identity, self.measure)
        return (
            validation_loss(self.store.read(identity).result) if self.store.has(identity) else None
        )

    def _leaves_a_state(self, candidate: Candidate) -> bool:
        recipe = self.recipe(candidate)
        is_stored = self.store.has(recipe.identity)
        return not is_stored or bool(saved_states(self.store, recipe.whole.identity))

    def opening(self, line: Sequence[Configuration]) -> Search:
        search = Search(
            axes=list(line[0].settings),
            configs=list(map(self.key, line)),
            seeds=self.study.all_seeds,
            horizons=(WHOLE,) if self.study.prune == "none" else STOPS,
            outcome=self.outcome,
            span=lambda config, percent: Span(config, round(percent), round(percent)),
            cost_unit="% of a run",
            leaves_a_state=self._leaves_a_state,
        )
        return replace(search, unit=self.measure.unit) if self.measure else search

    def _job(self, candidate: Candidate) -> FinetuneJob:
        config, recipe = self.configs[candidate.config], self.recipe(candidate)
        options, keep = self.context.study, self.context.study.keep
        words = [config.base, label(config.settings, self.tuned), f"seed={candidate.seed}"]
        if recipe.stop_after:
            words.append(f"to {candidate.horizon:g}%")
            keep = keep.model_copy(update={"weights": "none"})
        model_config = self.context.models.config(recipe.model)
        return FinetuneJob(
            **job_fields(self.context, {FinetuneJob.ARM: config.arm}, self.study.threads),
            label=" ".join(filter(None, words)),
            place=self.context.place("finetune"),
            recipe=recipe,
            base=config.base,
            hardware=options.hardware_label,
            checkpoint_seconds=options.checkpoint_seconds,
            keep=keep,
            choices=finetune_choices(recipe, model_config, config.arm.names_chunk),
        )

    def _run(self, candidate: Candidate, done: int, cached: bool) -> Run:
        job = self._job(candidate)
        recipe = job.recipe
        steps = recipe.last_step(self.configs[candidate.config].arm.steps)
        tokens = most_tokens(recipe, steps), most_tokens(recipe, steps - done)
        run = Run(job.identity, job, cached, (recipe.data.identity,), None, *tokens)
        run = replace(run, line=self.configs[candidate.config].line)
        if recipe.stop_after and not self.measure:
            return self.scorer.with_trials(run)
        if self.context.study.retrain:
            run = self.scorer.if_retrained(run)
        return self.scorer.with_scoring(run)

    def run(self, candidate: Candidate) -> Run:
        recipe = self.recipe(candidate)
        last = recipe.last_step(self.configs[candidate.config].arm.steps)
        saved = (state.step for state in saved_states(self.store, recipe.whole.identity))
        done = max((step for step in saved if step <= last), default=0)
        if not self.measure and longer_run(self.store, recipe):
            done = last
        return self._run(candidate, done, self.store.has(recipe.identity))

    def pending(self, configs: Sequence[Config], runs: int, percent: float, begun: float) -> Unpaid:
        """A bound on runs that go on from `begun` percent, each as the costliest configuration."""
        costliest = max(configs, key=lambda config: self.configs[config].arm.tokens)
        done = int(self.configs[costliest].arm.steps * begun / WHOLE)
        return Unpaid(self._run(Candidate(costliest, 0, percent), done, cached=False), runs)
