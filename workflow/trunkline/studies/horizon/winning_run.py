"""One line's winner at one horizon, for a fine-tune to start from."""

from collections import defaultdict
from dataclasses import dataclass

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.spec.jobs import DataJob
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.sources import WinnerName
from trunkline.store.evaluations import lacks_weights_for
from trunkline.studies.horizon.lines import Candidate, Line, lines_of
from trunkline.studies.horizon.measure import stored_loss, stored_score
from trunkline.studies.horizon.sweep import Sweep
from trunkline.studies.horizon.winner import ranking


@dataclass(frozen=True)
class WinningRun:
    # Its run with the lowest seed. Until the winner is known, another run of its line stands in.
    recipe: PretrainRecipe
    is_known: bool
    # The job of a corpus that has its tokenizer.
    data: DataJob


def _line(lines: list[Line], names: list[str], place: str) -> Line:
    found = [line for line in lines if set(names) <= set(line.names.values())]
    if len(found) != 1:
        known = "; ".join(", ".join(line.names.values()) for line in lines)
        raise InputError(f"{place}.winner: this names {len(found)} lines, of these: {known}")
    return found[0]


def _winner(sweep: Sweep, line: Line, horizon: float, place: str) -> str | None:
    """The identity of the winner's run, or None while a run that has a say is missing."""
    section, store, measure = sweep.context.parts["horizon"], sweep.context.store, sweep.measure
    again = (run for run in section.missing if store.has(run.identity))
    lacks = (lacks_weights_for(store, r.identity, getattr(r.job, "again_for", ())) for r in again)
    if not section.decided or any(lacks):
        return None
    losses: dict[str, list[float]] = defaultdict(list)
    first_runs: dict[str, str] = {}
    for identity, names in section.rows:
        is_ours = line.names.items() <= names.items() and names["horizon"] == horizon
        if not is_ours or names["winner_seed"]:
            continue
        evaluation = names["evaluations"][measure.evaluation] if measure else None
        if measure and not evaluation:
            return None
        if measure and evaluation:
            loss = stored_score(store, identity, evaluation, measure)
        else:
            loss = stored_loss(store, identity)
        if loss is None:
            return None
        losses[first_runs.setdefault(repr(names["settings"]), identity)].append(loss)
    winner = next(iter(ranking(losses, max(map(len, losses.values()), default=0))), None)
    if winner is None:
        raise InputError(f"{place}: that line has no winner at horizon {horizon:g}")
    return winner


def winning_run(context: Context, name: WinnerName, place: str) -> WinningRun:
    study = getattr(context.study, "horizon", None)
    if study is None:
        raise InputError(f'{place}.winner: the study has no "horizon" section')
    if context.study.keep.weights == "none":
        raise InputError(f'{place}.winner: with "keep.weights: none" it would have no weights')
    sweep = Sweep(context, study, lines_of(study, context.place("horizon")))
    line = _line(sweep.lines, name.winner, place)
    horizon = name.horizon or line.horizons[-1]
    if horizon not in line.horizons:
        known = ", ".join(f"{each:g}" for each in line.horizons)
        raise InputError(f"{place}.horizon: that line has the horizons {known}")
    winner = _winner(sweep, line, horizon, place)
    recipe = sweep.recipe(line, Candidate(line.configs[0], 0, horizon))
    if winner:
        recipe = PretrainRecipe.model_validate(context.store.read(winner).recipe)
    if not isinstance(recipe.model, PretrainModel):
        raise InputError(f'{place}.winner: that is your own model. Save it, and name its "folder".')
    jobs = (sweep.corpora.jobs[identity] for identity in recipe.corpora)
    data = next((job for job in jobs if job.recipe.tokenizer), None)
    if data is None:
        raise InputError(f"{place}.winner: that line reads token files, and has no tokenizer")
    return WinningRun(recipe, winner is not None, data)
