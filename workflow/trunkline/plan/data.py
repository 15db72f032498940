"""From a study's sources of data to their recipes, and to the jobs that prepare them.

A source is local files, token files or a dataset. Its recipe knows it by a digest of its content or
by a pinned Hub commit, and only the job knows where it lies. `stream_job` plans a stream of tokens
for pretraining, and `rows_job` the rows for fine-tuning. Files are looked at through
`context.known`, so that a study can still be planned where they are absent.
"""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.base.errors import AbsentError, InputError
from trunkline.base.folders import typed_path
from trunkline.inputs.files import folder_files, source_files
from trunkline.inputs.known import key_of
from trunkline.inputs.token_files import token_corpus
from trunkline.plan.context import Context
from trunkline.spec.base import digest
from trunkline.spec.data_jobs import DataJob, Demand
from trunkline.spec.files import SourceFile, TokenFile
from trunkline.spec.parts import BYTE_VOCABULARY
from trunkline.spec.recipes import (
    TEMPLATE_DATE,
    Corpus,
    DataRecipe,
    Dataset,
    Pretrained,
    RowChoice,
    Rows,
    RowsKind,
    TokenFiles,
    TrainedTokenizer,
)
from trunkline.spec.sources import DataSource, RowSource, TextSource, Tokenizer, ValidatedSource

VALIDATION_DOCUMENTS = 10_000
# As fine-tuning data these would pass for plain text, and teach the model their commas.
TABLES = (".csv", ".tsv", ".xlsx")
# A job stands for the tokenizer of the earlier stage's data that it prepares, and None for one that
# such a stage has yet to save.
RowsTokenizer = Tokenizer | Pretrained | DataJob | None


@dataclass(frozen=True)
class DatasetOrigin:
    """Where a dataset comes from: a commit on the Hub, or a folder that is known by its content."""

    hub: str | None
    revision: str
    folder: Path | None = None
    files: list[SourceFile] = field(default_factory=list)


class LocalFiles(NamedTuple):
    """A source's files. There are none if they are absent, and the store's note has stood in."""

    files: list[SourceFile]
    sha256: str
    has_rows: bool


class StreamKeys(NamedTuple):
    """Where a stream's source and tokenizer stand in the study, and what its job calls it."""

    source: str
    tokenizer: str
    label: str


def _rows_corpus(
    context: Context, source: RowSource, place: str
) -> tuple[Corpus | Rows, dict[str, Any]]:
    """Identify a corpus of rows, and return it with the fields that tell a job where it lies."""
    if source.hub:
        origin = dataset_origin(context, source.hub, source.revision, place)
        rows = Rows(
            hub=origin.hub, revision=origin.revision, subset=source.subset, split=source.split
        )
        return rows, {"files": origin.files, "folder": origin.folder}
    files, sha256, _ = local_files(context, source, place)
    refuse_tables(files, place)
    corpus = Corpus(sha256=sha256, text_field=None, validation_fraction=0.0)
    return corpus, {"files": files}


def _validation_source(source: RowSource) -> RowSource | None:
    if not isinstance(source, ValidatedSource):
        return None
    if source.validation_split:
        return source.model_copy(update={"split": source.validation_split})
    return RowSource(files=source.validation_files) if source.validation_files else None


def _prints_the_date(context: Context, tokenizer: Pretrained) -> bool:
    """Say whether a tokenizer's chat template prints the current date."""
    stored = context.store.tokenizer_path(tokenizer.identity)
    key = key_of("dated", tokenizer.identity)
    template = context.models.template
    return context.known.lasting(key, lambda: "strftime_now" in template(tokenizer, stored))


def rows_job(
    context: Context,
    keys: str,
    source: RowSource,
    tokenizer: RowsTokenizer,
    kind: RowsKind = "chat",
    reading: int = 1,
) -> DataJob:
    """Plan the job that prepares the conversations or problems of the set-up at `keys`."""
    place = context.place(f"{keys}.{'task' if kind == 'problems' else 'data'}")
    corpus, fields = _rows_corpus(context, source, place)
    choice = RowChoice(**source.values(RowChoice), reading=reading)
    of_all = choice.model_copy(update={"training_rows": None})
    chosen = None
    if isinstance(tokenizer, DataJob):
        chosen = tokenizer.recipe.tokenizer
        if isinstance(chosen, TrainedTokenizer):
            fields["tokenizer_corpus"] = tokenizer.tokenizer_corpus or tokenizer
    elif tokenizer:
        chosen = _tokenizer_recipe(context, f"{keys}.tokenizer", tokenizer, corpus, of_all)
    recipe = DataRecipe(kind=kind, corpus=corpus, tokenizer=chosen, choice=choice)
    if isinstance(chosen, Pretrained) and _prints_the_date(context, chosen):
        recipe = recipe.model_copy(update={"template_date": TEMPLATE_DATE.isoformat()})
    shared = {
        "vocab_size": tokenizer.vocab_size if isinstance(tokenizer, Tokenizer) else None,
        "tokenizer_folder": context.models.folders.get(chosen.identity) if chosen else None,
    }
    held_out = _validation_source(source)
    if held_out:
        other_place = f"{place}.validation"
        other, location = _rows_corpus(context, held_out, other_place)
        if other == corpus:
            raise InputError(f'{place}: "validation_files" are the files that are trained on')
        of_other = recipe.model_copy(update={"corpus": other})
        fields["validation"] = _job(context, keys, other_place, of_other, **location, **shared)
        recipe = recipe.model_copy(update={"validation": other})
    return _job(context, keys, place, recipe, **fields, **shared)


