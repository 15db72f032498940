"""All that a sweep could run: the recipe, the job and the stored loss of any of its candidates."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from trunkline.plan.context import Context
from trunkline.plan.evaluations import planned_evaluations
from trunkline.plan.scoring import Scorer, refuse_too_many_scores
from trunkline.plan.section import Run, Unpaid
from trunkline.plan.tuning import sweep_choices
from trunkline.spec.functions import OPTION
from trunkline.spec.jobs import Allowance, Choice, PretrainJob
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.schedule import steps_for
from trunkline.spec.settings import in_order
from trunkline.store.states import Trunks
from trunkline.studies.horizon.corpora import Corpora
from trunkline.studies.horizon.lines import Candidate, Config, Line, baseline_part
from trunkline.studies.horizon.measure import chosen_measure, stored_loss, stored_score
from trunkline.studies.horizon.recipes import can_train, tokens_per_horizon, trunk_recipe
from trunkline.studies.horizon.search.policies import prune
from trunkline.studies.horizon.search.state import PendingRuns, Search, Span
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.horizon.used_settings import ignored_by
from trunkline.studies.horizon.user_code import UserCode


def _columns(lines: list[Line]) -> list[str]:
    """The settings that the table shows: all that are tuned, and a user's functions and options."""
    names: set[str] = set()
    for line in lines:
        names.update(line.axes)
        for name, value in line.fixed.items():
            if name.startswith(OPTION) or ":" in str(value):
                names.add(name)
    return in_order(names)


def _label(line: Line, candidate: Candidate) -> str:
    words = [*line.names.values(), f"horizon={candidate.horizon:g}"]
    for name, value in zip(line.axes, candidate.config, strict=True):
        if value is not None:
            words.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
    return " ".join([*words, f"seed={candidate.seed}"])


def _key(line: Line, config: Config) -> Hashable:
    return (*line.names.values(), *line.axes, *config)


