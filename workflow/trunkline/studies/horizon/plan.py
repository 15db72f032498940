"""A horizon sweep's runs: those that its searches ask for so far, chained trunk by trunk."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.section import Run, Section, Unpaid
from trunkline.spec.functions import OPTION
from trunkline.spec.jobs import Allowance
from trunkline.studies.horizon.budget.budgeting import Budgeting
from trunkline.studies.horizon.budget.choices import budgeting_of
from trunkline.studies.horizon.chains import chained
from trunkline.studies.horizon.following import Searched, following, only_bound
from trunkline.studies.horizon.lines import Candidate, Config, Line, candidate_order, lines_of
from trunkline.studies.horizon.measure import unshared_measure
from trunkline.studies.horizon.search import prospects
from trunkline.studies.horizon.search.policies import tuning_seeds
from trunkline.studies.horizon.search.state import PendingRuns, Search
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.horizon.sweep import Sweep

# The table shows these settings even where they are not tuned.
ALWAYS_SHOWN = ("lr", "beta1", "beta2")


def plan_horizon(context: Context, study: HorizonStudy) -> Section:
    lines = lines_of(study, context.place("horizon"))
    sweep = Sweep(context, study, lines)
    budgeting = budgeting_of(sweep, study.budget) if study.budget else None
    searches = _searches(sweep, budgeting)
    section = _section(sweep, searches, budgeting)
    return replace(section, play_out=functools.partial(_played_out, sweep, searches, budgeting))


def _played_out(
    sweep: Sweep, searches: list[Searched], budgeting: Budgeting | None
) -> Iterator[Section]:
    """The section as it might end, several times over."""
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


def _bound(sweep: Sweep, line: Line, search: Search, allowance: Allowance | None) -> list[Unpaid]:
    """All that a line's search can still ask for. Under a budget, it keeps within its share."""
    study = sweep.study

    def priced(pending: list[PendingRuns]) -> list[Unpaid]:
        return [sweep.estimate_pending(line, runs, allowance) for runs in pending]

    winner_seeds = len(study.winner_seeds or ())
    most = priced(prospects.most_pending(search, study.prune, winner_seeds))
    if search.allowance is None:
        return most
    of_winners = (winner_seeds * search.span(search.configs[0], h).tokens for h in search.horizons)
    return prospects.within(
        most, sum(runs.tokens or 0 for runs in search.pending) + sum(of_winners)
    )


def _searches(sweep: Sweep, budgeting: Budgeting | None) -> list[Searched]:
    """Each line with its search. The lines of one model are searched together."""
    done: list[Searched] = []
    numbered = enumerate(sweep.lines)
    for model, lines in itertools.groupby(numbered, lambda pair: pair[1].names.get("model")):
        opened = []
        for number, line in lines:
            search = budgeting.opening(number) if budgeting else sweep.opening(line)
            opened.append(
                following(sweep, line, search, done) if line.start_from else (line, search)
            )
        # A line whose smaller model found no winner is left out.
        kept = [pair for pair in opened if pair]
        waiting = [search for _, search in kept if not search.decided]
        if kept:
            sweep.prune(model, [search for _, search in kept])
        for search in waiting:
            only_bound(search)
        done += kept
    return done


def _names(sweep: Sweep, line: Line, config: Config) -> dict[str, Any]:
    """What the tables say of a configuration beside its recipe: its line and its settings."""
    settings = line.settings(config)
    settings["micro_batch"] = sweep.trunk_recipe(line, config).micro_batch
    shown = {}
    for name in (*ALWAYS_SHOWN, *sweep.columns):
        # An option can be of any type, or absent from a line, so its column is text.
        shown[name] = str(settings.get(name, "")) if name.startswith(OPTION) else settings[name]
    return line.names | {"settings": shown}


def _line_facts(sweep: Sweep, line: Line) -> dict[str, Any]:
    """What the tables need of a line's rows under the keys that only some studies have."""
    facts: dict[str, Any] = {}
    if sweep.study.corpora:
        # With an empty identity for a corpus that this line does not read.
        facts["corpora"] = dict.fromkeys(sweep.study.corpora, "") | sweep.corpora.identities(line)
    if line.unit == "flops":
        facts["in_flops"] = True
    if sweep.baseline_part:
        facts["baseline"] = line.names[sweep.baseline_part] == sweep.study.baseline
    if sweep.study.prune == "model":
        facts["prune"] = "model"
    if sweep.measure:
        facts["choose_by"] = list(sweep.measure)
    return facts


def _choosing_seeds(study: HorizonStudy, search: Search) -> dict[float, list[int]]:
    """The seeds that choose each horizon's winner."""
    seeds = dict.fromkeys(search.horizons, study.seeds)
    if study.budget and study.prune == "none":
        # A budget can give some configurations more seeds than others.
        seeds |= tuning_seeds(run for run in search.asked if run.seed in study.seeds)
    return seeds


