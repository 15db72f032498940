"""A sweep's winners, as a later stage starts from them.

A winner is found from the section's own rows, by the same rule as in the tables, and is unknown
until all that have a say are in. Until then, the runs of another configuration stand in, so that
the later stage can be checked and priced.
"""

from collections import defaultdict
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.section import Section, WinningLine
from trunkline.spec.recipes import Recipe
from trunkline.spec.sources import WinnerName
from trunkline.store.evaluations import lacks_weights_for
from trunkline.sweep.lines import Candidate, Line, baseline_lines
from trunkline.sweep.measure import stored_score
from trunkline.sweep.search import ranking
from trunkline.sweep.trainable import Trainable

# By seed: a run's identity, and its row.
Seeds = dict[int, tuple[str, dict[str, Any]]]


def _chosen(lines: list[Line], name: WinnerName, place: str) -> list[Line]:
    def words(line: Line) -> set[str]:
        earlier = line.names.get("parent_line", "").split()
        return {*line.names.values(), *line.parts.values(), *earlier}

    found = [line for line in lines if set(name.winner or ()) <= words(line)]
    if not found or (len(found) > 1 and not name.stage):
        known = "; ".join(", ".join(filter(None, line.names.values())) for line in lines)
        hint = ' To go on from each of them, add "stage: horizon".' if found else ""
        raise InputError(f"{place}.winner: this names {len(found)} lines, of these: {known}.{hint}")
    return found


def _loss(trainable: Trainable[Any], identity: str, row: dict[str, Any]) -> float | None:
    store, measure = trainable.context.store, trainable.measure
    if not measure:
        return trainable.loss(store.read(identity).result) if store.has(identity) else None
    score = stored_score(store, identity, row["evaluations"], measure)
    return None if score is None else measure.as_loss(score)


def _winner(
    trainable: Trainable[Any], section: Section, line: Line, horizon: float
) -> Seeds | None:
    """Find the winner's completed runs, none if no configuration can win, or None if not known."""
    store = trainable.context.store
    again = (run for run in section.missing if store.has(run.identity))
    lacks = (lacks_weights_for(store, r.identity, getattr(r.job, "again_for", ())) for r in again)
    if not section.decided or any(lacks):
        return None
    runs: dict[str, Seeds] = defaultdict(dict)
    losses: dict[str, list[float]] = defaultdict(list)
    for identity, row in section.rows:
        if line.names.items() <= row.items() and row["horizon"] == horizon:
            runs[repr(row["settings"])][row["seed"]] = identity, row
    for config, seeds in runs.items():
        for identity, row in (run for run in seeds.values() if not run[1]["winner_seed"]):
            # A lone configuration has nothing to win against.
            loss = _loss(trainable, identity, row) if len(runs) > 1 else 0.0
            if loss is None:
                return None
            losses[config].append(loss)
    winner = next(iter(ranking(losses, max(map(len, losses.values()), default=0))), None)
    won = runs[winner] if winner else {}
    if not all(store.has(identity) for identity, _ in won.values()):
        return None
    return {s: run for s, run in won.items() if store.read(run[0]).result["status"] == "completed"}


def winning_lines(
    trainable: Trainable[Any], section: Section, name: WinnerName, place: str
) -> list[WinningLine]:
    """Find the winner of each line that a study names. A line that has none does not go on."""
    keys = trainable.keys
    if trainable.context.study.keep.weights == "none":
        raise InputError(f'{place}: with "keep.weights: none" the winner would have no weights')
    lines = _chosen(trainable.lines, name, place)
    parts = dict.fromkeys(part for line in lines for part in line.names)
    apart = [part for part in parts if len({line.names.get(part) for line in lines}) > 1]
    baselines = baseline_lines(keys.baseline, trainable.lines, place) if keys.baseline else set()
    recipes, found = {run.identity: run.job.recipe for run in section.runs}, []
    for line in lines:
        horizons = [each for each in line.horizons if each not in line.stops]
        horizon = name.horizon or horizons[-1]
        if horizon not in horizons:
            known = ", ".join(f"{each:g}" for each in horizons)
            raise InputError(f"{place}.horizon: that line has the horizons {known}")
        won = _winner(trainable, section, line, horizon)
        if won == {}:
            continue
        runs: dict[int, Recipe] = {
            seed: recipes[run[0]] for seed, run in sorted((won or {}).items())
        }
        fresh = [seed for seed in runs if won and won[seed][1]["winner_seed"]]
        handover = trainable.handover(line, next(iter(runs.values()), None), place)
        if not won:
            fresh, config = keys.fresh_seeds, line.configs[0]
            seeds = (*keys.all_seeds, *fresh)
            runs = {s: trainable.recipe(line, Candidate(config, s, horizon)) for s in seeds}
        label = " ".join(filter(None, (line.names.get(part) for part in apart)))
        found.append(WinningLine(label, line.name in baselines, runs, bool(won), fresh, handover))
    if not found:
        raise InputError(
            f'{place}: "{trainable.section}" has no winner to start from. Its runs have diverged, '
            "or gave nothing to rank them by."
        )
    return found
