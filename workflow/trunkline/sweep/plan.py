"""Planning a sweep: from a `Trainable` to the `Section` of runs that its searches ask for so far.

Each line's search is replayed against the store until it needs a loss that is not in. The runs that
it has asked for by then are chained trunk by trunk, and given their evaluations. While any search
is undecided, the section also has a bound on what is to come. The workflow trains what is missing
and plans again, and each such turn is a round.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.scoring import Scorer, refuse_too_many_scores
from trunkline.plan.section import Run, RunsToCome, Section
from trunkline.sweep import prospects
from trunkline.sweep.budget import Budgeting, budgeting_of
from trunkline.sweep.lines import Candidate, Line, baseline_lines, candidate_order
from trunkline.sweep.onward import winning_lines
from trunkline.sweep.policies import tuning_seeds
from trunkline.sweep.search import PendingRuns, Search, method_of
from trunkline.sweep.sweep import Sweep
from trunkline.sweep.trainable import Trainable
from trunkline.sweep.verdicts import Rival, contests, looks, seed_until_decided

Searched = tuple[Line, Search]
# A row of a section's table: the identity of its run, and what the study says of it.
Row = tuple[str, dict[str, Any]]


def plan_sweep(trainable: Trainable[Any]) -> Section:
    _check(trainable)
    sweep, budget = Sweep(trainable), trainable.keys.budget
    budgeting = budgeting_of(sweep, budget) if budget else None
    sweep.allowance = budgeting.allowance if budgeting else None
    searches = _searches(sweep, budgeting)
    section = _section(sweep, searches, budgeting)
    return replace(
        section,
        starts_from=trainable.starts_from,
        waits=trainable.waits,
        winners=functools.partial(winning_lines, trainable, section),
        warnings=[
            *trainable.warnings,
            *_warnings(trainable),
            *_unused_margin(sweep, searches),
            *section.warnings,
        ],
        possible_ends=functools.partial(_possible_ends, sweep, searches, budgeting),
    )


def _check(trainable: Trainable[Any]) -> None:
    keys, lines, place = trainable.keys, trainable.lines, trainable.place
    if any(line.lattices for line in lines):
        if keys.budget and keys.prune != "model":
            raise InputError(
                f'{place}: a "budget" cannot price the runs that "extend" has yet to choose, '
                'except with "prune: model"'
            )
        if keys.prune == "lr_ceiling":
            raise InputError(
                f'{place}: "extend" works with the policies none, race and model, not lr_ceiling'
            )
    if trainable.scorer:
        runs = sum(line.most_configs * (len(line.horizons) - len(line.stops)) for line in lines)
        refuse_too_many_scores(trainable.context, runs * len(keys.all_seeds))


def _warnings(trainable: Trainable[Any]) -> Iterator[str]:
    keys, lines, place = trainable.keys, trainable.lines, trainable.place
    has_a_choice = any(len(line.configs) > 1 for line in lines)
    if keys.budget and has_a_choice and "prune" not in keys.model_fields_set:
        yield (
            f'{place}.budget: with no "prune", it chooses all runs before it has seen a loss. '
            '"prune: model" finds better settings for the same cost. To keep this choice and not '
            'hear of it again, write "prune: none".'
        )
    seen: dict[Hashable, Line] = {}
    for line in lines if len(lines) > 1 else ():
        firsts = (Candidate(config, 0, line.horizons[-1]) for config in line.configs)
        recipes = frozenset(trainable.recipe(line, first).identity for first in firsts)
        twin = seen.setdefault((recipes, tuple(line.horizons)), line)
        if twin is not line and not (line.waits_for or twin.waits_for):
            first, second = (", ".join(filter(None, each.names.values())) for each in (twin, line))
            yield (
                f'{place}: the lines "{first}" and "{second}" have the same recipes, so they are '
                "the same runs under two names"
            )


def _rivals(sweep: Sweep, searches: list[Searched]) -> list[Rival]:
    cells = _line_cells(sweep.trainable)
    return [
        Rival(line, search, bool(own.get("baseline")), own.get("validated_on"))
        for line, search in searches
        if not line.is_trial
        for own in [cells[line.name]]
    ]


def _unused_margin(sweep: Sweep, searches: list[Searched]) -> Iterator[str]:
    rule, trainable = sweep.keys.until_decided, sweep.trainable
    if rule and not contests(_rivals(sweep, searches), bool(trainable.measure)):
        yield (
            f'{trainable.place}.winner_seeds: no two lines are compared, so "margin" decides '
            f"nothing, and each winner gets {looks(rule.most)[0]} fresh seeds. Sizes are compared "
            'if one is the "baseline", and other data or tokens under "choose_by".'
        )


def _searches(sweep: Sweep, budgeting: Budgeting | None) -> list[Searched]:
    """Take each line's search as far as it can go. The lines of one group go together."""
    groups: dict[str, list[tuple[int, Line]]] = {}
    trials = sweep.trainable.trials
    for number, line in enumerate([*trials, *sweep.lines], -len(trials)):
        groups.setdefault(line.group, []).append((number, line))
    done: list[Searched] = []
    for lines in groups.values():
        begun = []
        for number, line in lines:
            search = budgeting.opening(number) if budgeting else sweep.opening(line)
            search.decided = not sweep.trainable.waits or bool(sweep.pretended_outcome)
            begun.append(sweep.trainable.begin(line, search, done, sweep.opening))
        kept = [pair for pair in begun if pair]
        waiting = [search for _, search in kept if not search.decided]
        if kept:
            sweep.prune(kept[0][0], [search for _, search in kept])
        for search in waiting:
            # It cannot know its runs yet, so what it has asked for only bounds their cost.
            search.pending += [PendingRuns(run.horizon, 1, None) for run in search.asked]
            search.asked, search.decisions, search.decided = {}, [], False
        done += kept
    rule = sweep.keys.until_decided
    if rule and all(search.decided for _, search in done):
        shared_measure = bool(sweep.trainable.measure)
        seed_until_decided(
            _rivals(sweep, done), sweep.keys.fresh_seeds, rule.margin, shared_measure
        )
    return done


