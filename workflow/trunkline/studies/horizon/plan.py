"""A horizon sweep's runs: those that its searches ask for so far, chained trunk by trunk."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from trunkline.base.folders import WORK
from trunkline.plan.context import Context
from trunkline.plan.data import stream_job
from trunkline.plan.section import Run, Section
from trunkline.spec.functions import OPTION
from trunkline.spec.jobs import DataJob, Demand, PretrainJob, samples_to_prepare
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.settings import in_order
from trunkline.store.states import saved_states
from trunkline.studies.horizon.budget.budgeting import Budgeting
from trunkline.studies.horizon.lines import Line, lines_of
from trunkline.studies.horizon.recipes import check_line, trunk_recipe
from trunkline.studies.horizon.search.policies import prune, tuning_seeds
from trunkline.studies.horizon.search.state import Ahead, Candidate, Config, Search
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.horizon.user_code import UserCode


def plan_horizon(context: Context, study: HorizonStudy) -> Section:
    lines = lines_of(study, context.place("horizon"))
    longest = [run for line in lines for run in check_line(study, line)]
    prepare = max(samples_to_prepare(run.tokens // run.context) * run.context for run in longest)
    demand = Demand(
        horizon=max(longest).horizon,
        tokens=max(longest).tokens,
        # The last target lies one token past the last input.
        prepare=prepare + 1,
        repeats=study.data.allow_repeats,
    )
    data = context.once(
        "horizon.data", lambda: stream_job(context, "horizon", study.data, study.tokenizer, demand)
    )
    return Sweep(context, study, lines, data).section()


def _shown(name: str, settings: dict[str, Any]) -> Any:
    """An option can be of any type, or absent from a line, so its column is text."""
    return str(settings.get(name, "")) if name.startswith(OPTION) else settings[name]


class Sweep:
    def __init__(
        self, context: Context, study: HorizonStudy, lines: list[Line], data: DataJob
    ) -> None:
        self.context, self.study, self.lines, self.data = context, study, lines, data
        self.code = context.once(
            "horizon.code", lambda: UserCode(study, context.place("horizon"), WORK / "code")
        )
        self._trunks: dict[tuple[Any, ...], PretrainRecipe] = {}
        named = {name for line in lines for name in line.axes}
        # A user's function is a column even where it is not tuned, and so is each option.
        for line in lines:
            named |= {k for k, v in line.fixed.items() if k.startswith(OPTION) or ":" in str(v)}
        self.columns = in_order(named)
        self._check_options()
        self._outcomes: dict[tuple[Any, ...], float | None] = {}
        self.budgeting: Budgeting | None = None
        if study.budget:
            self.budgeting = Budgeting(self, context.replan)

    def _check_options(self) -> None:
        if options := {
            name.removeprefix(OPTION) for name in self.columns if name.startswith(OPTION)
        }:
            recipes = (self.recipe(o, Candidate(c, 0, 0.0)) for o in self.lines for c in o.configs)
            taken = {
                name for r in recipes for own in r.functions.values() for name in own.arguments
            }
            self.code.check_options(options, taken)

    def recipe(self, line: Line, candidate: Candidate) -> PretrainRecipe:
        key = (*line.names.values(), *line.axes, *candidate.config)
        if key not in self._trunks:
            device = self.context.study.device
            self._trunks[key] = trunk_recipe(
                self.code, line, candidate.config, self.data.recipe, device
            )
        return self._trunks[key].model_copy(
            update={"seed": candidate.seed, "horizon": candidate.horizon}
        )

    def outcome(self, line: Line, candidate: Candidate) -> float | None:
        if (key := (*line.names.values(), *line.axes, candidate)) not in self._outcomes:
            store, identity = self.context.store, self.recipe(line, candidate).identity
            loss = store.read(identity).result["loss"] if (known := store.has(identity)) else None
            self._outcomes[key] = math.nan if known and loss is None else loss
        return self._outcomes[key]

    def search(self, line: Line, known: bool, chosen: Sequence[Candidate] | None = None) -> Search:
        study = self.study

        def outcome(candidate: Candidate) -> float | None:
            return self.outcome(line, candidate) if known else None

        # The lowest seed goes first, so the order in which they are written changes nothing.
        search = Search(list(line.axes), line.configs, sorted(study.seeds), line.horizons, outcome)
        if chosen is not None:
            configs, seeds, horizons = map(set, zip(*chosen, strict=True))
            search.configs = [config for config in line.configs if config in configs]
            search.seeds, search.horizons = sorted(seeds), sorted(horizons)
        followed = line.names.get("model") in {other.start_from or "" for other in self.lines}
        prune(search, study.prune, sorted(study.winner_seeds or ()), followed, chosen)
        if not known:
            search.ahead += [Ahead(candidate.horizon, 1, None) for candidate in search.asked]
            search.asked, search.decided = {}, False
        return search

    def searches(self) -> list[tuple[Line, Search]]:
        done: list[tuple[Line, Search]] = []
        for number, line in enumerate(self.lines):
            if not line.start_from:
                chosen = self.budgeting.choice[number] if self.budgeting else None
                done.append((line, self.search(line, True, chosen)))
                continue
            names = line.names | {"model": line.start_from}
            smaller, found = next(pair for pair in done if pair[0].names == names)
            if found.decided and not found.winners:
                continue
            # Until the winner is known, any configuration stands in for it, to count the cost.
            winner, longest = smaller.configs[0], line.horizons[-1]
            if found.decided:
                nearest = min(found.winners, key=lambda h: abs(math.log(h / longest)))
                winner = found.winners[nearest]
            own = (self.study.models or {})[line.names["model"]].setting_names
            line = line.around(smaller, winner, own)
            check_line(self.study, line)
            done.append((line, search := self.search(line, known=found.decided)))
            if found.decided:
                reason = f"it won horizon {nearest:g} of {line.start_from}"
                centre = next(c for c in line.configs if c[0] == winner[0])
                search.decide(line.horizons[0], centre, "starts", reason)
        return done

    def _names(self, line: Line, config: Config) -> dict[str, Any]:
        settings = line.settings(config)
        settings["micro_batch"] = self.recipe(line, Candidate(config, 0, 0.0)).micro_batch
        shown = dict.fromkeys(["lr", "beta1", "beta2", *self.columns])
        return line.names | {"settings": {name: _shown(name, settings) for name in shown}}

    def job(self, line: Line, candidate: Candidate) -> PretrainJob:
        study, settings = self.context.study, dict(zip(line.axes, candidate.config, strict=True))
        tuned = (f"{k}={v:g}" if type(v) is float else f"{k}={v}" for k, v in settings.items())
        parts = [
            *line.names.values(),
            f"horizon={candidate.horizon:g}",
            *tuned,
            f"seed={candidate.seed}",
        ]
        recipe = self.recipe(line, candidate)
        functions = tuple(function.name for function in recipe.functions.values())
        return PretrainJob(
            store=self.context.store.root,
            label=" ".join(parts),
            place=line.place,
            recipe=recipe,
            snapshot=self.code.snapshot(functions),
            token_files=self.data.token_files,
            threads=self.study.threads,
            hardware=study.hardware_label,
            checkpoint_seconds=study.checkpoint_seconds,
            keep=study.keep,
            ends_chain=False,
            allowance=self.budgeting.allowance if self.budgeting else None,
        )

    def ahead(self, line: Line, ahead: Ahead) -> tuple[Run, int]:
        """The line's costliest configuration stands in for those yet to be chosen."""

        def cost(config: Config) -> tuple[int, int]:
            recipe = self.recipe(line, Candidate(config, 0, ahead.horizon))
            before = self.recipe(line, Candidate(config, 0, ahead.continuing or 0.0))
            shared = before.rates.fork * before.batch_tokens if ahead.continuing else 0
            return recipe.tokens - shared, recipe.tokens

        costliest = max(line.configs, key=cost)
        to_train, from_scratch = cost(costliest)
        job = self.job(line, Candidate(costliest, 0, ahead.horizon))
        return Run("", job, False, (self.data.identity,), None, from_scratch, to_train), ahead.runs

    def section(self) -> Section:
        searches = self.searches()
        decided = all(search.decided for _, search in searches)
        # Lines can share runs and trunks, which are trained once.
        trunks: dict[str, dict[str, PretrainJob]] = {}
        rows, decisions, ahead = [], [], []
        for line, search in searches:
            names = {config: self._names(line, config) for config in line.configs}
            # A budget can give some configurations more seeds than others.
            uneven = self.budgeting and self.study.prune == "none"
            shared = tuning_seeds(t for t in search.asked if uneven and t.seed in self.study.seeds)
            previous: tuple[Any, ...] = ()
            for candidate in sorted(search.asked):
                job = self.job(line, candidate)
                if candidate[:2] != previous:
                    previous, trunk = candidate[:2], trunks.setdefault(job.recipe.trunk, {})
                trunk.setdefault(identity := job.identity, job)
                extra = candidate.seed not in shared.get(candidate.horizon, self.study.seeds)
                rows.append((identity, names[candidate.config] | {"winner_seed": extra}))
            decisions += [
                names[d.config] | {"horizon": d.horizon, "decision": d.decision, "reason": d.reason}
                for d in search.decisions
            ]
            ahead += [self.ahead(line, step) for step in search.ahead]
        runs = [run for key, jobs in trunks.items() for run in self._chain(key, jobs, decided)]
        return Section(
            runs, {self.data.identity: self.data}, rows, decisions, ahead, decided, self.budgeting
        )

    def _chain(self, trunk: str, jobs: dict[str, PretrainJob], decided: bool) -> Iterator[Run]:
        store, data, parent = self.context.store, (self.data.identity,), None
        on_trunk = [state.step for state in saved_states(store, trunk)]
        ordered = sorted(jobs, key=lambda identity: jobs[identity].recipe.horizon)
        missing = [identity for identity in ordered if not store.has(identity)]
        for identity in ordered:
            job, cached = jobs[identity], identity not in missing
            if decided and missing[-1:] == [identity]:
                job = job.model_copy(update={"ends_chain": True})
            recipe, rates = job.recipe, job.recipe.rates
            own = [] if cached else [state.step for state in saved_states(store, identity)]
            start = max([0, *own, *(step for step in on_trunk if step <= rates.fork)])
            to_train = (rates.steps - start) * recipe.batch_tokens
            yield Run(identity, job, cached, data, parent, recipe.tokens, to_train)
            if not cached and rates.fork:
                parent = identity
                on_trunk.append(rates.fork)
