"""A horizon sweep's runs: those that its searches ask for so far, chained trunk by trunk."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from trunkline.plan.context import Context
from trunkline.plan.data import stream_job
from trunkline.plan.section import Run, Section, Unpaid
from trunkline.spec.functions import OPTION
from trunkline.spec.jobs import Demand, PretrainJob, samples_to_prepare
from trunkline.store.query import trunk_divergence
from trunkline.store.states import saved_states
from trunkline.studies.horizon.budget.budgeting import Budgeting
from trunkline.studies.horizon.budget.pricing import question_of
from trunkline.studies.horizon.lines import Config, Line, lines_of
from trunkline.studies.horizon.recipes import check_line
from trunkline.studies.horizon.search.policies import tuning_seeds
from trunkline.studies.horizon.search.state import Search
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.horizon.sweep import Sweep

# The table shows these settings even where they are not tuned.
ALWAYS_SHOWN = ("lr", "beta1", "beta2")


def plan_horizon(context: Context, study: HorizonStudy) -> Section:
    lines = lines_of(study, context.place("horizon"))
    demand = _demand(study, lines)
    data = context.once(
        "horizon.data", lambda: stream_job(context, "horizon", study.data, study.tokenizer, demand)
    )
    sweep = Sweep(context, study, lines, data)
    budgeting = None
    if study.budget:
        budgeting = Budgeting(context, study.budget, question_of(sweep, study.budget))
    return _section(sweep, _searches(sweep, budgeting), budgeting)


def _demand(study: HorizonStudy, lines: list[Line]) -> Demand:
    """Check every line, and return what the longest run needs of the corpus."""
    longest = [run for line in lines for run in check_line(study, line)]
    prepare = max(samples_to_prepare(run.tokens // run.context) * run.context for run in longest)
    return Demand(
        horizon=max(longest).horizon,
        tokens=max(longest).tokens,
        # The last target lies one token past the last input.
        prepare=prepare + 1,
        repeats=study.data.allow_repeats,
    )


def _searches(sweep: Sweep, budgeting: Budgeting | None) -> list[tuple[Line, Search]]:
    """Each line with its search. A line whose smaller model found no winner is left out."""
    done: list[tuple[Line, Search]] = []
    for number, line in enumerate(sweep.lines):
        if not line.start_from:
            chosen = budgeting.choice[number] if budgeting else None
            done.append((line, sweep.search(line, chosen)))
            continue
        names = line.names | {"model": line.start_from}
        smaller, found = next(pair for pair in done if pair[0].names == names)
        if found.winners or not found.decided:
            done.append(_following(sweep, line, smaller, found))
    return done


def _following(sweep: Sweep, line: Line, smaller: Line, found: Search) -> tuple[Line, Search]:
    """A line with the grid that a smaller model's search has found for it, and its own search."""

    def around(winner: Config) -> Line:
        model = (sweep.study.models or {})[line.names["model"]]
        narrowed = line.around(smaller, winner, model.setting_names)
        check_line(sweep.study, narrowed)
        return narrowed

    if not found.decided:
        # Until the winner is known, any configuration stands in for it, to count the cost.
        stand_in = around(smaller.configs[0])
        return stand_in, sweep.waiting_search(stand_in)
    nearest = min(found.winners, key=lambda horizon: abs(math.log(horizon / line.horizons[-1])))
    winner = found.winners[nearest]
    narrowed = around(winner)
    search = sweep.search(narrowed)
    centre = next(config for config in narrowed.configs if config[0] == winner[0])
    reason = f"it won horizon {nearest:g} of {line.start_from}"
    search.decide(line.horizons[0], centre, "starts", reason)
    return narrowed, search


