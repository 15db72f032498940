"""The finetune section's runs: those that its searches ask for so far, and its base models."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.section import Run, Section, Unpaid
from trunkline.spec.base import leaves
from trunkline.spec.combinations import model_sizes
from trunkline.spec.jobs import DataJob, FinetuneJob
from trunkline.spec.parts import FreshModel
from trunkline.spec.recipes import RunSource
from trunkline.studies.finetune.configs import Configuration, configurations, label, lines_of
from trunkline.studies.finetune.grid import axes_of
from trunkline.studies.finetune.spec import FinetuneStudy
from trunkline.studies.finetune.sweep import STOPS, WHOLE, FinetuneSweep
from trunkline.studies.horizon.lines import Config, candidate_order
from trunkline.studies.horizon.search import prospects
from trunkline.studies.horizon.search.policies import prune
from trunkline.studies.horizon.search.state import Search

Lines = Mapping[str, Sequence[Configuration]]
HOLD_OUT = 'Add "validation_fraction" to its data, or name an evaluation under "choose_by"'


def _warnings(sweep: FinetuneSweep, lines: Lines) -> Iterator[str]:
    study, place = sweep.study, sweep.context.place("finetune")
    validates = all(config.recipe.validations for config in sweep.configs.values())
    if study.prune != "none" and not validates:
        raise InputError(f'{place}.prune: it needs rows to validate on. Add "validation_fraction".')
    if len(sweep.configs) > 1 and not (validates or study.choose_by):
        yield f"{place}: nothing is held out, so no run can win. {HOLD_OUT}."
    if len(lines) > 1:
        yield (
            f"{place}: these validate on different tokens, so each gets a winner of its own: "
            f'{"; ".join(lines)}. To rank them all, name an evaluation under "choose_by".'
        )
    always_tuned = set.intersection(*(set(axes_of(grid)) for grid in study.grids))
    for key in sorted(always_tuned & leaves(study.base).keys()):
        if not key.startswith(("model.", "data.")):
            yield f'{place}: "{key}" is in the grid, so its value beside the grid is not used'


def _names(sweep: FinetuneSweep, line: str, key: Config) -> dict[str, Any]:
    config = sweep.configs[key]
    names = {"base": config.base, "line": line, "settings": config.settings, "tuned": sweep.tuned}
    names["configuration"] = label(config.settings, sweep.tuned)
    return names | {"choose_by": list(sweep.measure)} if sweep.measure else names


def _decisions(sweep: FinetuneSweep, searches: Mapping[str, Search]) -> Iterator[dict[str, Any]]:
    for line, search in searches.items():
        for percent, key, decision, reason in search.decisions:
            made = {"percent": percent, "decision": decision, "reason": reason}
            yield {"line": line, **sweep.configs[key].settings, **made}


def _pending(sweep: FinetuneSweep, search: Search) -> Iterator[Unpaid]:
    for percent, runs, begun, _ in prospects.most_pending(search, sweep.study.prune):
        yield sweep.pending(search.configs, runs, percent, begun or 0)


def _played_out(
    sweep: FinetuneSweep, lines: Lines, data: dict[str, DataJob], real: Mapping[str, Search]
) -> Iterator[Section]:
    """The section as it might end, several times over."""
    for play in range(prospects.plays([sweep.opening(line) for line in lines.values()])):
        searches = {name: sweep.opening(line) for name, line in lines.items()}
        for name, search in searches.items():
            known = prospects.known_losses(real[name]) if real else {}
            search.outcome = prospects.made_up(search, known, play)
        section = _searched(sweep, searches, data)
        # A run goes on from where it was stopped.
        runs, reached = [], dict[str, int]()
        for run in section.missing:
            assert isinstance(run.job, FinetuneJob)
            whole = run.job.recipe.whole.identity
            tokens = min(run.tokens_to_train, run.tokens_from_scratch - reached.get(whole, 0))
            runs.append(replace(run, tokens_to_train=tokens))
            reached[whole] = run.tokens_from_scratch
        yield replace(section, runs=runs + [run for run in section.runs if run.cached])


def _searched(
    sweep: FinetuneSweep, searches: Mapping[str, Search], data: dict[str, DataJob]
) -> Section:
    prune(list(searches.values()), sweep.study.prune)
    runs: dict[str, Run] = {}
    # A row for each configuration and seed, from the run that went furthest.
    rows, bases = {}, set()
    for line, search in searches.items():
        order = sorted(search.asked, key=lambda run: (run.horizon, *candidate_order(run)))
        for candidate in order:
            run, names = sweep.run(candidate), _names(sweep, line, candidate.config)
            if sweep.scorer.evaluations:
                names["evaluations"] = run.scoring.identities
            is_pretrained = not isinstance(sweep.configs[candidate.config].recipe.model, FreshModel)
            if run.scoring.identities and is_pretrained:
                base, identities, jobs = sweep.scorer.of_the_base(run)
                names["scored_base"] = {"identity": base, "evaluations": identities}
                if base not in bases:
                    scoring = replace(
                        run.scoring, jobs=run.scoring.jobs + jobs, of_the_base=identities
                    )
                    run = replace(run, scoring=scoring)
                bases.add(base)
            runs.setdefault(run.identity, run)
            rows[line, candidate.config, candidate.seed] = (run.identity, names)
    return Section(
        runs=list(runs.values()),
        data=data,
        rows=list(rows.values()),
        decisions=list(_decisions(sweep, searches)),
        pending=[unpaid for search in searches.values() for unpaid in _pending(sweep, search)],
        decided=all(search.decided for search in searches.values()),
        retraining=[run for run in runs.values() if run.scoring.lacking and not _stops(run)],
    )


def _stops(run: Run) -> bool:
    return bool(getattr(run.job.recipe, "stop_after", None))


def _waiting(sweep: FinetuneSweep, data: dict[str, DataJob]) -> Section:
    """The section while the sweep whose winner it starts from goes on."""
    seeds = len(sweep.study.all_seeds)
    stops = (WHOLE,) if sweep.study.prune == "none" else STOPS
    pending = [sweep.pending([key], seeds, stop, 0) for key in sweep.configs for stop in stops]
    return Section(runs=[], data=data, rows=[], pending=pending, decided=False, waits_for="horizon")


def _refusal(sweep: FinetuneSweep, section: Section) -> str | None:
    place, chosen = sweep.context.place("finetune"), sweep.study.choose_by
    if any(chosen in run.scoring.lacking for run in section.runs):
        return (
            f'{place}.choose_by: some runs lack "{chosen}", and their weights are gone, so no '
            "winner can be picked. To train them again, add `--config retrain=true`."
        )
    for run in section.missing:
        model = getattr(run.job.recipe, "model", None)
        if isinstance(model, RunSource) and not sweep.store.weights_path(model.run).is_dir():
            name = model.run[:12]
            return f"{place}.model: the weights of {name} are gone. Run `trunkline forget {name}`."
    return None


def _positions(sweep: FinetuneSweep) -> int | None:
    """The shortest context of any of its models, if that is known."""
    found = []
    for config in sweep.configs.values():
        is_fresh = isinstance(config.recipe.model, FreshModel)
        sizes = model_sizes(sweep.context.models.config(config.recipe.model))
        found.append(config.recipe.max_length if is_fresh else sizes.get("positions", 0))
    return min(found) or None


def plan_finetune(context: Context, study: FinetuneStudy) -> Section:
    configs = configurations(context, study)
    sweep, lines = FinetuneSweep(context, study, configs), lines_of(configs, study)
    warnings = list(_warnings(sweep, lines))
    data = {config.arm.data.identity: config.arm.data for config in configs if config.arm.data}
    corpora = {identity: ("the fine-tune", job) for identity, job in data.items()}
    planned, checks = sweep.scorer.checks(corpora, _positions(sweep))
    data |= sweep.scorer.items
    waits = any(config.waits for config in configs)
    searches = {} if waits else {name: sweep.opening(line) for name, line in lines.items()}
    section = _waiting(sweep, data) if waits else _searched(sweep, searches, data)
    return replace(
        section,
        play_out=functools.partial(_played_out, sweep, lines, data, searches),
        inputs=planned,
        checks=checks,
        warnings=warnings + sweep.scorer.warnings(corpora, planned),
        refusal=_refusal(sweep, section),
    )
