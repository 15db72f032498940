"""Pretraining as a kind of training that the sweep can run.

A horizon is a length in tokens. The runs of one configuration and seed share a trunk, which each
leaves at its fork to decay its learning rate, so a longer one continues a shorter one. A larger
model's search can begin from what a smaller one's has found, which a study asks for with
`start_from`, or its settings can be forecast (`forecast.py`). A mix can be searched for
(`mix_search.py`). A line can also continue a model that has weights already (`models.py`).
"""

import itertools
import json
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.architecture import architecture_of
from trunkline.plan.context import Context
from trunkline.plan.evaluations import planned_evaluations
from trunkline.plan.functions import ModelCode
from trunkline.plan.scoring import Scorer
from trunkline.plan.section import Handover, Run, Section
from trunkline.plan.tuning import sweep_choices
from trunkline.spec.base import digest
from trunkline.spec.configs import llama_config, unexpressed
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.functions import OPTION
from trunkline.spec.parts import BYTE_VOCABULARY
from trunkline.spec.recipes import HubSource, PretrainRecipe, Recipe, TransformersModel, UserSizes
from trunkline.spec.schedule import steps_for
from trunkline.spec.settings import in_order
from trunkline.spec.steps import series_of
from trunkline.spec.training_jobs import Choice, PretrainJob, RunJob
from trunkline.store.query import logged_metrics, trunk_divergence
from trunkline.store.states import last_forks
from trunkline.studies.horizon.corpora import Corpora, by_identity
from trunkline.studies.horizon.forecast import Forecasts
from trunkline.studies.horizon.lines import PretrainLine, lines_of
from trunkline.studies.horizon.mix_search import mix_searches, shown_measures
from trunkline.studies.horizon.models import with_its_start
from trunkline.studies.horizon.recipes import (
    can_train,
    check_line,
    tokens_per_horizon,
    trunk_recipe,
)
from trunkline.studies.horizon.seam import Planner, Searched
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.horizon.used_settings import ignored_by
from trunkline.studies.horizon.user_code import UserCode
from trunkline.sweep.lines import Candidate, Config
from trunkline.sweep.measure import DATA_PARTS, chosen_measure
from trunkline.sweep.plan import plan_sweep
from trunkline.sweep.search import Observation, Search
from trunkline.sweep.starts import Starts

# A mix that was searched for is judged on so many fresh seeds, unless the study gives its own.
FRESH_SEEDS = 3
# The table shows these settings even where they are not tuned.
ALWAYS_SHOWN = ("lr", "beta1", "beta2")


def _columns(lines: list[PretrainLine]) -> list[str]:
    """List the table's settings: the tuned ones, and a user's functions and options."""
    names: set[str] = set()
    for line in lines:
        names.update(line.axes)
        names.update(n for n, v in line.fixed.items() if n.startswith(OPTION) or ":" in str(v))
    return in_order(names)


