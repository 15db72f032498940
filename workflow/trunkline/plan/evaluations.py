"""From a study's evaluations to their recipes, which name no run yet, and to their items."""

import functools
from dataclasses import dataclass
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.files import expand
from trunkline.inputs.known import key_of
from trunkline.inputs.token_files import evaluation_tokens
from trunkline.plan.context import Context
from trunkline.plan.data import dataset_origin, local_files, refuse_tables, text_corpus
from trunkline.plan.functions import UserFunction, read_function, taken_arguments
from trunkline.spec.base import unknown_name
from trunkline.spec.evaluations import Evaluation
from trunkline.spec.files import TokenFile
from trunkline.spec.jobs import BYTES_PER_TOKEN, DataJob, Scored
from trunkline.spec.recipes import (
    Corpus,
    DataRecipe,
    EvaluationRecipe,
    Function,
    ItemsKind,
    RowChoice,
    Rows,
    TokenFiles,
)

ITEMS: dict[str, ItemsKind] = {
    "text": "documents",
    "multiple_choice": "choices",
    "function": "rows",
}
# For estimates only: the bytes of an item, of a Hub split, and the choices that share a context.
ITEM_BYTES, UNKNOWN_SPLIT_BYTES, CHOICES = 4000, 20_000_000, 4


@dataclass(frozen=True)
class PlannedEvaluation:
    spec: Evaluation
    # With an empty name for the run.
    scored: Scored
    # The job that stores its items, unless it has none or reads token files in place.
    items: DataJob | None
    function: UserFunction | None


def row_choice(spec: Evaluation) -> RowChoice:
    """Which rows an evaluation reads, and which of their fields."""
    if spec.scored_by == "multiple_choice":
        return RowChoice(
            max_rows=spec.limit,
            context_field=spec.context_field,
            choices_field=spec.choices_field,
            answer_field=spec.answer_field,
        )
    return RowChoice(max_rows=spec.limit, text_field=None if spec.function else spec.text_field)


def _held_out(context: Context, spec: Evaluation, place: str) -> tuple[DataRecipe, dict[str, Any]]:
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
    corpus: Corpus | Rows
    if spec.hub:
        origin = dataset_origin(context, spec.hub, spec.revision, place)
        location = {"files": origin.files, "folder": origin.folder}
        corpus = Rows(
            hub=origin.hub, revision=origin.revision, subset=spec.subset, split=spec.split
        )
    else:
        files, sha256, _ = local_files(context, spec, place)
        refuse_tables(files, place)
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
    """Roughly how much text a model reads to score these items."""
    corpus = items.recipe.corpus
    size = items.bytes if items.files else UNKNOWN_SPLIT_BYTES
    if isinstance(corpus, Corpus) and spec.corpus:
        size = int(size * corpus.validation_fraction)
    if spec.limit:
        size = min(size, spec.limit * ITEM_BYTES)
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


def _planned(context: Context, name: str, spec: Evaluation) -> PlannedEvaluation:
    place = context.place(f"evaluations.{name}")
    if spec.tokens:
        corpus, files = _token_files(context, spec, place)
        recipe = EvaluationRecipe(run="", metric="tokens", data=corpus, most_tokens=spec.limit)
        count = sum(file.count for file in files)
        size = BYTES_PER_TOKEN * min(count, spec.limit or count)
        scored = Scored(name=name, place=place, recipe=recipe, token_files=files, bytes=size)
        return PlannedEvaluation(spec, scored, None, None)
    items = None if spec.kind == "function" else _items_job(context, name, spec, place)
    code, function = _function(context, spec, place) if spec.function else (None, None)
    recipe = EvaluationRecipe(
        run="",
        metric="function" if function else spec.metric,
        data=items.recipe if items else None,
        function=function,
    )
    scored = Scored(
        name=name, place=place, recipe=recipe, bytes=_bytes(spec, items) if items else 0
    )
    return PlannedEvaluation(spec, scored, items, code)


def planned_evaluations(context: Context) -> dict[str, PlannedEvaluation]:
    """The study's evaluations by name. Their files are read once, however many stages there are."""

    def plan_all() -> dict[str, PlannedEvaluation]:
        named = context.study.named_evaluations
        return {name: _planned(context, name, spec) for name, spec in named.items()}

    return context.once("evaluations", plan_all)