def _names(sweep: Sweep, line: Line, config: Config) -> dict[str, Any]:
    """What the tables say of a configuration beside its recipe: its line and its settings."""
    settings = line.settings(config)
    settings["micro_batch"] = sweep.trunk_recipe(line, config).micro_batch
    shown = {}
    for name in (*ALWAYS_SHOWN, *sweep.columns):
        # An option can be of any type, or absent from a line, so its column is text.
        shown[name] = str(settings.get(name, "")) if name.startswith(OPTION) else settings[name]
    return line.names | {"settings": shown}


def _choosing_seeds(study: HorizonStudy, search: Search) -> dict[float, list[int]]:
    """The seeds that choose each horizon's winner."""
    seeds = dict.fromkeys(search.horizons, study.seeds)
    if study.budget and study.prune == "none":
        # A budget can give some configurations more seeds than others.
        seeds |= tuning_seeds(run for run in search.asked if run.seed in study.seeds)
    return seeds


def _section(
    sweep: Sweep, searches: list[tuple[Line, Search]], budgeting: Budgeting | None
) -> Section:
    allowance = budgeting.allowance if budgeting else None
    # The jobs of each trunk, by identity. Lines can share runs and trunks, which are trained once.
    trunks: dict[str, dict[str, PretrainJob]] = {}
    rows, decisions = [], []
    pending: list[Unpaid] = []
    for line, search in searches:
        names = {config: _names(sweep, line, config) for config in line.configs}
        choosing = _choosing_seeds(sweep.study, search)
        # A trunk's name is a digest, so it is taken once and not for every horizon.
        trunk_names: dict[tuple[Config, int], str] = {}
        for candidate in sorted(search.asked):
            config, seed, horizon = candidate
            job = sweep.job(line, candidate, allowance)
            if (config, seed) not in trunk_names:
                trunk_names[config, seed] = job.recipe.trunk
            identity = job.identity
            trunks.setdefault(trunk_names[config, seed], {}).setdefault(identity, job)
            rows.append((identity, names[config] | {"winner_seed": seed not in choosing[horizon]}))
        for horizon, config, decision, reason in search.decisions:
            decisions.append(
                names[config] | {"horizon": horizon, "decision": decision, "reason": reason}
            )
        pending += [sweep.estimate_pending(line, runs, allowance) for runs in search.pending]
    decided = all(search.decided for _, search in searches)
    return Section(
        runs=[run for trunk, jobs in trunks.items() for run in _chain(sweep, trunk, jobs, decided)],
        data={sweep.data.identity: sweep.data},
        rows=rows,
        decisions=decisions,
        pending=pending,
        decided=decided,
        budget=budgeting,
    )


def _chain(sweep: Sweep, trunk: str, jobs: dict[str, PretrainJob], decided: bool) -> Iterator[Run]:
    """A trunk's runs from the shortest to the longest, each continuing the one before it."""
    store, data, parent = sweep.context.store, (sweep.data.identity,), None
    trunk_steps = [state.step for state in saved_states(store, trunk)]
    ordered = sorted(jobs, key=lambda identity: jobs[identity].recipe.horizon)
    missing = [identity for identity in ordered if not store.has(identity)]
    has_diverged = False
    for shorter, identity in itertools.pairwise([None, *ordered]):
        assert identity
        job, cached = jobs[identity], identity not in missing
        if not cached:
            ends_chain = decided and identity == missing[-1]
            job = job.model_copy(update={"ends_chain": ends_chain, "shorter": shorter})
            if shorter not in missing:
                has_diverged = trunk_divergence(store, shorter) is not None
        recipe, rates = job.recipe, job.recipe.rates
        usable = [step for step in trunk_steps if step <= rates.fork]
        if not cached:
            usable += [state.step for state in saved_states(store, identity)]
        to_train = (rates.steps - max(usable, default=0)) * recipe.batch_tokens
        if has_diverged and not cached:
            to_train = 0
        yield Run(identity, job, cached, data, parent, recipe.tokens, to_train)
        if not cached and rates.fork:
            parent = identity
            trunk_steps.append(rates.fork)
