"""The fine-tune as a kind of training that the sweep can run.

A horizon here is a percentage of a run's steps, and only 100 is a result. Pruning stops runs at 25
and 50 to judge them. Such a run has a recipe of its own, with `stop_after`, and saves its state
under the identity of the whole run, which can then continue it.

A run is trained by our own loop, by TRL (`objectives.py`) or by a user's script (`script.py`). It
may start from another stage's winner (`sweep/starts.py`).
"""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from trunkline.base.errors import InputError
from trunkline.plan.arms import PlannedArm, job_fields, last_to_set
from trunkline.plan.context import Context
from trunkline.plan.cost import UNKNOWN_MODEL
from trunkline.plan.data import RowsTokenizer
from trunkline.plan.evaluations import planned_evaluations
from trunkline.plan.kind import stage_of_part
from trunkline.plan.optimizers import refuse_unused, unused_by
from trunkline.plan.scoring import Scorer
from trunkline.plan.section import Handover, Run, Section, WinningLine
from trunkline.plan.tuning import finetune_choices
from trunkline.spec.arms import named_in
from trunkline.spec.base import digest, leaves
from trunkline.spec.combinations import model_sizes
from trunkline.spec.configs import fresh_config
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import Snapshot
from trunkline.spec.functions import OPTION
from trunkline.spec.optimizers import OPTIMIZERS, optimizer_named
from trunkline.spec.parts import BYTE_VOCABULARY, FreshModel
from trunkline.spec.recipes import (
    FinetuneRecipe,
    Pretrained,
    Recipe,
    RunSource,
    ScriptRecipe,
    TuningRecipe,
)
from trunkline.spec.sources import FolderName, HubName, Tokenizer, ValidatedSource, WinnerName
from trunkline.spec.training_jobs import FinetuneJob, ScriptJob
from trunkline.spec.trl import USUAL_LR
from trunkline.store.steplog import longer_run, validation_loss
from trunkline.studies.finetune.arm import StartAndTokenizer, plan_arm
from trunkline.studies.finetune.objectives import check_configs, planned_objective, refuse_unusable
from trunkline.studies.finetune.script import PlannedScript, planned_script
from trunkline.studies.finetune.spec import (
    COLUMNS,
    SHORT_NAMES,
    FinetuneOptimizer,
    FinetuneRun,
    FinetuneStudy,
)
from trunkline.sweep.grids import GridLine, GridTrainable, label
from trunkline.sweep.keys import Entry, FlatGrid, flat_grids
from trunkline.sweep.lines import Candidate, Config
from trunkline.sweep.measure import chosen_measure
from trunkline.sweep.plan import plan_sweep
from trunkline.sweep.search import Search, Span
from trunkline.sweep.starts import PARENT, Starts

WHOLE = 100
STOPS = (25, 50)
FUNCTION = "optimizer.function"
HOLD_OUT = 'Add "validation_fraction" to its data, or name an evaluation under "choose_by"'


class Planned(NamedTuple):
    """One set-up, with what its jobs need."""

    setup: FinetuneRun
    how: PlannedArm | PlannedScript
    # The study's name for its model.
    base: str
    # The winner that it starts from, and what gives it its tokenizer.
    parent: WinningLine | None
    tokenizer: RowsTokenizer
    # The code of a user's rewards.
    snapshot: Snapshot | None = None

    @property
    def recipe(self) -> TuningRecipe:
        assert isinstance(self.how.recipe, TuningRecipe)
        return self.how.recipe

    @property
    def validates(self) -> bool:
        """Whether it gives a validation loss. Of a script, only its log will tell."""
        return isinstance(self.recipe, ScriptRecipe) or bool(self.recipe.validations)

    def up_to(self, percent: float, seed: int = 0) -> TuningRecipe:
        """Make the recipe that stops at the first validation after this share of the steps."""
        changes: dict[str, Any] = {"seed": seed}
        if self.parent and seed in self.parent.runs:
            changes["model"] = RunSource(run=self.parent.runs[seed].identity)
        if isinstance(self.recipe, FinetuneRecipe):
            every = self.recipe.validations or 0
            stop = math.ceil(every * percent / WHOLE)
            changes["stop_after"] = stop if stop < every else None
        return self.recipe.model_copy(update=changes)

    def last_step(self, percent: float) -> int:
        recipe = self.up_to(percent)
        assert isinstance(recipe, FinetuneRecipe) and isinstance(self.how, PlannedArm)
        return recipe.last_step(self.how.steps)


