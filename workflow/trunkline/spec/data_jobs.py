"""The jobs that make data ready: fetching from the Hub, and tokenizing a corpus into the store.

They run before any training and on no GPU. A large corpus is divided into steps, which are the
same job with `fetch` or `part` set.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from trunkline.base.errors import InputError
from trunkline.spec.base import Spec, digest
from trunkline.spec.files import Folder, SourceFile, TaskFolders, TokenFile
from trunkline.spec.jobs import Job
from trunkline.spec.recipes import (
    Corpus,
    DataRecipe,
    HubSource,
    TokenFiles,
)
from trunkline.spec.schedule import GROUP_SAMPLES

# For estimates only.
BYTES_PER_TOKEN, UNKNOWN_DATASET_BYTES = 4, 500_000_000


def samples_to_prepare(samples: int) -> int:
    """Round a count of samples up to whole groups, since a group's order depends on its size."""
    return -(-samples // GROUP_SAMPLES) * GROUP_SAMPLES


class Demand(Spec):
    """The run of a sweep that reads the most of a corpus, which must be able to feed it."""

    horizon: float
    tokens: int
    # How much of the stream has to be there, unless it ends sooner.
    prepare: int
    repeats: bool

    def shortage(self, place: str, supply: str) -> InputError:
        return InputError(
            f"{place}: the corpus is too small: horizon {self.horizon:g} trains on "
            f"{self.tokens:,} tokens, and {supply}. Add text, shorten the horizon, "
            'or set "allow_repeats: true" here.'
        )

    def check(self, place: str, train_tokens: int) -> None:
        # The last target lies one token past the last input.
        if train_tokens <= self.tokens and not self.repeats:
            raise self.shortage(place, f"the training split has {train_tokens:,}")


class FetchJob(Job):
    """Brings a model or a tokenizer from the Hub into the Hub client's cache."""

    RUNNER = "trunkline.worker.runners:FetchRunner"

    source: HubSource
    weights: bool
    # With the weights, all else that `from_pretrained` may want: for a user's code.
    whole: bool = False

    @classmethod
    def of(cls, job: Job, source: HubSource, weights: bool) -> Self:
        label = f"fetch the {'weights' if weights else 'tokenizer'} of {source.hub}"
        whole = weights and source in job.listed_models
        return cls(
            store=job.store,
            label=label,
            place=job.place,
            source=source,
            weights=weights,
            whole=whole,
        )

    @property
    def identity(self) -> str:
        return digest(["fetch", self.source.identity, self.weights, self.whole])


class DataJob(Job):
    """Makes one corpus, or the items of one evaluation, ready in the store."""

    RUNNER = "trunkline.worker.runners:DataRunner"

    recipe: DataRecipe
    files: list[SourceFile] = []
    # A dataset's folder, which stands in for the Hub.
    folder: Path | None = None
    tokenizer_folder: Folder | None = None
    token_files: dict[str, list[TokenFile]] = {}
    vocab_size: int | None
    demand: Demand | None = None
    # Only bring its text into the store, for other jobs to tokenize.
    fetch: bool = False
    # Only tokenize a part of that text: its number, and how many parts there are.
    part: tuple[int, int] | None = None
    # The job of the corpus that its tokenizer learns from, where that is another.
    tokenizer_corpus: "DataJob | None" = None
    # Where the conversations that validate are read, if they are no part of the corpus.
    validation: "DataJob | None" = None
    # For the harness's tasks: where they are defined.
    task_folders: TaskFolders | None = None

    def as_fetch(self) -> Self:
        verb = "sort" if self.recipe.corpus_is_files else "fetch"
        return self.model_copy(update={"fetch": True, "label": f"{verb} the text to {self.label}"})

    def as_part(self, number: int, count: int) -> Self:
        label = f"{self.label}, part {number + 1} of {count}"
        return self.model_copy(update={"part": (number, count), "label": label})

    @property
    def is_a_step(self) -> bool:
        """Whether it only does some of the work of the job that makes the data."""
        return self.fetch or self.part is not None

    @property
    def identity(self) -> str:
        if not self.is_a_step:
            return self.recipe.identity
        return digest([self.part or "fetch", self.recipe.identity])

    @property
    def uses(self) -> list[str]:
        return [self.recipe.identity] if self.is_a_step else []

    @property
    def is_sharded(self) -> bool:
        """Whether it tokenizes a sweep's text, shard by shard."""
        return self.recipe.kind == "stream" and not self.token_files

    @property
    def bytes(self) -> int:
        """A rough size of the text that it works through."""
        parts = (file for files in self.token_files.values() for file in files)
        local = sum(file.text_bytes for file in self.files) + sum(2 * file.count for file in parts)
        if self.demand is None or self.token_files:
            return local or UNKNOWN_DATASET_BYTES
        wanted = BYTES_PER_TOKEN * self.demand.prepare
        if not isinstance(self.recipe.corpus, Corpus | TokenFiles):
            return wanted
        return min(local, wanted + int(local * (self.recipe.corpus.validation_fraction or 0)))

    def satisfied_by(self, prepared: Mapping[str, Any] | None) -> bool:
        """Whether what the store has prepared leaves this job nothing to do."""
        if not prepared:
            return False
        if prepared["complete"]:
            return True
        return self.demand is not None and prepared["train_tokens"] >= self.demand.prepare

    def check(self, prepared: Mapping[str, Any]) -> None:
        """Refuse prepared data that cannot serve the study."""
        if self.vocab_size not in (None, prepared["vocab_size"]):
            raise InputError(
                f"{self.place}: the tokenizer has {prepared['vocab_size']} tokens, and the study "
                f'declares {self.vocab_size}. Set its "vocab_size" to {prepared["vocab_size"]}.'
            )
        if self.demand and prepared["complete"]:
            self.demand.check(self.place, prepared["train_tokens"])
