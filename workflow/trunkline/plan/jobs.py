"""Job files. The head process writes one for each job, and the job reads nothing else of the study.

A job holds its recipe and what stays out of the identity: paths, threads, intervals and names.
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from trunkline.errors import InputError
from trunkline.spec.base import Spec
from trunkline.spec.recipes import DataRecipe, Pair, PretrainRecipe

Format = Literal["text", "jsonl", "python"]


class SourceFile(Spec):
    path: Path
    format: Format
    sha256: str
    size: int


class Demand(Spec):
    """The longest run of a sweep, which the corpus must be able to feed without repeats."""

    horizon: float
    tokens: int

    def shortage(self, place: str, supply: str) -> InputError:
        return InputError(
            f"{place}: the corpus is too small: horizon {self.horizon:g} trains on "
            f"{self.tokens:,} tokens, and {supply}. Add text, shorten the horizon, "
            'or set "allow_repeats: true" here.'
        )

    def check(self, place: str, train_tokens: int) -> None:
        # The last target lies one token past the last input.
        if train_tokens <= self.tokens:
            raise self.shortage(place, f"the training split has {train_tokens:,}")


class BaseJob(Spec):
    store: Path
    label: str
    # How a message names the part of the study that this job comes from.
    place: str


class DataJob(BaseJob):
    kind: Literal["data"] = "data"
    recipe: DataRecipe
    files: list[SourceFile]
    vocab_size: int | None
    demand: Demand | None = None

    def check(self, prepared: dict[str, int]) -> None:
        """Refuse prepared data that cannot serve the study."""
        if self.vocab_size not in (None, prepared["vocab_size"]):
            raise InputError(
                f"{self.place}: the tokenizer has {prepared['vocab_size']} tokens, and the study "
                f'declares {self.vocab_size}. Set its "vocab_size" to {prepared["vocab_size"]}.'
            )
        if self.demand:
            self.demand.check(self.place, prepared["train_tokens"])


class PretrainJob(BaseJob):
    kind: Literal["pretrain"] = "pretrain"
    recipe: PretrainRecipe
    threads: int
    checkpoint_seconds: float


class PairJob(BaseJob):
    kind: Literal["pair"] = "pair"
    recipe: Pair


Job = DataJob | PretrainJob | PairJob


def write_job(path: Path, job: Job) -> None:
    path.write_text(job.model_dump_json(indent=1), encoding="utf-8")


def read_job(path: Path) -> Job:
    adapter: TypeAdapter[Job] = TypeAdapter(Annotated[Job, Field(discriminator="kind")])
    try:
        return adapter.validate_json(path.read_bytes())
    except FileNotFoundError:
        raise InputError(
            f"{path}: no such job file. The workflow writes it in its onstart hook, "
            "so it cannot run with --no-hooks."
        ) from None
    except ValidationError:
        raise InputError(f"{path}: not a job file of this version of Trunkline") from None