def _possible_ends(
    sweep: Sweep, searches: list[Searched], budgeting: Budgeting | None
) -> Iterator[Section]:
    """Plan the section as it might end, several times over, on losses that are made up."""
    known = {line.name: prospects.known_losses(search) for line, search in searches}
    for play in range(prospects.plays([search for _, search in searches])):

        def outcome(line: Line, search: Search, play: int = play) -> Callable[[Candidate], float]:
            return prospects.made_up(search, known.get(line.name, {}), play)

        sweep.pretended_outcome = outcome
        try:
            played = _searches(sweep, budgeting)
        finally:
            sweep.pretended_outcome = None
        yield _section(sweep, played, budgeting)


def _bound(sweep: Sweep, line: Line, search: Search) -> list[RunsToCome]:
    """Bound all that a line's search can still ask for. Under a budget, it keeps to its share."""
    fresh = len(sweep.fresh_seeds(line))
    pending = prospects.most_pending(search, sweep.policy(line), fresh)
    most = [sweep.estimate_pending(line, runs) for runs in pending]
    if search.allowance is None:
        return most
    of_winners = sum(fresh * search.span(search.configs[0], h).tokens for h in search.reported)
    return prospects.within(most, sum(runs.tokens or 0 for runs in search.pending) + of_winners)


def _line_cells(trainable: Trainable[Any]) -> dict[str, dict[str, Any]]:
    """Give each line, by its name, the cells that only some studies' tables have."""
    keys, lines = trainable.keys, trainable.lines
    cells: dict[str, dict[str, Any]] = {line.name: {} for line in lines}
    baselines = baseline_lines(keys.baseline, lines, trainable.place) if keys.baseline else ()
    numbers: dict[object, int] = {}
    for line in lines:
        own = cells[line.name]
        if baselines:
            own["baseline"] = line.name in baselines
        if keys.prune == "model":
            own["prune"] = "model"
        if keys.until_decided:
            own |= {"margin": keys.until_decided.margin, "most_seeds": keys.until_decided.most}
        if trainable.measure:
            own["choose_by"] = json.loads(json.dumps(trainable.measure))
        if line.names.keys() & {"line", "parent_line"}:
            own["validated_on"] = numbers.setdefault(trainable.validated_on(line), len(numbers) + 1)
    return cells


def _choosing_seeds(sweep: Sweep, search: Search) -> dict[float, list[int]]:
    """Find the seeds that choose each horizon's winner."""
    keys = sweep.keys
    seeds = dict.fromkeys(search.horizons, keys.all_seeds)
    if keys.budget and keys.prune == "none":
        # A budget can give some configurations more seeds than others.
        seeds |= tuning_seeds(run for run in search.asked if run.seed in keys.all_seeds)
    return seeds


