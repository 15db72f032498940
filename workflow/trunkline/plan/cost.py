"""What a job will need: time, memory on the host and on the card, and disk.

A speed is that which a pilot or a run has measured on this store. Until then it is a guess, from
the card's peak and the share of it that such a run reaches. Every estimate says which it is.

A training job names its `Costs`, and those of the built-in ones are in `job_costs.py`. This file
has what they share, the costs of scoring and of preparing data, and the sums over a section.
"""

import functools
import pkgutil
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from trunkline.base.cards import CARDS, Card, card_named, named_gib
from trunkline.plan.architecture import architecture_of
from trunkline.plan.section import Run, Section
from trunkline.spec.data_jobs import BYTES_PER_TOKEN, DataJob
from trunkline.spec.parts import BYTE_VOCABULARY, Shape
from trunkline.spec.recipes import (
    FinetuneRecipe,
    GrpoRecipe,
    PretrainRecipe,
    ScriptRecipe,
)
from trunkline.spec.scoring_jobs import ScoringJob
from trunkline.spec.training_jobs import TrainingJob
from trunkline.store.prepared import prepared_meta
from trunkline.store.rates import card_key, known_rate
from trunkline.store.store import Store

TrainedArm = FinetuneRecipe | GrpoRecipe
JobT = TypeVar("JobT", bound=TrainingJob)
MB = 2**20
# The share of a card's peak that a compiled run reaches, and any other. See docs/gpu.md.
COMPILED_MFU, EAGER_MFU = 1 / 3, 1 / 5
ASSUMED_CARD = next(card for card in CARDS if card.name == "A100")
# Sustained FLOP/s of one CPU thread, on the low side.
THREAD_FLOPS = {"fp32": 1e10, "bf16": 1e9}
# A processor with one of these instructions is faster in bf16 than in fp32. Any other emulates it.
BF16_INSTRUCTIONS = re.compile(r"\b(avx512_bf16|amx_bf16|bf16)\b")
NATIVE_BF16_FLOPS = 1.5e10
CPU_INFO = Path("/proc/cpuinfo")
# The bytes of text that one CPU tokenizes in a second, and that it only reads and sorts.
TOKENIZED_BYTES, READ_BYTES = 2e6, 5e7
ARM_START_SECONDS = 15
SCORING_BATCH_MB = 1000
# What torch takes before it holds a model.
RUNTIME_MB = {"cpu": 700, "cuda": 4000}
# For a Hub model that has not been fetched yet.
UNKNOWN_MODEL = {"parameters": 10**9, "vocab_size": 150_000, "width": 2048, "layers": 24}


class Source(NamedTuple):
    """Where a speed comes from, in words that follow "the rate is"."""

    words: str
    is_a_guess: bool = True


CPU_GUESS = Source("a guess from the model's size")
BLIND_GUESS = Source("a guess for a billion parameters, since the model's config is out of reach")


@dataclass(frozen=True)
class Estimate:
    seconds: float
    # Host memory, for each rank.
    memory_mb: float
    source: Source
    # The part of its seconds that it validates.
    validation_seconds: float = 0.0


class PlannedCard(NamedTuple):
    card: Card
    # Whether the study's `hardware` gives its memory, so that a run can be refused for that.
    is_named: bool
    # Whether its speed is only assumed.
    is_assumed: bool


def planned_card(store: Store, job: TrainingJob | ScoringJob) -> PlannedCard:
    """Find the card that `hardware` names, or else the one on which such a job last ran."""
    hardware = job.hardware
    named, gib = card_named(hardware), named_gib(hardware)
    card = named or card_named(known_rate(store, card_key(hardware)).get("name", ""))
    known = (card or ASSUMED_CARD)._replace(gib=gib or (card or ASSUMED_CARD).gib)
    return PlannedCard(known, is_named=bool(named or gib), is_assumed=card is None)


@functools.cache
def _cpu_has_bf16() -> bool:
    return CPU_INFO.exists() and bool(BF16_INSTRUCTIONS.search(CPU_INFO.read_text()))