class Sweep:
    """A sweep's lines, with the data and the user's code that they train on."""

    def __init__(self, context: Context, study: HorizonStudy, lines: list[Line]) -> None:
        self.context, self.study, self.lines = context, study, lines
        self.code = context.once("horizon.code", lambda: UserCode(context, study))
        self.corpora = context.once("horizon.data", lambda: Corpora(self.code, lines))
        evaluations = planned_evaluations(context)
        runs = sum(line.most_configs * len(line.horizons) for line in lines) * len(study.seeds)
        refuse_too_many_scores(context, runs)
        several, place = len(study.named_tokenizers) > 1, context.place("horizon")
        self.measure = chosen_measure(study.choose_by, several, evaluations, place)
        reads_text = any(not evaluation.spec.tokens for evaluation in evaluations.values())
        tokenizer = self.corpora.hub_tokenizer() if reads_text else None
        self.scorer = Scorer(context, tokenizer, self.measure)
        self.baseline_part = baseline_part(study, lines, context.place("horizon"))
        self.trunks = Trunks(context.store)
        self.columns = _columns(lines)
        self._recipes: dict[Hashable, PretrainRecipe] = {}
        self._units: dict[Hashable, Fraction | int] = {}
        self._losses: dict[Hashable, float | None] = {}
        self._trunk_names: dict[Hashable, str] = {}
        self._spans: dict[Hashable, Span] = {}
        self._open: dict[Hashable, list[Choice]] = {}
        # While a search is played to estimate its cost, this gives it its losses.
        self.pretended_outcome: Callable[[Line, Search], Callable[[Candidate], float]] | None = None
        self._check_options()

    def _check_options(self) -> None:
        options = {name.removeprefix(OPTION) for name in self.columns if name.startswith(OPTION)}
        if not options:
            return
        taken: set[str] = set()
        for line in self.lines:
            for config in line.configs:
                for function in self.trunk_recipe(line, config).functions.values():
                    taken.update(function.arguments)
        self.code.check_options(options, taken)

    def trunk_recipe(self, line: Line, config: Config) -> PretrainRecipe:
        """A configuration's recipe, with zero for its seed and its horizon."""
        key = _key(line, config)
        if key not in self._recipes:
            device = self.context.study.device
            data = self.corpora.of(line)
            self._recipes[key] = trunk_recipe(self.code, line, config, data, device)
            self._units[key] = tokens_per_horizon(self.code, line, line.settings(config))
        return self._recipes[key]

    def recipe(self, line: Line, candidate: Candidate) -> PretrainRecipe:
        trunk = self.trunk_recipe(line, candidate.config)
        unit, horizon = self._units[_key(line, candidate.config)], candidate.horizon
        if unit != trunk.parameters:
            # A recipe holds tokens per parameter of its own model.
            steps = steps_for(horizon, unit, trunk.batch_tokens)
            horizon = steps * trunk.batch_tokens / trunk.parameters
        return trunk.model_copy(update={"seed": candidate.seed, "horizon": horizon})

    def _stored_value(self, recipe: PretrainRecipe) -> float | None:
        store, identity = self.context.store, recipe.identity
        if self.measure is None:
            return stored_loss(store, identity)
        has_tokenizer = recipe.data.tokenizer is not None
        scored = self.scorer.scored(self.measure.evaluation, identity, has_tokenizer)
        return stored_score(store, identity, scored.recipe.identity, self.measure)

    def outcome(self, line: Line, candidate: Candidate) -> float | None:
        """What a candidate is ranked by: NaN if it diverged, and None if that is not known yet."""
        key = (*line.names.values(), *line.axes, candidate)
        if key not in self._losses:
            self._losses[key] = self._stored_value(self.recipe(line, candidate))
        return self._losses[key]

    def twins(self) -> Iterator[tuple[Line, Line]]:
        """Pairs of lines that have the same recipes, so that their comparison says nothing."""
        seen: dict[Hashable, Line] = {}
        for line in self.lines:
            recipes = (self.trunk_recipe(line, config).identity for config in line.configs)
            first = seen.setdefault((frozenset(recipes), tuple(line.horizons)), line)
            if first is not line and not (line.start_from or first.start_from):
                yield first, line

    def span(self, line: Line, config: Config, horizon: float) -> Span:
        key = _key(line, config)
        if key not in self._trunk_names:
            self._trunk_names[key] = self.trunk_recipe(line, config).trunk
        if (key, horizon) not in self._spans:
            recipe = self.recipe(line, Candidate(config, 0, horizon))
            fork = recipe.rates.fork * recipe.batch_tokens
            self._spans[key, horizon] = Span(self._trunk_names[key], fork, recipe.tokens)
        return self._spans[key, horizon]

    def _is_new(self, line: Line, config: Config) -> bool:
        """Whether a configuration from beyond the grid can be trained, and differs by its step."""
        ignored = ignored_by(line.settings(config))
        for name, value in zip(line.axes, config, strict=True):
            if name in ignored and name in line.lattices and value != line.axes[name][0]:
                return False
        return can_train(self.code, line, config)

    def _leaves_a_state(self, line: Line, candidate: Candidate) -> bool:
        recipe = self.recipe(line, candidate)
        if not self.context.store.has(recipe.identity):
            return True
        return any(state.step == recipe.rates.fork for state in self.trunks.states(recipe))

    def opening(self, line: Line, chosen: Sequence[Candidate] | None = None) -> Search:
        """A line's search before it has asked for anything, within what a budget chose."""
        search = Search(
            axes=list(line.axes),
            configs=line.configs,
            # The lowest seed goes first, so the order in which they are written changes nothing.
            seeds=sorted(self.study.seeds),
            horizons=line.horizons,
            outcome=functools.partial(self.outcome, line),
            span=functools.partial(self.span, line),
            lattices=line.lattices,
            is_valid=functools.partial(self._is_new, line),
            leaves_a_state=functools.partial(self._leaves_a_state, line),
        )
        if self.measure:
            search.unit = self.measure.unit
        if chosen is not None:
            configs = {run.config for run in chosen}
            search.configs = [config for config in line.configs if config in configs]
            search.seeds = sorted({run.seed for run in chosen})
            search.horizons = sorted({run.horizon for run in chosen})
            search.chosen = chosen
        if self.pretended_outcome:
            search.outcome = self.pretended_outcome(line, search)
        return search

    def prune(self, model: str | None, searches: Sequence[Search]) -> None:
        """Take the searches of one model's lines as far as the store's results allow."""
        need_winners = model is not None and any(line.start_from == model for line in self.lines)
        prune(searches, self.study.prune, sorted(self.study.winner_seeds or ()), need_winners)

    def job(
        self, line: Line, candidate: Candidate, allowance: Allowance | None = None
    ) -> PretrainJob:
        options, recipe = self.context.study, self.recipe(line, candidate)
        functions = tuple(function.name for function in recipe.functions.values())
        return PretrainJob(
            store=self.context.store.root,
            label=_label(line, candidate),
            place=line.place,
            recipe=recipe,
            snapshot=self.code.snapshot(functions),
            token_files=self.corpora.token_files(line),
            threads=self.study.threads,
            hardware=options.hardware_label,
            checkpoint_seconds=options.checkpoint_seconds,
            keep=options.keep,
            tensorboard=options.tensorboard_path,
            trackio=options.trackio,
            ends_chain=False,
            allowance=allowance,
            mfu=options.mfu,
            choices=self._choices(line, candidate.config),
        )

    def _choices(self, line: Line, config: Config) -> list[Choice]:
        """What a configuration's jobs may choose. It is the same at all horizons."""
        key = _key(line, config)
        if key not in self._open:
            named = line.named & {"loss_chunk"}
            if line.settings(config)["micro_batch"] is not None:
                named |= {"micro_batch"}
            if self.study.compile is not None:
                named |= {"compile"}
            longest = self.recipe(line, Candidate(config, 0, line.horizons[-1]))
            self._open[key] = sweep_choices(longest, named)
        return self._open[key]

    def estimate_pending(
        self, line: Line, pending: PendingRuns, allowance: Allowance | None = None
    ) -> Unpaid:
        """An upper bound on the cost of runs that pruning has not chosen yet.

        Each is priced as the line's costliest configuration.
        """

        def tokens(config: Config) -> tuple[int, int]:
            """The tokens to train, and those from scratch."""
            whole = self.span(line, config, pending.horizon).tokens
            if not pending.continuing:
                return whole, whole
            return whole - self.span(line, config, pending.continuing).fork, whole

        costliest = max(line.configs, key=tokens)
        to_train, from_scratch = tokens(costliest)
        if pending.tokens is not None:
            to_train = min(to_train, math.ceil(pending.tokens / pending.runs))
        stand_in = self.stand_in(line, Candidate(costliest, 0, pending.horizon), allowance)
        stand_in = replace(stand_in, tokens_from_scratch=from_scratch, tokens_to_train=to_train)
        return Unpaid(stand_in, pending.runs)

    def stand_in(self, line: Line, candidate: Candidate, allowance: Allowance | None = None) -> Run:
        """A run like this candidate's that is not in the store, to put a price on."""
        job = self.job(line, candidate, allowance)
        run = Run("", job, cached=False, data=self.corpora.read_by(line), line=line.name)
        return self.with_scoring(run)

    def with_scoring(self, run: Run) -> Run:
        assert isinstance(run.job, PretrainJob)
        return self.scorer.with_scoring(run, self.code.model_code(run.job.recipe))