def _section(sweep: Sweep, searches: list[Searched], budgeting: Budgeting | None) -> Section:
    trainable, scorer, of_lines = (
        sweep.trainable,
        sweep.trainable.scorer,
        _line_cells(sweep.trainable),
    )
    # The runs of each trunk, by identity. Lines can share runs and trunks, which are trained once.
    trunks: dict[str, dict[str, Run]] = {}
    rows: dict[Hashable, Row] = {}
    decisions: list[dict[str, Any]] = []
    pending: list[RunsToCome] = []
    reserved: list[RunsToCome] = []
    for line, search in searches:
        cells = functools.cache(functools.partial(trainable.cells, line))
        choosing, in_grid = _choosing_seeds(sweep, search), Counter(map(method_of, line.configs))
        for candidate in sorted(search.asked, key=candidate_order):
            config, seed, horizon = candidate
            run = sweep.run(line, candidate)
            if scorer and sweep.context.study.retrain:
                run = scorer.if_retrained(run)
            trunks.setdefault(sweep.trunk(line, config, seed), {}).setdefault(run.identity, run)
            if line.is_trial:
                continue
            row = line.names | cells(config) | of_lines[line.name]
            row |= {"winner_seed": seed not in choosing[horizon], "horizon": horizon, "seed": seed}
            row["grid_configs"] = in_grid[method_of(config)]
            # A run that went on takes the row that it had when it was stopped.
            end = line.horizons[-1] if horizon in line.stops else horizon
            rows[line.name, config, seed, end] = run.identity, row
        for made in () if line.is_trial else search.decisions:
            said = {"horizon": made.horizon, "decision": made.decision, "reason": made.reason}
            decisions.append(line.names | cells(made.config) | said)
        pending += _bound(sweep, line, search)
        if budgeting:
            reserved += [sweep.estimate_pending(line, runs) for runs in search.pending]
    decided = all(search.decided and not search.pending for _, search in searches)
    chains = [list(sweep.chained(runs.values(), decided)) for runs in trunks.values()]
    runs = [run for chain in chains for run in chain]
    if budgeting and budgeting.budget.tokens:
        asked = sum(run.tokens_to_train for run in runs)
        pending = prospects.within(pending, budgeting.remaining - asked)
    section = Section(
        runs=runs,
        data=trainable.data,
        rows=list(rows.values()),
        decisions=decisions,
        pending=pending,
        reserved=reserved,
        decided=decided,
        budget=budgeting,
    )
    if scorer and scorer.evaluations:
        section = _with_evaluations(sweep, scorer, section, chains)
    return trainable.completed(section)


def _retraining(sweep: Sweep, scorer: Scorer, chain: list[Run]) -> list[Run]:
    """Plan those of a trunk's runs that lack an evaluation as they would be trained again."""
    lacking = {run.identity for run in chain if run.scoring.lacking}
    again = sweep.chained(map(scorer.if_retrained, chain), True) if lacking else ()
    return [run for run in again if run.identity in lacking]


def _with_evaluations(
    sweep: Sweep, scorer: Scorer, section: Section, chains: list[list[Run]]
) -> Section:
    trainable, corpora = sweep.trainable, sweep.trainable.corpora()
    planned, checks = scorer.checks(corpora, trainable.shortest_context())
    chains = [list(map(sweep.with_scoring, chain)) for chain in chains]
    runs = {run.identity: run for chain in chains for run in chain}
    refusal = None
    lacking = {name for run in runs.values() for name in run.scoring.lacking}
    parts = trainable.measure.parts if trainable.measure else ()
    for chosen in (name for name, _ in parts if name in lacking):
        refusal = (
            f'{trainable.place}.choose_by: some runs lack "{chosen}", and their weights are gone, '
            "so no winner can be picked. To train them again, add `--config retrain=true`."
        )
    rows = [
        (key, names | {"evaluations": runs[key].scoring.identities}) for key, names in section.rows
    ]
    return replace(
        section,
        runs=list(runs.values()),
        data=section.data | scorer.items,
        rows=rows,
        inputs=planned,
        checks=checks,
        retraining=[run for chain in chains for run in _retraining(sweep, scorer, chain)],
        warnings=scorer.warnings(corpora, planned),
        refusal=refusal,
    )