def guessed_flops(
    store: Store, job: TrainingJob | ScoringJob, precision: str
) -> tuple[float, Source]:
    """Guess the FLOP/s of one rank, and say what the guess rests on."""
    if job.device == "cpu":
        is_native = precision == "bf16" and _cpu_has_bf16()
        return job.threads * (
            NATIVE_BF16_FLOPS if is_native else THREAD_FLOPS[precision]
        ), CPU_GUESS
    card, _, is_assumed = planned_card(store, job)
    share = job.mfu or (COMPILED_MFU if job.may_compile else EAGER_MFU)
    words = f"a guess, at {share:.0%} of the {card.name}'s peak"
    if is_assumed:
        words += ', since "hardware" names no card that Trunkline knows'
    return share * card.flops(precision), Source(words)


def measured_source(rate: Mapping[str, Any]) -> Source:
    return Source(rate["source"], is_a_guess=False)


class CardNeed(NamedTuple):
    """The bytes that a job takes on each card: as it will run there, and at the very least."""

    bytes: int
    least_bytes: int
    micro_batch: int | None = None
    # Whether all its tensors are known, so that a run can be refused for them.
    is_counted: bool = True


class Costs(Generic[JobT]):
    """The estimates for one training job. These defaults serve a job that says little of itself."""

    # What to change if it does not fit the card. Without this, not fitting is a result.
    ADVICE = ""

    def __init__(self, store: Store, job: JobT) -> None:
        self.store, self.job = store, job

    def rate(self) -> dict[str, Any]:
        """Read what has been measured of such jobs on this store, which may be nothing."""
        return known_rate(self.store, self.job.rate_key)

    def parameters(self) -> int | None:
        """Count the weights of its model, if they are known."""
        return getattr(self.job.recipe, "parameters", None)

    def estimate(self, run: Run, section: Section) -> Estimate:
        """Estimate the time and the host memory for the tokens that a run has yet to train on."""
        known = self.parameters()
        parameters = known or UNKNOWN_MODEL["parameters"]
        flops, source = guessed_flops(self.store, self.job, "fp32")
        seconds = ARM_START_SECONDS + 6 * parameters * run.tokens_to_train / flops / self.job.ranks
        host = RUNTIME_MB[self.job.device] + 20 * parameters / MB
        return Estimate(seconds, host, source if known else BLIND_GUESS)

    def card_need(self, room: int) -> CardNeed | None:
        """Count what it takes of a card with so many free bytes, if that can be known."""
        return None

    def weights_bytes(self) -> int:
        """Count what its weights take on the one card that scores them."""
        return 0

    def disk_bytes(self, run: Run, is_decided: bool) -> int:
        """Count what it adds to the store for good."""
        return 0


def costs_of(store: Store, job: TrainingJob) -> Costs[Any]:
    costs: Costs[Any] = _resolved(job.COSTS)(store, job)
    return costs


_resolved = functools.cache(pkgutil.resolve_name)


def estimate(store: Store, run: Run, section: Section) -> Estimate:
    return costs_of(store, run.job).estimate(run, section)


def card_need(store: Store, job: TrainingJob) -> CardNeed | None:
    """Count what a job needs of its card. None on a CPU, or for a command or an unknown model."""
    if job.device != "cuda" or job.runs_a_command:
        return None
    return costs_of(store, job).card_need(planned_card(store, job).card.usable_bytes)


def scoring_estimate(store: Store, job: ScoringJob) -> Estimate:
    """Estimate the time and the host memory for scoring one run.

    Scoring has no backward pass, which is two thirds of training.
    """
    recipe = job.recipe
    if isinstance(recipe, PretrainRecipe):
        parameters, vocab_size = recipe.parameters, recipe.vocab_size
        per_token = architecture_of(recipe).flops_per_token / 3
    else:
        sizes = sizes_of(store, job.sizes, recipe)
        parameters, vocab_size = sizes["parameters"], sizes["vocab_size"]
        per_token = 2 * sizes.get("active_parameters", parameters)
    # The weights as they are read and as they are held, and a batch.
    host = RUNTIME_MB[job.device] + SCORING_BATCH_MB + 8 * parameters / MB
    rate = known_rate(store, job.rate_key)
    if rate:
        return Estimate(rate["seconds"], host, measured_source(rate))
    tokens = sum(scored.bytes for scored in job.evaluations)
    if vocab_size > BYTE_VOCABULARY:
        tokens //= BYTES_PER_TOKEN
    flops, source = guessed_flops(store, job, recipe.precision)
    starting = (
        ARM_START_SECONDS if job.runs_users_code or not isinstance(recipe, PretrainRecipe) else 0
    )
    return Estimate(starting + tokens * per_token / flops, host, source)