class FewerRows(ValidatedSource):
    """Rows that are read and split as those of a larger run, of which only some are trained on."""

    training_rows: int


def _any_size(data: ValidatedSource) -> str:
    return data.model_dump_json(exclude={"max_rows"})


def plan_finetune(context: Context, study: FinetuneStudy, section: str = "finetune") -> Section:
    trainable = Finetunes(context, study, {}, section)
    sizes: dict[str, set[int | None]] = {}
    for each in () if study.choose_by else trainable.of_the_grids():
        if each.validates and each.setup.data:
            sizes.setdefault(_any_size(each.setup.data), set()).add(each.setup.data.max_rows)
    # Runs that differ in `max_rows` can be compared only if they validate on the same rows.
    largest = {k: max(own, key=lambda n: n or math.inf) for k, own in sizes.items() if len(own) > 1}
    return plan_sweep(Finetunes(context, study, largest, section) if largest else trainable)


class Finetunes(GridTrainable[FinetuneRun]):
    SETUP, SHORT_NAMES, COLUMNS = FinetuneRun, SHORT_NAMES, COLUMNS

    def __init__(
        self,
        context: Context,
        study: FinetuneStudy,
        largest: Mapping[str, int | None],
        section: str,
    ) -> None:
        """`largest` has the greatest `max_rows` of any rows that are tried at several sizes."""
        self.study, self._largest, self._starts = study, largest, Starts(context)
        # By the id of each set-up, which is kept alive here.
        self._planned: dict[int, Planned] = {}
        super().__init__(context, section, study)
        planned = self.of_the_grids()
        arms = [each.how for each in planned if isinstance(each.how, PlannedArm)]
        self.data = {arm.data.identity: arm.data for arm in arms if arm.data}
        several = len({repr(each.recipe.tokenizer) for each in planned}) > 1
        self.measure = chosen_measure(
            study.choose_by, several, planned_evaluations(context), self.place
        )
        self.scorer = Scorer(context, chosen=self.measure.parts if self.measure else ())
        self.starts_from, self.waits = tuple(self._starts.sections), not self._starts.are_known
        self._validates = all(each.validates for each in planned)
        self._check(self._validates)
        self.keys = self._starts.carried_on(study, self._validates or bool(self.measure))
        self._check_scripts()
        self.warnings += self._unused_values()
        check_configs(context, arms, self.place)

    def of_the_grids(self) -> list[Planned]:
        return [self._planned[id(config.setup)] for config in self.configurations]

    def planned(self, line: GridLine, config: Config) -> Planned:
        return self._planned[id(self.configuration(line, config).setup)]

    def _check_scripts(self) -> None:
        keys = self.keys
        for setup in (each.setup for each in self.of_the_grids()):
            if setup.trainer and keys.budget:
                raise InputError(f'{self.place}.budget: the cost of a "trainer" cannot be known')
            has_seeds = len(keys.all_seeds + keys.fresh_seeds) > 1
            if setup.trainer and has_seeds and "seed" not in named_in(setup.trainer.command):
                raise InputError(
                    f'{self.place}.trainer: with several seeds, the command needs "{{seed}}"'
                )

    def _check(self, validates: bool) -> None:
        study, place = self.study, self.place
        if study.prune != "none" and not validates:
            raise InputError(
                f'{place}.prune: it needs rows to validate on. Add "validation_fraction".'
            )
        if not (validates or study.choose_by):
            extends = any(line.lattices for line in self.lines)
            for key, is_used in (("winner_seeds", study.winner_seeds), ("extend", extends)):
                if is_used:
                    raise InputError(
                        f"{place}.{key}: nothing is held out to pick a winner. {HOLD_OUT}."
                    )
            if len(self.configurations) > 1:
                self.warnings.append(
                    f"{place}: nothing is held out, so no run can win. {HOLD_OUT}."
                )
        if len(set(map(self.validated_on, self.lines))) > 1:
            names = "; ".join(line.name for line in self.lines)
            is_ours = all(each.setup.is_ours for each in self.of_the_grids())
            cause = (
                "validate on different tokens"
                if is_ours
                else "have losses that mean different things"
            )
            self.warnings.append(
                f"{place}: these {cause}, so each gets a winner of its own: {names}. To rank them "
                'all, name an evaluation under "choose_by".'
            )
        written = leaves(study.written).keys() | set().union(*self.flat(study.grid))
        users = {self.section: (set(written), self.lines)}
        for line in self.lines:
            for key, keys in line.entry.own.items():
                names_of, lines = users.setdefault(keys, (set(), []))
                names_of.add(key)
                lines.append(line)
        for keys, (names_of, lines) in users.items():
            used = (self.planned(e, c).setup.optimizer.function for e in lines for c in e.configs)
            refuse_unused(
                {COLUMNS.get(name, "") for name in names_of}, used, self.context.place(keys)
            )

    def _unused_values(self) -> Iterator[str]:
        for keys, written in (
            (self.section, self.study.written),
            *((f"{self.section}.lines.{n}", each) for n, each in (self.study.lines or {}).items()),
        ):
            always_tuned = set.intersection(*map(set, self.flat(written.get("grid"))))
            for key in sorted(always_tuned & leaves(written).keys()):
                if not key.startswith(("model.", "data.")):
                    place = self.context.place(keys)
                    cause = "is in the grid, so its value beside the grid is not used"
                    yield f'{place}: "{key}" {cause}'

    # Its lines.

    def flat(self, written: Any) -> list[FlatGrid]:
        """Read a grid. Where there can be options, a name that is no key is one of those."""
        grids, everything = super().flat(written), leaves(self.study.written)
        if not any(key.rpartition(".")[2] in ("objective", "command") for key in everything):
            return grids
        keys = {*FinetuneRun.model_fields, *FinetuneStudy.model_fields}
        return [
            {k if k.partition(".")[0] in keys else f"options.{k}": v for k, v in grid.items()}
            for grid in grids
        ]

    @classmethod
    def column_of(cls, key: str) -> str:
        return super().column_of(re.sub(r"^options\.", OPTION, key))

    def _extended(self, entry: Entry) -> dict[str, str]:
        tuned = set(map(self.column_of, self.shown))
        columns = super()._extended(entry).items()
        return {word: OPTION + c if OPTION + c in tuned else c for word, c in columns}

    def entries(self) -> list[Entry]:
        """Multiply the entries of `lines` by those of `optimizers`, and by an earlier stage's."""
        return self._starts.multiplied(self._with_optimizers(super().entries()))

    def _with_optimizers(self, entries: list[Entry]) -> list[Entry]:
        if not self.study.optimizers:
            return entries
        found = []
        for entry, (name, written) in itertools.product(
            entries, self.study.written["optimizers"].items()
        ):
            own = dict(written or {})
            grids = flat_grids(own.pop("grid", None), SHORT_NAMES)
            change = {"schedule": own.pop("schedule")} if own.get("schedule") else {}
            own.pop("schedule", None)
            named = itertools.chain(leaves(entry.content), *entry.grids, *grids)
            if optimizer_named(str(name)) and FUNCTION not in named:
                own.setdefault("function", str(name))
            keys = f"{self.section}.optimizers.{name}"
            try:
                found.append(
                    entry.changed(
                        {"optimizer": str(name)}, keys, change | {"optimizer": own}, grids
                    )
                )
            except ValueError as error:
                raise InputError(f"{self.place}: {error}") from None
        return found

    def always_shown(self, entries: Sequence[Entry]) -> list[str]:
        names_one = any(FUNCTION in leaves(entry.content) for entry in entries)
        return ["optimizer.lr", "lora.rank", *([FUNCTION] if names_one else [])]

    def as_trained(self, setup: FinetuneRun) -> FinetuneRun:
        optimizer = setup.optimizer
        if setup.trainer:
            return setup
        if not setup.is_ours and "lr" not in optimizer.model_fields_set:
            optimizer = optimizer.model_copy(update={"lr": USUAL_LR})
        unused = unused_by(optimizer.function) & type(optimizer).model_fields.keys()
        changes: dict[str, Any] = {"optimizer": optimizer.model_copy(update=dict.fromkeys(unused))}
        if OPTIMIZERS[optimizer.function].averages:
            # Its average takes the place of a decay.
            changes["schedule"] = setup.schedule.model_copy(update={"kind": "constant"})
        return setup.model_copy(update=changes)

    def cell(self, value: Any) -> Any:
        if isinstance(value, HubName):
            return "@".join(filter(None, [value.hub, value.revision]))
        if isinstance(value, FolderName):
            return value.folder
        if isinstance(value, WinnerName):
            return value.words
        if isinstance(value, FinetuneOptimizer):
            value = value.model_dump(exclude_unset=True, exclude_none=True)
        return super().cell(value)

    def _with_its_rows(self, setup: FinetuneRun) -> FinetuneRun:
        data = setup.data
        assert data
        largest = self._largest.get(_any_size(data), data.max_rows)
        if not data.max_rows or data.max_rows == largest:
            return setup
        trained = max(1, round(data.max_rows * (1 - (data.validation_fraction or 0))))
        fields = dict(data) | {"max_rows": largest, "training_rows": trained}
        fewer = FewerRows.model_construct(data.model_fields_set, **fields)
        return setup.model_copy(update={"data": fewer})

    def base_recipe(self, setup: FinetuneRun, entry: Entry) -> Recipe:
        context, model, place = self.context, setup.model, self.context.place(entry.keys)
        for key in () if setup.trainer else ("data", "model"):
            if getattr(setup, key) is None:
                raise InputError(f'{place}: the key "{key}" is missing')
        if self.study.prune != "none" and not setup.is_ours:
            whose = 'a "trainer"' if setup.trainer else f'"objective: {setup.objective}"'
            raise InputError(
                f"{self.place}.prune: the runs of {whose} cannot be stopped on the way"
            )
        layers: dict[str, list[str]] = {self.section: ["model", "data"]}
        for key, keys in entry.own.items():
            layers.setdefault(keys, []).append(key.partition(".")[0])
        base, parent = self.cell(model) or "the script's own model", None
        of_the_model = context.place(f"{last_to_set(layers, 'model')}.model")
        start: StartAndTokenizer | None = None
        if isinstance(model, FreshModel):
            base = f"{model.architecture} with random weights"
        elif isinstance(model, WinnerName):
            parent = self._starts.of_entry(model, entry, of_the_model)
            first = parent.runs[min(parent.runs)]
            start = RunSource(run=first.identity), parent.handover.tokenizer
            base = model.model_copy(update={"winner": [parent.name]}).words if parent.name else base
        elif model:
            start = context.models.resolve(model, of_the_model)
        if setup.trainer:
            script = planned_script(context, setup, start, place)
            self._planned[id(setup)] = Planned(setup, script, base, parent, None)
            return script.recipe
        refuse_unusable(setup, place)
        trl, snapshot = planned_objective(context, setup, place)
        arm = plan_arm(context, self._with_its_rows(setup), layers, entry.keys, start, trl)
        tokenizer = arm.data if arm.data and arm.data.recipe.tokenizer else None
        self._planned[id(setup)] = planned = Planned(setup, arm, base, parent, tokenizer, snapshot)
        return planned.recipe

    def horizons(self) -> tuple[list[float], list[float]]:
        horizons: list[float] = [WHOLE]
        for stop in reversed(STOPS) if self.study.prune != "none" else ():
            steps = ([p.last_step(h) for h in (stop, horizons[0])] for p in self.of_the_grids())
            # A budget counts tokens, and a stop that saves none is of no use to it.
            if not self.study.budget or all(shorter < longer for shorter, longer in steps):
                horizons.insert(0, stop)
        return horizons, horizons[:-1]

    def measured_on(self, recipe: Recipe) -> Hashable:
        """Give a value that is equal for runs whose validation losses can be compared."""
        if self.study.choose_by:
            return None
        if isinstance(recipe, ScriptRecipe):
            return recipe.trainer.sha256, repr(recipe.files), repr(recipe.tokenizer)
        assert isinstance(recipe, FinetuneRecipe)
        if not recipe.validations:
            return None
        data = recipe.data
        is_bytes = getattr(data.tokenizer, "vocab_size", None) == BYTE_VOCABULARY
        changes: dict[str, Any] = {"corpus": data.validation or data.corpus, "validation": None}
        changes["choice"] = data.choice.model_copy(update={"training_rows": None})
        changes |= {"tokenizer": None} if is_bytes else {}
        # A preference's loss has a scale of its own, and is measured from the model at the start.
        own = [recipe.trl.options if recipe.trl else None, recipe.model.plain()]
        is_relative = recipe.trl or not data.tokenizer
        return (
            data.model_copy(update=changes).identity,
            recipe.max_length,
            is_relative and digest(own),
        )

    def why_not_extended(self, key: str, setup: FinetuneRun) -> str | None:
        if key.partition(".")[0] in ("data", "model", "tokenizer", "max_length"):
            return 'is part of the model or the data, so compare it under "lines"'
        lengthens = (
            "steps",
            "epochs",
            *(() if setup.epochs else ("batch_size", "accumulation", "ranks")),
        )
        if key in lengthens:
            return "changes how many tokens a run trains on, so the search would have no bound"
        if key in ("ranks", "threads", "validations", "ulysses"):
            return "is no setting of the training itself, so list its values in the grid"
        return None

    # Its runs.

    def recipe(self, line: GridLine, candidate: Candidate) -> TuningRecipe:
        recipe = self.planned(line, candidate.config).up_to(candidate.horizon, candidate.seed)
        if isinstance(recipe, FinetuneRecipe) and recipe.trl and recipe.trl.objective == "kto":
            # Otherwise every seed would give the same run.
            shuffles = candidate.seed != self.keys.all_seeds[0]
            return recipe.model_copy(
                update={"trl": recipe.trl.model_copy(update={"shuffles": shuffles})}
            )
        return recipe

    def job(self, line: GridLine, candidate: Candidate) -> FinetuneJob | ScriptJob:
        planned, fields = self.planned(line, candidate.config), self.job_fields(line, candidate)
        recipe, how, models = fields["recipe"], planned.how, self.context.models
        under = planned.parent.handover.base if planned.parent else None
        own = under or recipe.model
        folder = models.folders.get(own.identity) if isinstance(own, Pretrained) else None
        fields |= {"base": planned.base, "under_the_start": under, "threads": planned.setup.threads}
        if isinstance(how, PlannedScript):
            sizes = {
                m.identity: model_sizes(models.config(m)) for m in filter(None, [recipe.model])
            }
            return ScriptJob(
                **fields, snapshot=how.snapshot, files=how.files, folder=folder, sizes=sizes
            )
        if recipe.stop_after:
            fields["keep"] = fields["keep"].model_copy(update={"weights": "none"})
        arms = {FinetuneJob.ARM: replace(how, recipe=recipe)}
        fields |= job_fields(self.context, arms, planned.setup.threads)
        if under and folder:
            fields["folders"] = {under.identity: folder}
        choices = finetune_choices(recipe, models.config(recipe.model), how.names_chunk)
        return FinetuneJob(
            **fields,
            most_steps=how.steps,
            snapshot=planned.snapshot,
            choices=[] if recipe.trl else choices,
        )

    def handover(self, line: GridLine, recipe: Recipe | None, place: str) -> Handover:
        planned = [self.planned(line, config) for config in line.configurations]
        if len(planned) > 1 and not (self._validates or self.measure):
            raise InputError(f'{place}: nothing picks a winner of "{self.section}". {HOLD_OUT}.')
        if len({repr(each.recipe.tokenizer) for each in planned}) > 1:
            raise InputError(
                f'{place}: the grid of "{self.section}" has several tokenizers, so the next stage '
                'could not prepare its rows. Compare those models under "lines".'
            )
        recipe, tokenizer = recipe or planned[0].recipe, planned[0].tokenizer
        assert isinstance(recipe, TuningRecipe) and not isinstance(tokenizer, Tokenizer)
        config = self.context.models.config(recipe.model)
        if isinstance(recipe, ScriptRecipe):
            return Handover(None, config)
        if isinstance(recipe.model, FreshModel):
            size = getattr(tokenizer, "vocab_size", None) or getattr(
                recipe.tokenizer, "vocab_size", 0
            )
            config = fresh_config(
                recipe.model, size or UNKNOWN_MODEL["vocab_size"], recipe.max_length
            )
        if recipe.untie_head and config:
            config = config | {"tie_word_embeddings": False}
        is_under = recipe.stores_only_its_adapter and isinstance(recipe.model, Pretrained)
        return Handover(tokenizer, config, cast(Pretrained, recipe.model) if is_under else None)

    def loss(self, result: Mapping[str, Any]) -> float:
        return validation_loss(result)

    def begin(
        self,
        line: GridLine,
        search: Search,
        done: Sequence[tuple[GridLine, Search]],
        opening: Callable[[GridLine], Search],
    ) -> tuple[GridLine, Search]:
        if not self.study.budget:
            # With no tokens to keep within, every configuration's run counts the same.
            search.span = lambda config, percent: Span(config, round(percent), round(percent))
            search.cost_unit = "% of a run"
        return line, search

    def needs_no_training(self, runs: list[Run]) -> set[str]:
        """Find the stopped runs whose steps a stored run has gone past. Only a score needs more."""
        store = self.context.store
        recipes = (run.job.recipe for run in runs if run.job.is_stopped and not self.measure)
        return {
            r.identity for r in recipes if isinstance(r, FinetuneRecipe) and longer_run(store, r)
        }

    def corpora(self) -> dict[str, tuple[str, DataJob]]:
        name = "the fine-tune" if self.section == "finetune" else stage_of_part(self.section)
        return {key: (name, job) for key, job in self.data.items() if job.recipe.tokenizer}

    def shortest_context(self) -> int | None:
        found = []
        for recipe in (each.recipe for each in self.of_the_grids()):
            sizes = model_sizes(self.context.models.config(recipe.model))
            is_fresh = isinstance(recipe.model, FreshModel)
            found.append(
                getattr(recipe, "max_length", 0) if is_fresh else sizes.get("positions", 0)
            )
        return min(found) or None

    def label(self, line: GridLine, candidate: Candidate) -> str:
        planned = self.planned(line, candidate.config)
        settings = label(self.configuration(line, candidate.config).settings, line.tuned)
        own = (name for part, name in line.parts.items() if part != PARENT)
        words = [planned.base, *own, settings, f"seed={candidate.seed}"]
        if self.section != "finetune":
            words.insert(0, f"{stage_of_part(self.section)} from")
        if getattr(planned.up_to(candidate.horizon), "stop_after", None):
            words.append(f"to {candidate.horizon:g}%")
        return " ".join(filter(None, words))

    def counted_under(self, line: GridLine, config: Config) -> str:
        planned = self.planned(line, config)
        by_method = f"{planned.base} lora" if planned.setup.lora else planned.base
        return " ".join(filter(None, line.parts.values())) or by_method

    def cells(self, line: GridLine, config: Config) -> dict[str, Any]:
        own = {"base": self.planned(line, config).base, "stage": stage_of_part(self.section)}
        return super().cells(line, config) | own

    def completed(self, section: Section) -> Section:
        assert self.scorer
        return self._starts.with_their_scores(section, self.scorer, self.place)