def text_corpus(
    context: Context, source: TextSource, place: str
) -> tuple[Corpus | Dataset, dict[str, Any]]:
    """Identify a corpus of text, and return it with the fields that tell a job where it lies."""
    if source.hub:
        origin = dataset_origin(context, source.hub, source.revision, place)
        return _streamed_dataset(source, origin), {"files": origin.files, "folder": origin.folder}
    files, sha256, has_rows = local_files(context, source, place)
    for file in files if source.where else ():
        if file.format not in ("jsonl", "parquet"):
            raise InputError(f'{place}.where: "{file.path.name}" is plain text, and has no fields')
    corpus = Corpus(
        where=source.where or [],
        sha256=sha256,
        text_field=source.text_field if has_rows else None,
        validation_fraction=source.validation_fraction,
    )
    return corpus, {"files": files}


def _stream(source: TextSource, demand: Demand, place: str, **fields: Any) -> DataRecipe:
    """Make a stream's recipe, unless its `max_tokens` are too few for the runs that read it."""
    if source.max_tokens and demand.tokens > source.max_tokens and not demand.repeats:
        raise demand.shortage(place, f'"max_tokens" is {source.max_tokens:,}')
    return DataRecipe(kind="stream", max_tokens=source.max_tokens, **fields)


def stream_job(
    context: Context,
    keys: StreamKeys,
    source: TextSource,
    tokenizer: Tokenizer,
    demand: Demand,
    tokenizer_corpus: DataJob | None = None,
) -> DataJob:
    """Plan the job that prepares a stream of tokens for pretraining, long enough for `demand`.

    With a `tokenizer_corpus`, the tokenizer is the one that learns from that job's corpus.
    """
    place = context.place(keys.source)
    vocab_size = source.vocab_size or tokenizer.vocab_size
    fields = {"vocab_size": vocab_size, "demand": demand, "tokenizer_corpus": tokenizer_corpus}
    if source.tokens:
        tokens, splits = _token_corpus(context, source, vocab_size, place)
        if splits["train"]:
            demand.check(place, sum(file.count for file in splits["train"]))
        recipe = _stream(source, demand, place, corpus=tokens, tokenizer=None)
        return _job(context, keys.label, place, recipe, token_files=splits, **fields)
    corpus, location = text_corpus(context, source, place)
    if tokenizer_corpus:
        chosen = tokenizer_corpus.recipe.tokenizer
    else:
        chosen = _tokenizer_recipe(context, keys.tokenizer, tokenizer, corpus, RowChoice())
    recipe = _stream(source, demand, place, corpus=corpus, tokenizer=chosen)
    return _job(context, keys.label, place, recipe, **location, **fields)


def continued_stream_job(
    context: Context, keys: StreamKeys, source: TextSource, of: DataJob | Pretrained, demand: Demand
) -> DataJob:
    """Plan a stream of text for a model that has a tokenizer: its own, or that of its last data."""
    place, earlier = context.place(keys.source), of if isinstance(of, DataJob) else None
    tokenizer = of.recipe.tokenizer if isinstance(of, DataJob) else of
    corpus, fields = text_corpus(context, source, place)
    opens, size = isinstance(tokenizer, Pretrained), None
    if earlier and earlier.recipe.kind == "stream":
        opens = earlier.recipe.opens_documents
    if earlier and isinstance(tokenizer, TrainedTokenizer):
        learnt_from, size = earlier.tokenizer_corpus or earlier, tokenizer.vocab_size
        if learnt_from.recipe.kind == "stream":
            fields["tokenizer_corpus"] = learnt_from
        elif size > BYTE_VOCABULARY:
            raise InputError(
                f"{place}: the model's tokenizer was learnt from a fine-tune's rows, so "
                'pretraining cannot follow it as a "stage". Export it, and name its "folder".'
            )
    assert tokenizer
    recipe = _stream(
        source, demand, place, corpus=corpus, tokenizer=tokenizer, opens_documents=opens
    )
    fields["tokenizer_folder"] = context.models.folders.get(tokenizer.identity)
    return _job(context, keys.label, place, recipe, **fields, vocab_size=size, demand=demand)