def preparing_cpu_seconds(job: DataJob) -> float:
    """Guess the CPU time for preparing a corpus. All local text is read, if only to sort it."""
    if job.token_files:
        return job.bytes / READ_BYTES
    read = sum(file.text_bytes for file in job.files) if job.recipe.corpus_is_files else job.bytes
    return read / READ_BYTES + (0 if job.recipe.is_items else job.bytes / TOKENIZED_BYTES)


def sizes_of(
    store: Store, sizes: Mapping[str, dict[str, int]], arm: TrainedArm | ScriptRecipe
) -> dict[str, Any]:
    """Find the sizes of an arm's model. `sizes` has those that its job knows, by identity."""
    if arm.model is None:
        return dict(UNKNOWN_MODEL)
    if not isinstance(arm.model, Shape):
        known = sizes.get(arm.model.identity) or known_rate(store, arm.model.identity)
        return UNKNOWN_MODEL | known
    vocab_size = 0
    if isinstance(arm, FinetuneRecipe):
        vocab_size = getattr(arm.data.tokenizer, "vocab_size", UNKNOWN_MODEL["vocab_size"])
    parameters = arm.model.parameters(vocab_size)
    return arm.model.plain() | {"parameters": parameters, "vocab_size": vocab_size}


def disk_bytes(store: Store, section: Section) -> int:
    """Count what the missing runs and their data will add to the store, under the keep-policy."""
    wanted = {identity for run in section.missing for identity in run.data}
    total = 0
    for data in (section.data[key] for key in wanted):
        meta = prepared_meta(store, data.identity)
        if not (data.token_files or data.satisfied_by(meta)):
            prepared = meta["train_tokens"] if meta else 0
            total += 2 * max(0, data.bytes // BYTES_PER_TOKEN - prepared)
    for run, count in section.to_come:
        total += count * costs_of(store, run.job).disk_bytes(run, section.decided)
    return total


class Priced(NamedTuple):
    """One of a section's runs with all that is left to do for it, and how many there are of it."""

    run: Run
    times: int
    # Of its training, unless it is stored, and then of its scoring.
    estimates: list[Estimate]
    # Of all its devices.
    hours: float


def priced(store: Store, section: Section) -> Iterator[Priced]:
    """Estimate what is left to do for each run that has yet to be trained or scored."""
    for run, times in [*section.to_come, *((run, 1) for run in section.to_score)]:
        estimates = [] if run.cached else [estimate(store, run, section)]
        estimates += [scoring_estimate(store, job) for job in run.scoring.jobs]
        seconds = (e.seconds * job.devices for e, job in zip(estimates, run.jobs, strict=True))
        yield Priced(run, times, estimates, sum(seconds) / 3600)


def by_device(runs: list[Priced]) -> dict[str, float]:
    hours = {"cpu": 0.0, "cuda": 0.0}
    for each in runs:
        hours[each.run.job.device] += each.times * each.hours
    return {"gpu_hours": hours["cuda"], "cpu_hours": hours["cpu"]}


def totals(store: Store, section: Section) -> dict[str, Any]:
    """Sum a section's runs, tokens and hours."""
    return {**section.cost(), **by_device(list(priced(store, section)))}


def evaluations_cost(store: Store, section: Section) -> dict[str, Any]:
    """Count the stored runs yet to be scored, and price retraining those without weights."""
    again = section.retraining
    seconds = sum(estimate(store, run, section).seconds * run.job.devices for run in again)
    return {
        "runs_to_score": len(section.to_score),
        "runs_without_weights": len(again),
        "tokens_to_retrain": sum(run.tokens_to_train for run in again),
        "hours_to_retrain": seconds / 3600,
    }
