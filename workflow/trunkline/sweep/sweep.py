"""All that a sweep could run: the job, the length and the stored loss of any of its candidates.

A search sees a line only as configurations, seeds and horizons. `Sweep` answers its questions from
a `Trainable` and the store, and remembers the answers, since a policy asks the same ones each time
that it is replayed.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trunkline.plan.section import Run, RunsToCome
from trunkline.spec.jobs import Allowance
from trunkline.store.migrations import search_rules
from trunkline.store.provenance import SEARCH_RULES
from trunkline.store.states import Trunks, saved_states
from trunkline.sweep.lines import Candidate, Config, Line
from trunkline.sweep.policies import prune
from trunkline.sweep.search import PendingRuns, Search, Span
from trunkline.sweep.trainable import Trainable


class Steps(NamedTuple):
    """The length of a run, which is the same for every seed."""

    fork: int
    last: int
    step_tokens: int


class Sweep:
    def __init__(self, trainable: Trainable[Any]) -> None:
        self.trainable, self.keys = trainable, trainable.keys
        self.lines: list[Line] = trainable.lines
        self.context, self.store = trainable.context, trainable.context.store
        self.trunks = Trunks(self.store)
        # The budget that its jobs are charged to, once that is known.
        self.allowance: Allowance | None = None
        # While a search is played to estimate its cost, this gives it its losses.
        self.pretended_outcome: Callable[[Line, Search], Callable[[Candidate], float]] | None = None
        self._losses: dict[Hashable, float | None] = {}
        self._trunk_names: dict[Hashable, str] = {}
        self._steps: dict[Hashable, Steps] = {}

    def outcome(self, line: Line, candidate: Candidate) -> float | None:
        """Read what a candidate is ranked by: NaN if it diverged, and None if it is not in yet."""
        key = line.key, candidate
        if key not in self._losses:
            recipe = self.trainable.recipe(line, candidate)
            self._losses[key] = self.trainable.stored_value(recipe, self.trainable.measure)
        return self._losses[key]

    def steps(self, line: Line, config: Config, horizon: float) -> Steps:
        key = line.key, config, horizon
        if key not in self._steps:
            job = self.trainable.job(line, Candidate(config, 0, horizon))
            self._steps[key] = Steps(job.fork_step, job.last_step, job.step_tokens)
        return self._steps[key]

    def trunk(self, line: Line, config: Config, seed: int = 0) -> str:
        """Name the trunk of a configuration's runs with one seed."""
        key = line.key, config, seed
        if key not in self._trunk_names:
            longest = Candidate(config, seed, line.horizons[-1])
            self._trunk_names[key] = self.trainable.recipe(line, longest).trunk
        return self._trunk_names[key]

    def span(self, line: Line, config: Config, horizon: float) -> Span:
        fork, last, step_tokens = self.steps(line, config, horizon)
        return Span(self.trunk(line, config), fork * step_tokens, last * step_tokens)

    def own_step(self, identity: str, fork: int) -> int:
        """Find the last step after its fork at which an unfinished run saved a state, or 0."""
        return max((s.step for s in saved_states(self.store, identity) if s.step > fork), default=0)

    def _leaves_a_state(self, line: Line, candidate: Candidate) -> bool:
        recipe = self.trainable.recipe(line, candidate)
        if not self.store.has(recipe.identity):
            return True
        fork = self.steps(line, candidate.config, candidate.horizon).fork
        return any(state.step == fork for state in self.trunks.states(recipe))

    def _rules(self, line: Line, candidate: Candidate) -> int:
        identity = self.trainable.recipe(line, candidate).identity
        if not self.store.has(identity):
            return SEARCH_RULES
        return search_rules(self.store.read(identity).provenance)

    def opening(self, line: Line, chosen: Sequence[Candidate] | None = None) -> Search:
        """Make a line's search before it has asked for anything, within what a budget chose."""
        search = Search(
            axes=list(line.axes),
            configs=line.configs,
            seeds=self.keys.all_seeds[:1] if line.is_trial else self.keys.all_seeds,
            horizons=line.horizons,
            stops=line.stops,
            outcome=functools.partial(self.outcome, line),
            span=functools.partial(self.span, line),
            lattices=line.lattices,
            is_valid=functools.partial(self.trainable.can_train, line),
            leaves_a_state=functools.partial(self._leaves_a_state, line),
            rules=functools.partial(self._rules, line),
        )
        if self.trainable.measure:
            search.unit = self.trainable.measure.unit or "in score"
        if chosen is not None:
            configs = {run.config for run in chosen}
            search.configs = [config for config in line.configs if config in configs]
            search.seeds = sorted({run.seed for run in chosen})
            search.horizons = sorted({run.horizon for run in chosen})
            search.chosen = chosen
        if self.pretended_outcome:
            search.outcome, search.is_pretended = self.pretended_outcome(line, search), True
        return search

    def policy(self, line: Line) -> str:
        return "none" if line.is_given else self.keys.prune

    def fresh_seeds(self, line: Line) -> list[int]:
        return [] if line.is_trial else self.keys.fresh_seeds

    def prune(self, line: Line, searches: Sequence[Search]) -> None:
        """Take the searches of a line's group as far as the store's results allow."""
        need_winners = line.is_trial or any(line.group in each.waits_for for each in self.lines)
        in_rounds = bool(self.keys.until_decided) and not line.is_trial
        prune(searches, self.policy(line), self.fresh_seeds(line), need_winners, in_rounds)

    def run(self, line: Line, candidate: Candidate) -> Run:
        """Plan a candidate as if it trained from scratch. `chained` knows better."""
        job = self.trainable.job(line, candidate)
        if self.allowance:
            job = job.model_copy(update={"allowance": self.allowance})
        identity, tokens = job.identity, job.last_step * job.step_tokens
        data, name = (
            self.trainable.reads(line, job),
            self.trainable.counted_under(line, candidate.config),
        )
        return Run(identity, job, self.store.has(identity), data, None, tokens, line=name)

    def chained(self, runs: Iterable[Run], is_decided: bool) -> Iterator[Run]:
        """Order a trunk's runs by their forks. Each that is missing continues the one before it."""
        ordered = sorted(runs, key=lambda run: (run.job.fork_step, run.job.last_step))
        if all(run.cached for run in ordered):
            yield from ordered
            return
        ordered = self.trainable.on_one_trunk(ordered, is_decided)
        free = self.trainable.needs_no_training(ordered)
        saved = [state.step for state in self.trunks.states(ordered[0].job.recipe)]
        parent: str | None = None
        for run in ordered:
            if run.cached:
                yield run
                continue
            job, fork = run.job, run.job.fork_step
            done = max([self.own_step(run.identity, fork), *(s for s in saved if s <= fork)])
            steps = 0 if run.identity in free else job.last_step - done
            yield replace(run, parent=parent, tokens_to_train=steps * job.step_tokens)
            if fork:
                parent = run.identity
                saved.append(fork)

    def with_scoring(self, run: Run) -> Run:
        scorer = self.trainable.scorer
        return scorer.with_scoring(run, self.trainable.model_code(run)) if scorer else run

    def stand_in(self, line: Line, candidate: Candidate) -> Run:
        """Make a run like this candidate's that is not in the store, to put a price on."""
        return self.with_scoring(replace(self.run(line, candidate), identity="", cached=False))

    def estimate_pending(self, line: Line, pending: PendingRuns) -> RunsToCome:
        """Bound the cost of runs that pruning has yet to choose, by the costliest of them."""

        def tokens(config: Config) -> tuple[int, int]:
            """Count the tokens to train, and those from scratch."""
            whole = self.span(line, config, pending.horizon).tokens
            if not pending.continuing:
                return whole, whole
            return whole - self.span(line, config, pending.continuing).fork, whole

        costliest = max(line.configs, key=tokens)
        to_train, _ = tokens(costliest)
        if pending.tokens is not None:
            to_train = min(to_train, math.ceil(pending.tokens / pending.runs))
        stand_in = self.stand_in(line, Candidate(costliest, 0, pending.horizon))
        return RunsToCome(replace(stand_in, tokens_to_train=to_train), pending.runs)