def _job(context: Context, name: str, place: str, recipe: DataRecipe, **fields: Any) -> DataJob:
    label = f"{'tokenize' if recipe.tokenizer else 'check'} the data of {name}"
    return DataJob(store=context.store.root, label=label, place=place, recipe=recipe, **fields)


def _token_corpus(
    context: Context, source: TextSource, vocab_size: int, place: str
) -> tuple[TokenFiles, dict[str, list[TokenFile]]]:
    def find() -> tuple[dict[str, Any], dict[str, list[TokenFile]]]:
        corpus, splits = token_corpus(source, vocab_size, place, context.digests)
        return corpus.model_dump(mode="json"), splits

    names = [source.tokens, source.validation_tokens]
    key = key_of("tokens", *names, source.validation_fraction, source.dtype, vocab_size)
    named = [name for each in names for name in each or ()]
    present = functools.partial(context.digests.of_those_there, named)
    corpus, splits = context.known.of_files(key, find, present)
    for split, files in (splits or {}).items():
        if corpus[split]:
            context.known.list_files(corpus[split], files)
    return TokenFiles(**corpus), splits or {"train": [], "validation": []}


def local_files(context: Context, source: DataSource, place: str) -> LocalFiles:
    """List a source's files and digest their content, once for all rounds."""

    def find() -> tuple[list[Any], list[SourceFile]]:
        files = source_files(source, place, context.digests)
        has_rows = any(file.format in ("jsonl", "parquet") for file in files)
        return [content_of(files), has_rows], files

    def known() -> LocalFiles:
        if source.builtin:
            what = f'"{source.builtin}", which is made from the source of Python\'s own library'
            fact, files = context.known.of_machine(key, find, what)
            context.known.listings[fact[0]] = {source.builtin: fact[0]}
        else:
            present = functools.partial(context.digests.of_those_there, source.files or [])
            fact, files = context.known.of_files(key, find, present)
            if files:
                context.known.list_files(fact[0], files)
        return LocalFiles(files or [], *fact)

    key = key_of("files", source.builtin or source.files)
    return context.once(key, known)


def refuse_tables(files: list[SourceFile], place: str, other_way: str = "") -> None:
    for file in files:
        suffix = file.path.suffix.lower()
        if suffix in TABLES:
            raise InputError(
                f'{place}.files: "{file.path.name}": {suffix} files are not read. '
                f"Use JSONL, JSON, parquet or plain text.{other_way}"
            )


def dataset_origin(context: Context, name: str, revision: str | None, place: str) -> DatasetOrigin:
    """Resolve a dataset's name to a local folder, or else to a pinned commit on the Hub."""
    folder = typed_path(name).absolute()
    # `datasets` itself takes a folder of that name in preference to the Hub.
    key = key_of("dataset", name)
    if not (folder.is_dir() or context.known.was_a_folder(key)):
        pinned = context.pins.pin(name, revision, place, dataset=True)
        return DatasetOrigin(pinned.hub, pinned.revision)
    if revision:
        raise InputError(f'{place}: "{name}" is a folder here, which has no "revision"')

    def find() -> tuple[str, list[SourceFile]]:
        if not folder.is_dir():
            raise AbsentError(f'{place}: "{name}" is no folder (looked for {folder})')
        files = folder_files(folder, context.digests)
        return digest([[f.path.relative_to(folder).as_posix(), f.sha256] for f in files]), files

    content, files = context.known.of_files(key, find)
    if files:
        context.known.list_files(content, files)
    return DatasetOrigin(None, content, folder, files or [])


def _streamed_dataset(source: TextSource, origin: DatasetOrigin) -> Dataset:
    usual_documents = None if source.validation_split else VALIDATION_DOCUMENTS
    return Dataset(
        hub=origin.hub,
        revision=origin.revision,
        subset=source.subset,
        split=source.split,
        where=source.where or [],
        text_field=source.text_field,
        validation_split=source.validation_split or source.split,
        validation_documents=source.validation_documents or usual_documents,
    )


def _tokenizer_recipe(
    context: Context,
    keys: str,
    tokenizer: Tokenizer | Pretrained,
    corpus: Corpus | Dataset | Rows,
    choice: RowChoice,
) -> TrainedTokenizer | Pretrained:
    if isinstance(tokenizer, Pretrained):
        return tokenizer
    if tokenizer.hub:
        return context.pins.pin(tokenizer.hub, tokenizer.revision, context.place(keys))
    return TrainedTokenizer(
        corpus=corpus,
        sample_bytes=tokenizer.sample_bytes,
        vocab_size=tokenizer.vocab_size,
        choice=choice,
    )


def content_of(files: list[SourceFile]) -> str:
    """Digest the content of some files, whatever their names and order."""
    return digest(sorted([file.format, file.sha256] for file in files))