def _section(sweep: Sweep, searches: list[Searched], budgeting: Budgeting | None) -> Section:
    allowance = budgeting.allowance if budgeting else None
    # The runs of each trunk, by identity. Lines can share runs and trunks, which are trained once.
    trunks: dict[str, dict[str, Run]] = {}
    rows, decisions = [], []
    pending: list[Unpaid] = []
    reserved: list[Unpaid] = []
    for line, search in searches:
        names = functools.cache(functools.partial(_names, sweep, line))
        facts, data = _line_facts(sweep, line), sweep.corpora.read_by(line)
        choosing = _choosing_seeds(sweep.study, search)
        # A trunk's name is a digest, so it is taken once and not for every horizon.
        trunk_names: dict[tuple[Config, int], str] = {}
        for candidate in sorted(search.asked, key=candidate_order):
            config, seed, horizon = candidate
            job = sweep.job(line, candidate, allowance)
            if (config, seed) not in trunk_names:
                trunk_names[config, seed] = job.recipe.trunk
            identity = job.identity
            run = Run(identity, job, sweep.context.store.has(identity), data, line=line.name)
            if sweep.context.study.retrain:
                run = sweep.scorer.if_retrained(run)
            trunks.setdefault(trunk_names[config, seed], {}).setdefault(identity, run)
            row = names(config) | facts | {"winner_seed": seed not in choosing[horizon]}
            rows.append((identity, row | {"horizon": horizon}))
        for horizon, config, decision, reason in search.decisions:
            decisions.append(
                names(config) | {"horizon": horizon, "decision": decision, "reason": reason}
            )
        pending += _bound(sweep, line, search, allowance)
        if budgeting:
            reserved += [sweep.estimate_pending(line, runs, allowance) for runs in search.pending]
    decided = all(search.decided for _, search in searches)
    chains = [list(chained(sweep.trunks, runs.values(), decided)) for runs in trunks.values()]
    runs = [run for chain in chains for run in chain]
    if budgeting and budgeting.budget.tokens:
        asked = sum(run.tokens_to_train for run in runs)
        pending = prospects.within(pending, budgeting.remaining - asked)
    section = Section(
        runs=runs,
        data=sweep.corpora.jobs,
        rows=rows,
        decisions=decisions,
        pending=pending,
        reserved=reserved,
        decided=decided,
        budget=budgeting,
        warnings=[*sweep.corpora.warnings, *_measure_warnings(sweep), *_twin_warnings(sweep)],
    )
    return _with_evaluations(sweep, section, chains) if sweep.scorer.evaluations else section


def _measure_warnings(sweep: Sweep) -> Iterator[str]:
    place, evaluations = sweep.context.place("horizon"), sweep.scorer.evaluations
    for words in unshared_measure(sweep.study, sweep.lines, evaluations):
        if not evaluations and sweep.context.study.keep.weights == "none":
            raise InputError(f"{place}: {words} No weights are kept, so it cannot be added later.")
        yield f"{place}: {words}"


def _twin_warnings(sweep: Sweep) -> Iterator[str]:
    for twins in sweep.twins():
        first, second = (", ".join(line.names.values()) for line in twins)
        yield (
            f'{sweep.context.place("horizon")}: the lines "{first}" and "{second}" have the same '
            "recipes, so they are the same runs under two names"
        )


def _retraining(sweep: Sweep, chain: list[Run]) -> list[Run]:
    """Those of a trunk's runs that lack an evaluation, as they would be trained again."""
    lacking = {run.identity for run in chain if run.scoring.lacking}
    if not lacking:
        return []
    again = map(sweep.scorer.if_retrained, chain)
    return [run for run in chained(sweep.trunks, again, True) if run.identity in lacking]


def _with_evaluations(sweep: Sweep, section: Section, chains: list[list[Run]]) -> Section:
    scorer, corpora = sweep.scorer, sweep.corpora.named
    planned, checks = scorer.checks(corpora, sweep.corpora.shortest_context)
    chains = [list(map(sweep.with_scoring, chain)) for chain in chains]
    runs = {run.identity: run for chain in chains for run in chain}
    refusal = None
    chosen = sweep.study.choose_by
    if any(chosen in run.scoring.lacking for run in runs.values()):
        refusal = (
            f'{sweep.context.place("horizon.choose_by")}: some runs lack "{chosen}", and their '
            "weights are gone, so no winner can be picked. To train them again, add "
            "`--config retrain=true`."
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
        retraining=[run for chain in chains for run in _retraining(sweep, chain)],
        warnings=section.warnings + scorer.warnings(corpora, planned),
        refusal=refusal,
    )
