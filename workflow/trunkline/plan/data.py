"""From a study's sources of data to their recipes, and to the jobs that prepare them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trunkline.base.errors import InputError
from trunkline.inputs.files import folder_files, source_files
from trunkline.inputs.token_files import token_corpus
from trunkline.plan.context import Context
from trunkline.spec.base import digest
from trunkline.spec.files import SourceFile
from trunkline.spec.jobs import DataJob, Demand
from trunkline.spec.recipes import (
    TEMPLATE_DATE,
    Corpus,
    DataRecipe,
    Dataset,
    Pretrained,
    RowChoice,
    Rows,
    TrainedTokenizer,
)
from trunkline.spec.sources import DataSource, RowSource, TextSource, Tokenizer

VALIDATION_DOCUMENTS = 10_000
# As fine-tuning data these would pass for plain text, and teach the model their commas.
TABLES = (".csv", ".tsv", ".xlsx")


@dataclass(frozen=True)
class DatasetOrigin:
    """Where a dataset comes from: a commit on the Hub, or a folder that is known by its content."""

    hub: str | None
    revision: str
    folder: Path | None = None
    files: list[SourceFile] = field(default_factory=list)


def rows_job(
    context: Context,
    keys: str,
    source: RowSource,
    tokenizer: Tokenizer | Pretrained,
    kind: Literal["chat", "problems"] = "chat",
) -> DataJob:
    """The job that prepares the conversations or problems of the set-up at `keys`."""
    place = context.place(f"{keys}.{'task' if kind == 'problems' else 'data'}")
    corpus: Corpus | Rows
    if source.hub:
        origin = _dataset_origin(context, source.hub, source.revision, place)
        files, folder = origin.files, origin.folder
        corpus = Rows(
            hub=origin.hub, revision=origin.revision, subset=source.subset, split=source.split
        )
    else:
        files, folder = _local_files(context, source, place), None
        _refuse_tables(files, place)
        corpus = Corpus(sha256=_content(files), text_field=None, validation_fraction=0.0)
    choice = RowChoice(**source.values(RowChoice))
    tokenizer_recipe = _tokenizer_recipe(context, keys, tokenizer, corpus, choice)
    recipe = DataRecipe(kind=kind, corpus=corpus, tokenizer=tokenizer_recipe, choice=choice)
    if isinstance(tokenizer_recipe, Pretrained) and _has_date(context, tokenizer_recipe):
        recipe = recipe.model_copy(update={"template_date": TEMPLATE_DATE.isoformat()})
    return _job(
        context,
        keys,
        place,
        recipe,
        files=files,
        folder=folder,
        vocab_size=tokenizer.vocab_size if isinstance(tokenizer, Tokenizer) else None,
        tokenizer_folder=context.models.folders.get(tokenizer_recipe.identity),
    )


def _has_date(context: Context, tokenizer: Pretrained) -> bool:
    stored = context.store.tokenizer_path(tokenizer.identity)
    return context.once(tokenizer, lambda: context.models.template_has_date(tokenizer, stored))


def stream_job(
    context: Context, keys: str, source: TextSource, tokenizer: Tokenizer, demand: Demand
) -> DataJob:
    """The job that prepares a stream of tokens for pretraining, long enough for `demand`."""
    place = context.place(f"{keys}.data")
    vocab_size = source.vocab_size or tokenizer.vocab_size
    if source.tokens:
        tokens, splits = token_corpus(source, vocab_size, place, context.digests)
        demand.check(place, sum(file.count for file in splits["train"]))
        recipe = DataRecipe(kind="stream", corpus=tokens, tokenizer=None)
        return _job(
            context, keys, place, recipe, vocab_size=vocab_size, demand=demand, token_files=splits
        )
    corpus: Corpus | Dataset
    if source.hub:
        origin = _dataset_origin(context, source.hub, source.revision, place)
        files, folder = origin.files, origin.folder
        corpus = _streamed_dataset(source, origin)
    else:
        files, folder = _local_files(context, source, place), None
        corpus = _local_corpus(source, files, demand, place)
    tokenizer_recipe = _tokenizer_recipe(context, keys, tokenizer, corpus, RowChoice())
    recipe = DataRecipe(kind="stream", corpus=corpus, tokenizer=tokenizer_recipe)
    return _job(
        context,
        keys,
        place,
        recipe,
        vocab_size=vocab_size,
        demand=demand,
        files=files,
        folder=folder,
    )


def _job(context: Context, keys: str, place: str, recipe: DataRecipe, **fields: Any) -> DataJob:
    label = f"{'tokenize' if recipe.tokenizer else 'check'} the data of {keys}"
    return DataJob(store=context.store.root, label=label, place=place, recipe=recipe, **fields)


def _local_files(context: Context, source: DataSource, place: str) -> list[SourceFile]:
    key = ("files", *(source.files or ()))
    return context.once(key, lambda: source_files(source, place, context.digests))


def _refuse_tables(files: list[SourceFile], place: str) -> None:
    for file in files:
        suffix = file.path.suffix.lower()
        if suffix in TABLES:
            raise InputError(
                f'{place}.files: "{file.path.name}": {suffix} files are not read. '
                "Use JSONL, JSON, parquet or plain text."
            )


def _local_corpus(
    source: TextSource, files: list[SourceFile], demand: Demand, place: str
) -> Corpus:
    # A token covers a byte of UTF-8 at least, and a file in UTF-16 is over half that long.
    size = sum(file.size for file in files)
    size_is_known = not any(file.packed for file in files)
    if size_is_known and demand.tokens > 2 * size and not demand.repeats:
        raise demand.shortage(place, f"the files hold {size:,} bytes")
    has_rows = any(file.format in ("jsonl", "parquet") for file in files)
    return Corpus(
        sha256=_content(files),
        text_field=source.text_field if has_rows else None,
        validation_fraction=source.validation_fraction,
    )


def _dataset_origin(context: Context, name: str, revision: str | None, place: str) -> DatasetOrigin:
    folder = Path(name).expanduser().absolute()
    # `datasets` itself takes a folder of that name in preference to the Hub.
    if not folder.is_dir():
        pinned = context.pins.pin(name, revision, place, dataset=True)
        return DatasetOrigin(pinned.hub, pinned.revision)
    if revision:
        raise InputError(f'{place}: "{name}" is a folder here, which has no "revision"')
    files = folder_files(folder, context.digests)
    content = [[file.path.relative_to(folder).as_posix(), file.sha256] for file in files]
    return DatasetOrigin(None, digest(content), folder, files)


def _streamed_dataset(source: TextSource, origin: DatasetOrigin) -> Dataset:
    usual_documents = None if source.validation_split else VALIDATION_DOCUMENTS
    return Dataset(
        hub=origin.hub,
        revision=origin.revision,
        subset=source.subset,
        split=source.split,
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
        place = context.place(f"{keys}.tokenizer")
        return context.pins.pin(tokenizer.hub, tokenizer.revision, place)
    return TrainedTokenizer(
        corpus=corpus,
        sample_bytes=tokenizer.sample_bytes,
        vocab_size=tokenizer.vocab_size,
        choice=choice,
    )


def _content(files: list[SourceFile]) -> str:
    """The digest of some files, whatever their names and order."""
    return digest(sorted([file.format, file.sha256] for file in files))
