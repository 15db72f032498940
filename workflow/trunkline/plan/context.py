"""What the planners of all three sections share: the study, the store, and data resolved once."""

from pathlib import Path

from trunkline.errors import InputError
from trunkline.plan.files import Digests, source_files
from trunkline.plan.hub import Pins
from trunkline.plan.jobs import DataJob, Demand, SourceFile
from trunkline.spec.base import digest
from trunkline.spec.recipes import Corpus, DataRecipe, HubSource, TrainedTokenizer
from trunkline.spec.study import Source, Study, TextSource, Tokenizer
from trunkline.store.store import Store

WORK = Path("results/.work")
LOCK_FILE = Path("trunkline.lock")


class Context:
    def __init__(self, study: Study, origin: str) -> None:
        self.study, self.origin = study, origin
        self.store = Store(study.store_path)
        self.pins = Pins(LOCK_FILE)
        self._digests = Digests(WORK / "digests.json")
        self._files: dict[tuple[str, ...], list[SourceFile]] = {}

    def place(self, keys: str) -> str:
        return f"{self.origin}: {keys}"

    def data_job(
        self,
        keys: str,
        source: Source,
        tokenizer: Tokenizer | HubSource,
        demand: Demand | None = None,
    ) -> DataJob:
        """The job that turns the source at `keys` into a token stream or into chat rows."""
        place = self.place(f"{keys}.data")
        names = tuple(source.files or ())
        if names not in self._files:
            self._files[names] = source_files(source, place, self._digests)
        files = self._files[names]
        corpus = _corpus(source, files, place)
        size = sum(file.size for file in files)
        # A token covers a byte of UTF-8 at least, and a file in UTF-16 is over half that long.
        if demand and demand.tokens > 2 * size:
            raise demand.shortage(place, f"the files hold {size:,} bytes")
        recipe = DataRecipe(
            kind="stream" if isinstance(source, TextSource) else "chat",
            corpus=corpus,
            tokenizer=self._tokenizer(tokenizer, corpus, keys),
        )
        return DataJob(
            store=self.store.root,
            label=f"tokenize the data of {keys}",
            place=place,
            recipe=recipe,
            files=files,
            vocab_size=tokenizer.vocab_size if isinstance(tokenizer, Tokenizer) else None,
            demand=demand,
        )

    def _tokenizer(
        self, tokenizer: Tokenizer | HubSource, corpus: Corpus, keys: str
    ) -> TrainedTokenizer | HubSource:
        if isinstance(tokenizer, HubSource):
            return tokenizer
        if tokenizer.hub:
            return self.pins.pin(tokenizer.hub, tokenizer.revision, self.place(f"{keys}.tokenizer"))
        return TrainedTokenizer(corpus=corpus, **tokenizer.values(TrainedTokenizer))


def _corpus(source: Source, files: list[SourceFile], place: str) -> Corpus:
    content = digest(sorted([file.format, file.sha256] for file in files))
    if not isinstance(source, TextSource):
        for file in files:
            if file.format == "text":
                raise InputError(f'{place}.files: "{file.path.name}": chat data must be .jsonl')
        return Corpus(sha256=content, text_field=None, validation_fraction=0.0)
    has_rows = any(file.format == "jsonl" for file in files)
    return Corpus(
        sha256=content,
        text_field=source.text_field if has_rows else None,
        validation_fraction=source.validation_fraction,
    )
