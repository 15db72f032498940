"""A model with `forecast: true`: predicted from the smaller ones, and then trained to check.

Its lines wait until the searches of all other models are decided. Each then takes the lines that
differ from it only in their model as its ladder, and trains the one configuration that
`sweep/ladder.py` forecasts for its longest horizon. The forecast is noted in the store, under a
digest of the ladder, before that run starts. A later plan reads the note, so another machine or
version of SciPy cannot change what was predicted.
"""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from trunkline.base.errors import InputError
from trunkline.inputs.known import key_of
from trunkline.spec.base import digest
from trunkline.spec.settings import in_order
from trunkline.studies.horizon.lines import PretrainLine
from trunkline.studies.horizon.recipes import check_line
from trunkline.studies.horizon.seam import Planner, Searched
from trunkline.sweep.lines import Candidate, Config, baseline_lines
from trunkline.sweep.verdicts import are_compared, differing

if TYPE_CHECKING:
    from trunkline.sweep.ladder import Rung

# Two sizes to fit, and one to test the fit on. Each is this many times the one before, or more.
FEWEST_SIZES, SIZE_STEP = 3, 1.25


def _is_rung_of(line: PretrainLine, other: PretrainLine) -> bool:
    parts = other.parts | {"model": line.parts["model"]}
    return parts == line.parts and not (other.is_forecast or other.is_trial)


class Forecasts:
    """The forecasts of one sweep. `made` has those whose ladders are in, by the line's name."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.made: dict[str, dict[str, Any]] = {}
        for line in (line for line in planner.lines if line.is_forecast):
            self._check(line)

    def _check(self, line: PretrainLine) -> None:
        planner, place = self.planner, f"{line.place}.forecast"
        if planner.measure and not planner.measure.unit:
            raise InputError(f'{place}: it predicts a loss, and "choose_by" names another score')
        own, sizes = planner.size(line, line.configs[0]), [0.0]
        ladder = [other for other in planner.lines if _is_rung_of(line, other)]
        for size in sorted(planner.size(other, other.configs[0]) for other in ladder):
            sizes += [size] if SIZE_STEP * sizes[-1] <= size < own else []
        if len(sizes) <= FEWEST_SIZES:
            raise InputError(
                f"{place}: it needs {FEWEST_SIZES} smaller models that are tuned, each a quarter "
                f"larger than the last or more, and has {len(sizes) - 1}"
            )
        if not planner.measure and len({planner.tokens_of(each) for each in (line, *ladder)}) > 1:
            raise InputError(f'{place}: these models have several tokenizers, so add "choose_by"')

    def _ladder(
        self, line: PretrainLine, done: Sequence[Searched], names: Sequence[str]
    ) -> dict[Hashable, "Rung"]:
        """Make a rung of each winner of the smaller models, with configurations of `names`."""
        from trunkline.sweep.ladder import Rung

        ladder: dict[Hashable, Rung] = {}
        most = self.planner.size(line, line.configs[0])
        for smaller, search in (pair for pair in done if _is_rung_of(line, pair[0])):
            for horizon, winner in search.winners.items():
                # Where only the smaller model tunes a setting, its winner's value stands.
                own = [at for at, name in enumerate(smaller.axes) if name not in names]
                runs: dict[Config, dict[int, float]] = {}
                for run in search.asked:
                    is_alike = all(run.config[at] == winner[at] for at in own)
                    if run.horizon == horizon and run.seed in search.seeds and is_alike:
                        config = tuple(map(smaller.settings(run.config).get, names))
                        runs.setdefault(config, {})[run.seed] = search.loss(run)
                size, tokens = (
                    self.planner.size(smaller, winner),
                    search.span(winner, horizon).tokens,
                )
                best = tuple(map(smaller.settings(winner).get, names))
                if size < most:
                    ladder[smaller.parts["model"], horizon] = Rung.of(size, tokens, best, runs)
        return ladder

    def _baseline(self, line: PretrainLine) -> PretrainLine | None:
        """Find the line of the same model that its gap is taken to: the baseline, or the first."""
        planner, keys = self.planner, self.planner.keys
        named = baseline_lines(keys.baseline, planner.lines, line.place) if keys.baseline else None
        (own,) = (each for each in planner.lines if each.name == line.name)
        for other in planner.lines:
            if other is own and (named is None or own.name in named):
                return None
            if other.is_forecast and (named is None or other.name in named):
                same_text = planner.validated_on(other) == planner.validated_on(own)
                is_a_rival = are_compared(other.names, own.names, same_text, bool(planner.measure))
                if is_a_rival and differing(other.names, own.names) != ["model"]:
                    return other
        return None

    def _trainable(self, line: PretrainLine, settings: dict[str, Any]) -> PretrainLine:
        """Narrow a line to a forecast, with the nearest batch size that it can train with."""
        wanted = settings.get("batch_size")
        sizes = (
            line.beyond.get("batch_size")
            or line.axes.get("batch_size")
            or [line.fixed["batch_size"]]
        )
        for size in sorted(sizes, key=lambda size: abs(math.log(size / wanted))) if wanted else ():
            narrowed = line.only(settings | {"batch_size": size})
            if self.planner.can_train(narrowed, narrowed.configs[0]):
                return narrowed
        narrowed = line.only(settings)
        check_line(self.planner.code_of(line), narrowed)
        return narrowed

    def forecast(self, line: PretrainLine, done: Sequence[Searched]) -> PretrainLine | None:
        """Give a line its forecast configuration, or return None if its ladder has no winner."""
        from trunkline.sweep.ladder import forecast_of

        planner, horizon = self.planner, line.horizons[-1]
        fixed = (line.setup.study.models or {})[line.parts["model"]].setting_names
        names = in_order({*line.axes} - fixed)
        ladder, rival = self._ladder(line, done, names), self._baseline(line)
        if not ladder:
            return None
        theirs = self._ladder(rival, done, ()) if rival else None
        params, rule = planner.size(line, line.configs[0]), planner.keys.until_decided
        margin = rule.margin if rule else None
        tokens = planner.recipe(line, Candidate(line.configs[0], 0, horizon)).tokens
        ladders = [
            [(*r[:3], [*r.losses.items()]) for r in each.values()]
            for each in (ladder, theirs or {})
        ]
        found = planner.context.known.lasting(
            key_of("forecast", digest([ladders, names, params, tokens, margin, bool(rival)])),
            lambda: forecast_of(ladder, names, params, tokens, theirs, margin),
        )
        narrowed = self._trainable(line, found["settings"])
        about = {"names": line.names, "horizon": horizon, "margin": margin}
        self.made[line.name] = found | about | {"baseline": rival.names if rival else None}
        return narrowed
