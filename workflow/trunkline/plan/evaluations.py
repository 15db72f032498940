"""From a study's evaluations to their recipes, which name no run yet, and to their items.

Each evaluation is planned once for the whole study: its items or token files are identified by
their content, and a user's function is read without being run. `scoring.py` then fills in the run,
which gives each score an identity of its own.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.inputs.code import Code
from trunkline.inputs.files import expand
from trunkline.inputs.known import key_of
from trunkline.inputs.token_files import evaluation_tokens
from trunkline.plan.context import Context
from trunkline.plan.data import dataset_origin, local_files, refuse_tables, text_corpus
from trunkline.plan.functions import UserFunction, read_function, taken_arguments
from trunkline.plan.harness import planned_tasks
from trunkline.spec.base import unknown_name
from trunkline.spec.data_jobs import BYTES_PER_TOKEN, DataJob
from trunkline.spec.evaluations import Evaluation
from trunkline.spec.files import TokenFile
from trunkline.spec.recipes import (
    Corpus,
    DataRecipe,
    EvaluationRecipe,
    Function,
    Generating,
    ItemsKind,
    Prompting,
    RowChoice,
    Rows,
    TokenFiles,
)
from trunkline.spec.scoring_jobs import Scored

ITEMS: dict[str, ItemsKind] = {
    "text": "documents",
    "multiple_choice": "choices",
    "generate": "questions",
    "function": "rows",
}
# For estimates only: the bytes of an item, of a Hub split, and the choices that share a context.
ITEM_BYTES, UNKNOWN_SPLIT_BYTES, CHOICES = 4000, 20_000_000, 4
QUESTION_BYTES, WRITING = 400, 8


BUILT_IN_METRICS: dict[str, dict[str, bool | None]] = {
    "text": {"bits_per_byte": False, "loss": False},
    "tokens": {"loss": False},
    "multiple_choice": {"bits_per_byte": False, "acc": True, "acc_norm": True},
    "generate": {"exact_match": True},
}
USUAL_METRICS = {name: way for each in BUILT_IN_METRICS.values() for name, way in each.items()}
NO_TABLES = ' A task of lm-evaluation-harness, under "harness", can read them.'


class Directions(NamedTuple):
    """Which way each metric of an evaluation is better."""

    higher: dict[str, bool | None]
    # Whether less is better of all others. If not, only a built-in metric's name tells.
    is_complete: bool

    def better(self, metric: str) -> int:
        """Give the sign of a change for the better, or 0 if that is not known."""
        higher = self.higher.get(metric, False if self.is_complete else USUAL_METRICS.get(metric))
        return 0 if higher is None else 1 if higher else -1


@dataclass(frozen=True)
class PlannedEvaluation:
    spec: Evaluation
    # With an empty name for the run.
    scored: Scored
    # The job that stores its items, unless it has none or reads token files in place.
    items: DataJob | None
    # The user's function, or the programs among their tasks.
    code: Code | None = None
    # The metrics that it is known to give, each with whether more is better, if that is known.
    metrics: dict[str, bool | None] = field(default_factory=dict)

    @property
    def directions(self) -> Directions:
        listed = self.spec.higher_is_better
        return Directions(self.metrics | dict.fromkeys(listed or (), True), listed is not None)


def row_choice(spec: Evaluation) -> RowChoice:
    """Say which rows an evaluation reads, and which of their fields."""
    if spec.scored_by == "multiple_choice":
        return RowChoice(
            max_rows=spec.limit,
            context_field=spec.context_field,
            choices_field=spec.choices_field,
            answer_field=spec.answer_field,
        )
    if spec.scored_by == "generate":
        answers = spec.answer_field if "answer_field" in spec.model_fields_set else None
        return RowChoice(max_rows=spec.limit, prompt_field=spec.prompt_field, answer_field=answers)
    return RowChoice(max_rows=spec.limit, text_field=None if spec.function else spec.text_field)


def generating(spec: Evaluation) -> Generating | None:
    return Generating(**spec.values(Generating)) if spec.scored_by == "generate" else None


def _held_out(context: Context, spec: Evaluation, place: str) -> tuple[DataRecipe, dict[str, Any]]:
    """Make the recipe and the location of items that are a corpus's held-out documents."""
    corpora = context.study.named_corpora
    assert spec.corpus
    if spec.corpus not in corpora:
        raise InputError(f"{place}.corpus: {unknown_name('corpus', spec.corpus, corpora)}")
    if corpora[spec.corpus].tokens:
        raise InputError(f'{place}.corpus: "{spec.corpus}" has tokens, and so no documents')
    corpus, location = text_corpus(context, corpora[spec.corpus], f"{place}.corpus")
    choice = RowChoice(max_rows=spec.limit)
    return DataRecipe(kind="held_out", corpus=corpus, tokenizer=None, choice=choice), location


def _listed(context: Context, spec: Evaluation, place: str) -> tuple[DataRecipe, dict[str, Any]]:
    """Make the recipe and the location of items that come from files or a dataset."""
    corpus: Corpus | Rows
    if spec.hub:
        origin = dataset_origin(context, spec.hub, spec.revision, place)
        location = {"files": origin.files, "folder": origin.folder}
        corpus = Rows(
            hub=origin.hub, revision=origin.revision, subset=spec.subset, split=spec.split
        )
    else:
        files, sha256, _ = local_files(context, spec, place)
        refuse_tables(files, place, NO_TABLES)
        # Their names are in no identity, so neither may be their order.
        location = {"files": sorted(files, key=lambda file: (file.format, file.sha256))}
        corpus = Corpus(sha256=sha256, text_field=None, validation_fraction=0.0)
    kind = ITEMS[spec.scored_by]
    return DataRecipe(kind=kind, corpus=corpus, tokenizer=None, choice=row_choice(spec)), location


