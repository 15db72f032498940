"""What the planners of all three sections share: the study, the store, and data resolved once."""

import functools
from pathlib import Path
from typing import Any, Literal

from trunkline.base.errors import InputError
from trunkline.inputs.files import Digests, folder_files, source_files
from trunkline.inputs.hub import Pins
from trunkline.inputs.models import Models
from trunkline.inputs.token_files import token_corpus
from trunkline.spec.base import digest
from trunkline.spec.jobs import DataJob, Demand, SourceFile
from trunkline.spec.recipes import (
    Corpus,
    DataRecipe,
    Dataset,
    Pretrained,
    RowChoice,
    Rows,
    TrainedTokenizer,
)
from trunkline.spec.sources import RowSource, Source, TextSource, Tokenizer
from trunkline.store.store import Store
from trunkline.studies.horizon.own_code import OwnCode
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.study import Study

WORK = Path("results/.work")
LOCK_FILE = Path("trunkline.lock")
VALIDATION_DOCUMENTS = 10_000
# As fine-tuning data these would pass for plain text, and teach the model their commas.
TABLES = (".csv", ".tsv", ".xlsx")


class Context:
    def __init__(self, study: Study, origin: str, replan: bool = False) -> None:
        self.study, self.origin, self.replan = study, origin, replan
        self.store = Store(study.store_path)
        self.pins = Pins(LOCK_FILE)
        self.digests = Digests(WORK / "digests.json")
        self.models = Models(self.pins, self.digests)
        self._files: dict[tuple[str, ...], list[SourceFile]] = {}
        self._stream: DataJob | None = None

    def place(self, keys: str) -> str:
        return f"{self.origin}: {keys}"

    @functools.cached_property
    def own_code(self) -> OwnCode:
        assert self.study.horizon
        return OwnCode(self.study.horizon, self.place("horizon"), WORK / "code")

    def _source_files(self, source: Source, place: str) -> list[SourceFile]:
        names = tuple(source.files or ())
        if names not in self._files:
            self._files[names] = source_files(source, place, self.digests)
        return self._files[names]

    def _data_place(self, keys: str, kind: str) -> str:
        return self.place(f"{keys}.{'task' if kind == 'problems' else 'data'}")

    def _job(self, keys: str, recipe: DataRecipe, **fields: Any) -> DataJob:
        label = f"{'tokenize' if recipe.tokenizer else 'check'} the data of {keys}"
        place = self._data_place(keys, recipe.kind)
        return DataJob(store=self.store.root, label=label, place=place, recipe=recipe, **fields)

    def rows_job(
        self,
        keys: str,
        source: RowSource,
        tokenizer: Tokenizer | Pretrained,
        kind: Literal["chat", "problems"] = "chat",
    ) -> DataJob:
        place, choice = self._data_place(keys, kind), RowChoice(**source.values(RowChoice))
        corpus: Corpus | Rows
        if source.hub:
            origin, fields = self._origin(source.hub, source.revision, place)
            corpus = Rows.model_validate(source.values(Rows) | origin)
        else:
            fields = {"files": (files := self._source_files(source, place))}
            for file in files:
                if (suffix := file.path.suffix.lower()) in TABLES:
                    raise InputError(
                        f'{place}.files: "{file.path.name}": {suffix} files are not read. '
                        "Use JSONL, JSON, parquet or plain text."
                    )
            corpus = Corpus(sha256=_content(files), text_field=None, validation_fraction=0.0)
        made = self._tokenizer(tokenizer, corpus, keys, choice=choice)
        recipe = DataRecipe(kind=kind, corpus=corpus, tokenizer=made, choice=choice)
        size = tokenizer.vocab_size if isinstance(tokenizer, Tokenizer) else None
        folder = self.models.folders.get(made.identity)
        return self._job(keys, recipe, vocab_size=size, tokenizer_folder=folder, **fields)

    def stream_job(self, study: HorizonStudy, demand: Demand) -> DataJob:
        """Made once, so that a file that changes between two stages cannot split a sweep."""
        if self._stream is None:
            recipe, fields = self._stream_source(study, self.place("horizon.data"), demand)
            size = study.vocab_size
            self._stream = self._job("horizon", recipe, vocab_size=size, demand=demand, **fields)
        return self._stream

    def _stream_source(
        self, study: HorizonStudy, place: str, demand: Demand
    ) -> tuple[DataRecipe, dict[str, Any]]:
        source = study.data
        if source.tokens:
            tokens, parts = token_corpus(source, study.vocab_size, place, self.digests)
            demand.check(place, sum(part.count for part in parts["train"]))
            return DataRecipe(kind="stream", corpus=tokens, tokenizer=None), {"token_files": parts}
        corpus: Corpus | Dataset
        if source.hub:
            corpus, fields = self._dataset(source, source.hub, place)
        else:
            fields = {"files": (files := self._source_files(source, place))}
            # A token covers a byte of UTF-8 at least, and a file in UTF-16 is over half that long.
            size = sum(file.size for file in files)
            if demand.tokens > 2 * size and not (demand.repeats or any(f.packed for f in files)):
                raise demand.shortage(place, f"the files hold {size:,} bytes")
            has_rows = any(file.format in ("jsonl", "parquet") for file in files)
            corpus = Corpus(
                sha256=_content(files),
                text_field=source.text_field if has_rows else None,
                validation_fraction=source.validation_fraction,
            )
        tokenizer = self._tokenizer(study.tokenizer, corpus, "horizon")
        return DataRecipe(kind="stream", corpus=corpus, tokenizer=tokenizer), fields

    def _origin(
        self, name: str, revision: str | None, place: str
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a dataset's recipe says of it, and what its job says."""
        # `datasets` itself takes a folder of that name in preference to the Hub.
        if (folder := Path(name).expanduser().absolute()).is_dir():
            if revision:
                raise InputError(f'{place}: "{name}" is a folder here, which has no "revision"')
            files = folder_files(folder, self.digests)
            content = [[file.path.relative_to(folder).as_posix(), file.sha256] for file in files]
            return {"hub": None, "revision": digest(content)}, {"folder": folder, "files": files}
        return self.pins.pin(name, revision, place, dataset=True).plain(), {}

    def _dataset(self, source: TextSource, name: str, place: str) -> tuple[Dataset, dict[str, Any]]:
        origin, fields = self._origin(name, source.revision, place)
        fallback = None if source.validation_split else VALIDATION_DOCUMENTS
        held_out: dict[str, Any] = {
            "validation_split": source.validation_split or source.split,
            "validation_documents": source.validation_documents or fallback,
        }
        corpus = Dataset.model_validate(source.values(Dataset) | origin | held_out)
        return corpus, fields

    def _tokenizer(
        self,
        tokenizer: Tokenizer | Pretrained,
        corpus: Corpus | Dataset | Rows,
        keys: str,
        **more: Any,
    ) -> TrainedTokenizer | Pretrained:
        if isinstance(tokenizer, Pretrained):
            return tokenizer
        if tokenizer.hub:
            return self.pins.pin(tokenizer.hub, tokenizer.revision, self.place(f"{keys}.tokenizer"))
        return TrainedTokenizer(corpus=corpus, **tokenizer.values(TrainedTokenizer), **more)


def _content(files: list[SourceFile]) -> str:
    return digest(sorted([file.format, file.sha256] for file in files))