class Pretraining(Planner):
    LEAST = "a fit"

    def __init__(self, context: Context, study: HorizonStudy, section: str = "horizon") -> None:
        super().__init__(context, section, study)
        self._starts = starts = Starts(context)
        lines = lines_of(study, context.origin, section, starts)
        self.lines = [with_its_start(line, starts) for line in lines]
        self.starts_from, self.waits = tuple(starts.sections), not starts.are_known
        self.keys = starts.carried_on(study, picks_winners=True)
        if any(line.searched for line in self.lines) and not self.keys.winner_seeds:
            fresh = [self.keys.all_seeds[-1] + 1 + n for n in range(FRESH_SEEDS)]
            self.keys = self.keys.model_copy(update={"winner_seeds": fresh})
        self.columns = _columns(self.lines)
        # By the keys of each entry of `lines`. Files are read once, however many rounds there are.
        self._code, self._corpora = context.once(
            (section, "inputs", *(line.setup.name for line in self.lines)), self._read_inputs
        )
        self.data = by_identity(
            job for each in self._corpora.values() for job in each.jobs.values()
        )
        self._recipes: dict[Hashable, PretrainRecipe] = {}
        self._units: dict[Hashable, Fraction | int] = {}
        self._open: dict[Hashable, list[Choice]] = {}
        self._model_code: dict[str, UserCode] = {}
        evaluations = planned_evaluations(context)
        self.measure = chosen_measure(
            study.choose_by, self._has_several_tokenizers(), evaluations, self.place
        )
        reads_text = any(not evaluation.spec.tokens for evaluation in evaluations.values())
        chosen = self.measure.parts if self.measure else ()
        self.scorer = Scorer(context, self._hub_tokenizer() if reads_text else None, chosen)
        self._check_options()
        self._check_tokenizers()
        self._forecasts, self._mix_searches = Forecasts(self), mix_searches(self)
        self.trials = [trial for each in self._mix_searches.values() for trial in each.trials]
        of_data = (warning for each in self._corpora.values() for warning in each.warnings)
        self.warnings = [*dict.fromkeys(of_data), *self._measure_warnings(list(evaluations))]
        self.warnings += {words: None for code in self._code.values() for words in code.warnings}
        if not evaluations and any(line.start for line in self.lines):
            self.warnings.append(
                f'{self.place}: to see what the model forgets, add other text under "evaluations"'
            )

    def _read_inputs(self) -> tuple[dict[str, UserCode], dict[str, Corpora]]:
        code, corpora = {}, {}
        for keys, setup in {line.setup.name: line.setup for line in self.lines}.items():
            code[keys] = UserCode(self.context, setup)
            corpora[keys] = Corpora(
                code[keys], [each for each in self.lines if each.setup is setup]
            )
        return code, corpora

    def code_of(self, line: PretrainLine) -> UserCode:
        return self._code[line.setup.name]

    def corpora_of(self, line: PretrainLine) -> Corpora:
        return self._corpora[line.setup.name]

    def _has_several_tokenizers(self) -> bool:
        if any(len(line.setup.study.named_tokenizers) > 1 for line in self.lines):
            return True
        return len(set(map(self.tokens_of, self._for_each_tokenizer))) > 1

    @property
    def _for_each_tokenizer(self) -> list[PretrainLine]:
        return [*{(line.setup.name, line.tokenizer): line for line in self.lines[::-1]}.values()]

    def _check_tokenizers(self) -> None:
        """Refuse models to continue whose losses would be compared and fitted over other tokens."""
        kinds: dict[str, set[str]] = {}
        for line in () if self.measure else self._for_each_tokenizer:
            kinds.setdefault(line.setup.name, set()).add(self.tokens_of(line))
            if len(kinds[line.setup.name]) > 1 and not line.setup.study.tokenizers:
                raise InputError(
                    f"{self.place}: these models are not known to share a tokenizer, so their "
                    'losses cannot be compared. Name an evaluation under "choose_by".'
                )

    def tokens_of(self, line: PretrainLine) -> str:
        tokenizer = self.corpora_of(line).of(line).mix.tokenizer
        is_own = tokenizer and line.vocab_size != BYTE_VOCABULARY
        return tokenizer.identity if tokenizer and is_own else str(line.vocab_size)

    def _hub_tokenizer(self) -> HubSource | None:
        found = dict.fromkeys(
            filter(None, (each.hub_tokenizer() for each in self._corpora.values()))
        )
        if len(found) > 1:
            raise InputError(
                f"{self.place}.lines: evaluations of text need one tokenizer for all token files, "
                "and these name several"
            )
        return next(iter(found), None)

    def _check_options(self) -> None:
        options = {name.removeprefix(OPTION) for name in self.columns if name.startswith(OPTION)}
        if not options or any(line.setup.study.trainer for line in self.lines):
            return
        taken, code = set[str](), self.code_of(self.lines[0])
        for line in self.lines:
            for config in line.configs:
                for function in self.trunk_recipe(line, config).functions.values():
                    taken.update(function.arguments)
                    code = self.code_of(line)
        code.check_options(options, taken)

    def _measure_warnings(self, evaluations: list[str]) -> Iterator[str]:
        """Say what to add, if lines read different data and nothing says how to rank them."""
        kinds: set[object] = {tuple(map(line.parts.get, DATA_PARTS)) for line in self.lines}
        if self.keys.lines or self.starts_from:
            kinds = set(map(self.validated_on, self.lines))
        if self.measure or len(kinds) == 1:
            return
        cause = (
            "its lines read different data or tokens, so their validation losses are not compared"
        )
        remedy = (
            "To rank them, add held-out text that they share, as in "
            '"evaluations: {shared: {files: held_out.jsonl}}", and "choose_by: shared" here.'
        )
        if evaluations:
            first = evaluations[0]
            remedy = f'To pick winners and fit on a shared evaluation, add "choose_by: {first}".'
        elif self.context.study.keep.weights == "none":
            raise InputError(
                f"{self.place}: {cause}. {remedy} No weights are kept, so it cannot be added later."
            )
        yield f"{self.place}: {cause}. {remedy}"

    def trunk_recipe(self, line: PretrainLine, config: Config) -> PretrainRecipe:
        """Make a configuration's recipe, with zero for its seed and its horizon."""
        key = line.key, config
        if key not in self._recipes:
            code, data = self.code_of(line), self.corpora_of(line).of(line)
            recipe = trunk_recipe(code, line, config, data, self.context.study.device)
            self._recipes[key] = recipe
            self._units[key] = tokens_per_horizon(code, line, line.settings(config))
            for function in recipe.model_functions:
                self._model_code[function.sha256] = code
        return self._recipes[key]

    def size(self, line: PretrainLine, config: Config) -> int:
        recipe = self.trunk_recipe(line, config)
        return architecture_of(recipe).active_parameters if recipe.counts else recipe.parameters

    def recipe(self, line: PretrainLine, candidate: Candidate) -> PretrainRecipe:
        trunk = self.trunk_recipe(line, candidate.config)
        unit, horizon = self._units[line.key, candidate.config], candidate.horizon
        if unit != trunk.parameters:
            # A recipe holds tokens per parameter of its own model.
            steps = steps_for(horizon, unit, trunk.batch_tokens)
            horizon = steps * trunk.batch_tokens / trunk.parameters
        changes: dict[str, Any] = {"seed": candidate.seed, "horizon": horizon}
        parent = line.start and line.start.parent
        if parent and candidate.seed in parent.runs:
            own = {"run": parent.runs[candidate.seed].identity}
            changes["model"] = trunk.model.model_copy(update=own)
        return trunk.model_copy(update=changes)

    def job(self, line: PretrainLine, candidate: Candidate) -> PretrainJob:
        functions = self.trunk_recipe(line, candidate.config).functions.values()
        start, (metrics, of_metrics) = line.start, self.code_of(line).metrics or (None, None)
        under = start.parent.handover.base if start and start.parent else None
        return PretrainJob(
            **self.job_fields(line, candidate),
            folder=self.context.models.folders.get((under or start.weights).identity)
            if start
            else None,
            under_the_start=under,
            metrics=metrics,
            metrics_snapshot=of_metrics,
            snapshot=self.code_of(line).snapshot(tuple(function.name for function in functions)),
            token_files=self.corpora_of(line).token_files(line),
            threads=line.setup.study.threads,
            choices=self._choices(line, candidate.config),
        )

    def _choices(self, line: PretrainLine, config: Config) -> list[Choice]:
        """List what a configuration's jobs may choose. It is the same at all horizons."""
        key = line.key, config
        if key not in self._open:
            named = line.named & {"loss_chunk"}
            if line.settings(config)["micro_batch"] is not None:
                named |= {"micro_batch"}
            if line.setup.study.compile is not None:
                named |= {"compile"}
            longest = self.recipe(line, Candidate(config, 0, line.horizons[-1]))
            self._open[key] = sweep_choices(longest, named)
        return self._open[key]

    def reads(self, line: PretrainLine, job: RunJob) -> tuple[str, ...]:
        return self.corpora_of(line).read_by(line)

    def can_train(self, line: PretrainLine, config: Config) -> bool:
        ignored = ignored_by(line.settings(config))
        for name, value in zip(line.axes, config, strict=True):
            if name in ignored and name in line.lattices and value != line.axes[name][0]:
                return False
        return can_train(self.code_of(line), line, config)

    def series(self, line: PretrainLine, config: Config) -> str:
        return series_of(self.trunk_recipe(line, config).plain())

    @property
    def ledger_suffix(self) -> str:
        return self.section.removeprefix("horizon")

    def handover(self, line: PretrainLine, recipe: Recipe | None, place: str) -> Handover:
        recipe = recipe or self.recipe(line, Candidate(line.configs[0], 0, line.horizons[-1]))
        assert isinstance(recipe, PretrainRecipe)
        if isinstance(recipe.model, UserSizes):
            raise InputError(f'{place}: that is your own model. Save it, and name its "folder".')
        key = unexpressed(recipe, one_document=True)
        if key:
            raise InputError(f'{place}: no model of Transformers has the "{key}" of that one')
        jobs = (self.data[identity] for identity in recipe.corpora)
        data = next((job for job in jobs if job.recipe.tokenizer), None)
        if data is None:
            raise InputError(f"{place}: that line reads token files, and has no tokenizer")
        if isinstance(recipe.model, TransformersModel):
            return Handover(data, (line.start.config if line.start else {}) | recipe.model.config)
        note = 'it goes on without the "document_mask" of the earlier stage'
        return Handover(data, llama_config(recipe, None), note=note * recipe.model.document_mask)

    def on_one_trunk(self, runs: list[Run], is_decided: bool) -> list[Run]:
        last_missing = [run.identity for run in runs if not run.cached][-1]
        plans = (run.job.recipe.step_plan for run in runs)
        # The latest of all forks needs no protection.
        kept_forks = last_forks(plan.rates for plan in plans if plan)[:-1]
        placed = []
        for shorter, run in zip([None, *(run.identity for run in runs)], runs, strict=False):
            ends_chain = is_decided and run.identity == last_missing
            place = {"ends_chain": ends_chain, "shorter": shorter, "kept_forks": kept_forks}
            placed.append(run if run.cached else replace(run, job=run.job.model_copy(update=place)))
        return placed

    def needs_no_training(self, runs: list[Run]) -> set[str]:
        """Find the runs that fork after their trunk has diverged."""
        found, has_diverged = set(), False
        for shorter, run in itertools.pairwise(runs):
            if shorter.cached and not run.cached:
                has_diverged = trunk_divergence(self.context.store, shorter.identity) is not None
            if has_diverged and not run.cached:
                found.add(run.identity)
        return found

    def corpora(self) -> dict[str, tuple[str, DataJob]]:
        named = (item for each in self._corpora.values() for item in each.named.items())
        return {identity: (name, self.data[identity]) for identity, (name, _) in named}

    def shortest_context(self) -> int:
        return min(each.shortest_context for each in self._corpora.values())

    def model_code(self, run: Run) -> ModelCode | None:
        functions = getattr(run.job.recipe, "model_functions", None)
        return self._model_code[functions[0].sha256].model_code(functions) if functions else None

    def _with_predictions(self, section: Section) -> Section:
        """Add the forecasts and the mixes that were found, and the data that those await."""
        scores = {run.identity: run.scoring.identities for run in section.runs}
        searches, mixes = self._mix_searches.values(), []
        for found in filter(None, (each.found for each in searches)):
            trials = [
                each | {"evaluations": scores.get(each["identity"])} for each in found["trials"]
            ]
            measures = shown_measures(self, self._has_several_tokenizers())
            mixes.append(found | {"trials": trials, "measures": list(map(list, measures))})
        predictions = {"forecasts": list(self._forecasts.made.values()), "mixes": mixes}
        unprepared = (job.identity for each in searches if not each.sizes for job in each.jobs())
        return replace(
            section,
            predictions=json.loads(json.dumps(predictions)),
            awaited_data=list(dict.fromkeys(unprepared)),
        )

    def counted_under(self, line: PretrainLine, config: Config) -> str:
        if line.is_trial and line.searched:
            return " ".join(
                filter(None, [line.names.get("line"), f"trials for {line.searched.entry}"])
            )
        return super().counted_under(line, config)

    def completed(self, section: Section) -> Section:
        assert self.scorer
        section = self._with_predictions(section)
        section = self._starts.with_their_scores(section, self.scorer, self.place)
        store, named = self.context.store, dict(section.rows)
        stored = (run.identity for run in section.runs if run.cached)
        lacking = [
            key
            for key in stored
            if "metrics" in named.get(key, ())
            and logged_metrics(store, key, named[key]["metrics"]) is None
        ]
        if not lacking:
            return section
        words = (
            f"{self.place}.metrics: {len(lacking):,} stored run(s) were trained without this "
            "function as it is now, and have no values. To get those, drop the runs with "
            "`trunkline forget`."
        )
        return replace(section, warnings=[*section.warnings, words])

    def cells(self, line: PretrainLine, config: Config) -> dict[str, Any]:
        settings = line.settings(config)
        recipe, metrics = self.trunk_recipe(line, config), self.code_of(line).metrics
        settings["micro_batch"] = recipe.micro_batch
        shown = {}
        for name in (*ALWAYS_SHOWN, *self.columns):
            # An option can be of any type, or absent from a line, so its column is text.
            shown[name] = str(settings.get(name, "")) if name.startswith(OPTION) else settings[name]
        cells: dict[str, Any] = {"settings": shown}
        corpora = [name for each in self._corpora.values() for name in each.study.corpora or ()]
        if corpora:
            # With an empty identity for a corpus that this line does not read.
            read = self.corpora_of(line).identities(line) if line.setup.study.corpora else {}
            cells["corpora"] = dict.fromkeys(corpora, "") | read
        if line.unit == "flops":
            cells["in_flops"] = True
        if recipe.counts:
            cells["active_params"] = architecture_of(recipe).active_parameters
        if any(each.is_forecast for each in self.lines):
            cells["forecast"] = line.is_forecast
        if metrics:
            cells["metrics"] = metrics[0].identity
        if line.start:
            cells["base"] = line.start.name
        if self.keys.lines or line.start:
            cells["tokens_of"] = self.tokens_of(line)
        return cells

    def validated_on(self, line: PretrainLine) -> object:
        mix, decay_mix, _ = self.corpora_of(line).of(line)
        plain = [each and each.plain() for each in (mix, decay_mix)]
        return digest([plain, line.setup.study.evaluation_tokens])

    # Lines that wait for others: for a mix, for a forecast, or for a search to start from.

    def _around(self, line: PretrainLine, smaller: PretrainLine, winner: Config) -> PretrainLine:
        model = (line.setup.study.models or {})[line.parts["model"]]
        narrowed = line.around(smaller, winner, model.setting_names)
        check_line(self.code_of(line), narrowed)
        return narrowed

    def begin(
        self,
        line: PretrainLine,
        search: Search,
        done: Sequence[Searched],
        opening: Callable[[PretrainLine], Search],
    ) -> Searched | None:
        """Give a line its mix and its settings. Until those are known, it sees no result."""
        is_known, is_pretended, planned = search.decided, search.is_pretended, line
        if line.searched:
            mix_search = self._mix_searches[line.setup.name, line.searched.entry]
            resolved = mix_search.resolved(line, done, is_pretended)
            if not resolved:
                return None
            line, is_known = resolved[0], is_known and resolved[1]
        if line.is_forecast:
            earlier = (found for other, found in done if not other.is_forecast)
            is_known = is_known and all(found.decided for found in earlier)
            is_made = is_known and (not is_pretended or line.name in self._forecasts.made)
            forecast = self._forecasts.forecast(line, done) if is_made else line.only({})
            if not forecast:
                return None
            line = forecast
        search = search if line is planned else opening(line)
        begun: Searched | None = line, search
        if line.waits_for and not line.is_forecast:
            begun = self._started_from(line, search, done, opening)
        if begun and not is_known:
            begun[1].hold()
        return begun

    def _started_from(
        self,
        line: PretrainLine,
        search: Search,
        done: Sequence[Searched],
        opening: Callable[[PretrainLine], Search],
    ) -> Searched | None:
        """Begin from the smaller model's winner, or drop the line if that has none."""
        name = (line.setup.study.models or {})[line.parts["model"]].start_from
        parts = line.parts | {"model": name}
        earlier = (pair for pair in done if pair[0].parts == parts and not pair[0].is_trial)
        smaller, found = next(earlier, (line, None))
        if not found or (found.decided and not found.winners):
            return None
        has_a_model = self.keys.prune == "model"
        if not found.decided:
            if not has_a_model:
                # Until the winner is known, any configuration stands in for it, to count the cost.
                line = self._around(line, smaller, smaller.configs[0])
                search = opening(line)
            search.hold()
            return line, search
        nearest = min(found.winners, key=lambda horizon: abs(math.log(horizon / line.horizons[-1])))
        winner = found.winners[nearest]
        if has_a_model:
            _inform(line, search, smaller, found, winner)
            return line, search
        line = self._around(line, smaller, winner)
        search = opening(line)
        centre = next(config for config in line.configs if config[0] == winner[0])
        search.decide(line.horizons[0], centre, "starts", f"it won horizon {nearest:g} of {name}")
        return line, search