def _items_job(context: Context, name: str, spec: Evaluation, place: str) -> DataJob:
    recipe, location = (_held_out if spec.corpus else _listed)(context, spec, place)
    return DataJob(
        store=context.store.root,
        label=f"read the items of {name}",
        place=place,
        recipe=recipe,
        vocab_size=None,
        **location,
    )


def _bytes(spec: Evaluation, items: DataJob) -> int:
    """Estimate how much text a model reads to score these items."""
    corpus = items.recipe.corpus
    size = items.bytes if items.files else UNKNOWN_SPLIT_BYTES
    if isinstance(corpus, Corpus) and spec.corpus:
        size = int(size * corpus.validation_fraction)
    if spec.limit:
        size = min(size, spec.limit * ITEM_BYTES)
    if spec.metric == "generate":
        # A token that is written costs as much as several that are read.
        count = spec.limit or size // QUESTION_BYTES + 1
        return size + count * spec.max_new_tokens * BYTES_PER_TOKEN * WRITING
    return size * (CHOICES if spec.metric == "multiple_choice" else 1)


def _function(context: Context, spec: Evaluation, place: str) -> tuple[UserFunction, Function]:
    assert spec.function
    sources = expand(spec.sources or [], f"{place}.sources", empty=True)
    found = read_function(context, spec.function, sources, spec.ignored, f"{place}.function")
    first = ["the model", "the tokenizer"]
    if spec.kind != "function":
        first.append("the rows")
    arguments = taken_arguments(found.signature, first, spec.options, f'{place}: "{spec.function}"')
    unused = spec.options.keys() - arguments.keys()
    if unused:
        raise InputError(f'{place}.options: "{spec.function}" takes no "{min(unused)}"')
    models = context.pins.pin_models(spec.hub_models or (), f"{place}.hub_models")
    named = Function(
        name=spec.function, sha256=found.sha256, arguments=arguments, hub_models=models
    )
    return found, named


def _token_files(
    context: Context, spec: Evaluation, place: str
) -> tuple[TokenFiles, list[TokenFile]]:
    def find() -> tuple[dict[str, Any], list[TokenFile]]:
        corpus, files = evaluation_tokens(spec, place, context.digests)
        return corpus.model_dump(mode="json"), files

    key = key_of("scored tokens", spec.tokens, spec.dtype, spec.vocab_size)
    present = functools.partial(context.digests.of_those_there, spec.tokens or [])
    corpus, files = context.known.of_files(key, find, present)
    if files:
        context.known.list_files(corpus["validation"], files)
    return TokenFiles(**corpus), files or []


def _of_the_harness(context: Context, name: str, spec: Evaluation, place: str) -> PlannedEvaluation:
    tasks = planned_tasks(context, spec, place)
    choice = RowChoice(max_rows=spec.limit)
    data = DataRecipe(kind="tasks", corpus=tasks.corpus, tokenizer=None, choice=choice)
    items = DataJob(
        store=context.store.root,
        label=f"read the tasks of {name}",
        place=place,
        recipe=data,
        vocab_size=None,
        files=tasks.files,
        task_folders=tasks.folders,
    )
    prompting = Prompting(**spec.values(Prompting))
    recipe = EvaluationRecipe(run="", metric="harness", data=data, prompting=prompting)
    size = CHOICES * _bytes(spec, items)
    scored = Scored(name=name, place=place, recipe=recipe, bytes=size, task_folders=tasks.folders)
    return PlannedEvaluation(spec, scored, items, tasks.code, tasks.metrics)


def _planned(context: Context, name: str, spec: Evaluation) -> PlannedEvaluation:
    place = context.place(f"evaluations.{name}")
    if spec.harness:
        return _of_the_harness(context, name, spec, place)
    if spec.tokens:
        corpus, files = _token_files(context, spec, place)
        recipe = EvaluationRecipe(run="", metric="tokens", data=corpus, most_tokens=spec.limit)
        count = sum(file.count for file in files)
        size = BYTES_PER_TOKEN * min(count, spec.limit or count)
        scored = Scored(name=name, place=place, recipe=recipe, token_files=files, bytes=size)
        return PlannedEvaluation(spec, scored, None, None, BUILT_IN_METRICS["tokens"])
    items = None if spec.kind == "function" else _items_job(context, name, spec, place)
    code, function = _function(context, spec, place) if spec.function else (None, None)
    recipe = EvaluationRecipe(
        run="",
        metric="function" if function else spec.metric,
        data=items.recipe if items else None,
        function=function,
        generating=generating(spec),
    )
    scored = Scored(
        name=name, place=place, recipe=recipe, bytes=_bytes(spec, items) if items else 0
    )
    metrics = BUILT_IN_METRICS.get(spec.scored_by, {})
    return PlannedEvaluation(spec, scored, items, code.code if code else None, metrics)


def planned_evaluations(context: Context) -> dict[str, PlannedEvaluation]:
    """Plan the study's evaluations, by name. Their files are read once for all rounds."""

    def plan_all() -> dict[str, PlannedEvaluation]:
        named = context.study.named_evaluations
        return {name: _planned(context, name, spec) for name, spec in named.items()}

    return context.once("evaluations", plan_all)
