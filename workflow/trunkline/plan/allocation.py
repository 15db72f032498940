"""What `trunkline plan` reports of a section: its cost, and whether its runs fit the card.

The estimates of `cost.py` are summed by line and in all, in the terms in which compute time is
requested. While pruning is undecided the sums are upper bounds, and an expected cost is added,
which is the mean over simulated endings of the search. A run that surely exceeds the card's memory
is told apart from one that only may.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from trunkline.base.cards import CARDS, GIB
from trunkline.plan import cost
from trunkline.plan.cost import Priced
from trunkline.plan.section import Run, Section
from trunkline.spec.training_jobs import TrainingJob
from trunkline.store.prepared import prepared_meta
from trunkline.store.store import Store

# The count of a run's memory can be this far above the truth.
MEMORY_ERROR = 1.25
LARGEST_CARD = max(CARDS, key=lambda card: card.gib)


def _unlike(runs: list[Run]) -> list[TrainingJob]:
    """Pick one job for each distinct speed and size among these runs."""
    return list({run.job.rate_key: run.job for run in runs}.values())


def _lines(section: Section) -> dict[str, list[Run]]:
    found = defaultdict(list)
    for run in [*section.runs, *(run for run, _ in section.pending)]:
        found[run.line].append(run)
    return found


def _line_cost(
    store: Store, section: Section, runs: list[Run], due: list[Priced]
) -> dict[str, Any]:
    name, jobs = runs[0].line, _unlike(runs)
    need = max(
        filter(None, (cost.card_need(store, job) for job in jobs)),
        default=None,
        key=lambda n: n.bytes,
    )
    pending = sum(times for run, times in section.pending if run.line == name)
    return {
        "name": name,
        "params": max(
            filter(None, (cost.costs_of(store, job).parameters() for job in jobs)), default=None
        ),
        "runs": sum(run.line == name for run in section.runs) + pending,
        "tokens": sum(each.times * each.run.tokens_to_train for each in due),
        **cost.by_device(due),
        "hours_are_a_guess": any(e.source.is_a_guess for each in due for e in each.estimates),
        "gpu_memory_bytes": need and need.bytes,
        "micro_batch": need and need.micro_batch,
    }


def _expected(store: Store, section: Section) -> dict[str, Any]:
    """Average the cost over the simulated endings of an undecided section, in all and by line."""
    assert section.possible_ends
    played, by_line = [], defaultdict[str, dict[str, float]](lambda: defaultdict(float))
    for ended in section.possible_ends():
        due = list(cost.priced(store, ended))
        figures = {
            **ended.cost(),
            **cost.by_device(due),
            "disk_bytes": cost.disk_bytes(store, ended),
        }
        played.append(figures | _validating(due))
        for run in ended.runs:
            by_line[run.line]["runs"] += 1
        for each in due:
            by_line[each.run.line]["tokens"] += each.run.tokens_to_train
            by_line[each.run.line]["hours"] += each.hours
    means = {key: statistics.fmean(figures[key] for figures in played) for key in played[0]}
    lines = {
        name: {key: sums[key] / len(played) for key in ("runs", "tokens", "hours")}
        for name, sums in by_line.items()
    }
    return {key: mean if "hours" in key else round(mean) for key, mean in means.items()} | {
        "lines": lines
    }


def _validating(due: list[Priced]) -> dict[str, float]:
    trained = (each for each in due if not each.run.cached)
    seconds = (e.times * e.run.job.devices * e.estimates[0].validation_seconds for e in trained)
    return {"validation_hours": sum(seconds) / 3600}


def _preparing_hours(store: Store, section: Section) -> float:
    wanted = {key for run, _ in section.to_come for key in run.needs}
    jobs = (job for key, job in section.data.items() if key in wanted)
    left = (job for job in jobs if not job.satisfied_by(prepared_meta(store, job.identity)))
    return sum(map(cost.preparing_cpu_seconds, left)) / 3600


def section_cost(store: Store, section: Section) -> dict[str, Any]:
    """Gather all that `trunkline plan` says of a section. `docs/results.md` explains the keys."""
    due = list(cost.priced(store, section))
    found: dict[str, Any] = {**section.cost(), **cost.by_device(due), **_validating(due)}
    found["disk_bytes"] = cost.disk_bytes(store, section)
    found["prepare_cpu_hours"] = _preparing_hours(store, section)
    longest = max((sum(e.seconds for e in each.estimates) for each in due), default=0)
    found["longest_job_hours"] = longest / 3600
    sources = {estimate.source for each in due for estimate in each.estimates}
    found["rate_sources"] = sorted(source.words for source in sources)
    found["hours_are_a_guess"] = any(source.is_a_guess for source in sources)
    found["upper_bound"] = not section.decided
    found["lines"] = [
        _line_cost(store, section, runs, [each for each in due if each.run.line == name])
        for name, runs in _lines(section).items()
    ]
    if not section.decided and section.possible_ends:
        found["expected"] = _expected(store, section)
        by_line = found["expected"].pop("lines")
        for line in found["lines"]:
            line["expected"] = by_line.get(line["name"], {"runs": 0, "tokens": 0, "hours": 0})
    if any(run.scoring.identities for run in section.runs):
        found["evaluations"] = cost.evaluations_cost(store, section)
    return found


class Misfit(NamedTuple):
    words: str
    # Whether it surely cannot be trained. Otherwise it is a warning.
    is_certain: bool


def _misfit(store: Store, name: str, job: TrainingJob, is_scored: bool) -> Misfit | None:
    costs, need = cost.costs_of(store, job), cost.card_need(store, job)
    card, is_named, _ = cost.planned_card(store, job)
    if need is None or not costs.ADVICE:
        return None
    has = f"the {card.name} that is assumed has {card.gib}"
    has = f'"{job.hardware}" has {card.gib}' if is_named else f'{has}. Name yours under "hardware"'
    largest = card if is_named else LARGEST_CARD
    if need.least_bytes > card.usable_bytes:
        words = f"needs at least {need.least_bytes / GIB:,.0f} GiB on each card, and {has}"
        is_certain = need.is_counted and need.least_bytes > MEMORY_ERROR * largest.usable_bytes
        return Misfit(f'{job.place}: "{name}" {words}. {costs.ADVICE}', is_certain)
    if need.bytes > card.usable_bytes:
        words = f"needs {need.bytes / GIB:,.0f} GiB on each card for rows of full length, and {has}"
        return Misfit(f'{job.place}: "{name}" {words}. {costs.ADVICE}', False)
    weights = costs.weights_bytes()
    if is_scored and weights > card.usable_bytes:
        words = f"is scored on one card, where its weights take {weights / GIB:,.0f} GiB, and {has}"
        return Misfit(f'{job.place}: "{name}" {words}.', False)
    return None


def misfits(store: Store, section: Section) -> Iterator[Misfit]:
    """Find the worst way, if any, in which each line's missing runs do not fit the card."""
    runs = defaultdict(list)
    for run, _ in section.to_come:
        if run.job.device == "cuda":
            runs[run.line].append(run)
    for name, of_line in runs.items():
        jobs = _unlike(of_line)
        found = (_misfit(store, name, job, bool(of_line[0].scoring.jobs)) for job in jobs)
        yield from sorted(filter(None, found), key=lambda misfit: misfit.is_certain)[-1:]