def _as_config_of(line: PretrainLine, smaller: PretrainLine, config: Config) -> Config:
    settings = smaller.settings(config)
    return tuple(settings.get(name) for name in line.axes)


def _inform(
    line: PretrainLine, search: Search, smaller: PretrainLine, found: Search, winner: Config
) -> None:
    """Give a search the smaller model's runs, and its winner if that has left the grid."""
    # Where only the smaller model tunes a setting, its winner's value stands for this model's.
    dropped = [axis for axis, name in enumerate(smaller.axes) if name not in line.axes]
    search.earlier = [
        Observation(
            _as_config_of(line, smaller, run.config),
            run.seed,
            found.span(found.configs[0], run.horizon).tokens,
            found.loss(run),
        )
        for run in list(found.asked)[: found.awaited]
        if all(run.config[axis] == winner[axis] for axis in dropped)
    ]
    start = _as_config_of(line, smaller, winner)
    allowed = (line.lattices.get(name, values) for name, values in line.axes.items())
    is_allowed = all(value in values for value, values in zip(start, allowed, strict=True))
    if line.lattices and is_allowed and start not in search.configs and search.is_valid(start):
        search.configs = [*search.configs, start]


def plan_horizon(context: Context, study: HorizonStudy, section: str = "horizon") -> Section:
    return plan_sweep(Pretraining(context, study, section))
