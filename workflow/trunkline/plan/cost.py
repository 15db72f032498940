"""What a job will need: time, memory on the host and on the card, and disk.

A speed is that which a pilot or a run has measured on this store. Until then it is a guess, from
the card's peak and the share of it that such a run reaches. Every estimate says which it is.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.base.cards import CARDS, Card, card_named, named_gib
from trunkline.plan import memory
from trunkline.plan.section import Run, Section
from trunkline.plan.tuning import loss_chunk, micro_batches, sweep_tuning
from trunkline.plan.utilization import flops_per_token
from trunkline.spec.jobs import (
    BYTES_PER_TOKEN,
    ArmsJob,
    DataJob,
    FinetuneJob,
    PairJob,
    PretrainJob,
    ScoringJob,
    TrainingJob,
)
from trunkline.spec.parts import BYTE_VOCABULARY, Shape
from trunkline.spec.recipes import (
    Boundary,
    CommandRecipe,
    Corpus,
    FinetuneRecipe,
    GrpoRecipe,
    PretrainRecipe,
    Settings,
)
from trunkline.store.prepared import prepared_meta
from trunkline.store.rates import card_key, known_rate
from trunkline.store.store import Store

TrainedArm = FinetuneRecipe | GrpoRecipe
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
SHORTEST_STEP_SECONDS = 0.005
ARM_START_SECONDS = 15
COMMAND_HOST_MB = 64_000
SCORING_BATCH_MB = 1000
# For a split whose size is not known until it is read.
UNKNOWN_VALIDATION_SHARE = 0.05
# What torch takes before it holds a model.
RUNTIME_MB = {"cpu": 700, "cuda": 4000}
# For a Hub model that has not been fetched yet.
UNKNOWN_MODEL = {"parameters": 10**9, "vocab_size": 150_000, "width": 2048, "layers": 24}
# Asked for every run, and an estimate need not be fresh.
_prepared = functools.lru_cache(maxsize=16)(prepared_meta)


class Source(NamedTuple):
    """Where a speed comes from, in words that follow "the rate is"."""

    words: str
    is_a_guess: bool = True


TIME_OUTS = Source("that of the commands' time-outs")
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
    """The card that `hardware` names, or else the one on which a job of that name last ran."""
    hardware = job.recipe.hardware if isinstance(job, PairJob) else job.hardware
    named, gib = card_named(hardware), named_gib(hardware)
    card = named or card_named(known_rate(store, card_key(hardware)).get("name", ""))
    known = (card or ASSUMED_CARD)._replace(gib=gib or (card or ASSUMED_CARD).gib)
    return PlannedCard(known, is_named=bool(named or gib), is_assumed=card is None)


@functools.cache
def _cpu_has_bf16() -> bool:
    return CPU_INFO.exists() and bool(BF16_INSTRUCTIONS.search(CPU_INFO.read_text()))


def _flops(store: Store, job: TrainingJob | ScoringJob, precision: str) -> tuple[float, Source]:
    """A guess at the FLOP/s of one rank."""
    if job.device == "cpu":
        is_native = precision == "bf16" and _cpu_has_bf16()
        return job.threads * (
            NATIVE_BF16_FLOPS if is_native else THREAD_FLOPS[precision]
        ), CPU_GUESS
    card, _, is_assumed = planned_card(store, job)
    compiles = isinstance(job, PretrainJob) and job.may_compile
    share = job.mfu or (COMPILED_MFU if compiles else EAGER_MFU)
    words = f"a guess, at {share:.0%} of the {card.name}'s peak"
    if is_assumed:
        words += ', since "hardware" names no card that Trunkline knows'
    return share * card.flops(precision), Source(words)


def _measured(rate: Mapping[str, Any]) -> Source:
    return Source(rate["source"], is_a_guess=False)


def estimate(store: Store, run: Run, section: Section) -> Estimate:
    rate = known_rate(store, run.job.rate_key)
    if isinstance(run.job, ArmsJob):
        return _arms(store, run.job, run.tokens_to_train, rate, section)
    job, recipe = run.job, run.job.recipe
    host = _pretrain_memory_mb(recipe)
    if rate:
        seconds, validating = (
            run.tokens_to_train / rate["tokens_per_second"],
            rate["evaluation_seconds"],
        )
        host = max(host, 1.3 * rate["memory_mb"])
        return Estimate(seconds + validating, host, _measured(rate), validating)
    flops, source = _flops(store, job, recipe.precision)
    speed = flops * recipe.world_size / flops_per_token(recipe.parameters, memory.shape_of(recipe))
    speed = min(speed, recipe.batch_tokens / SHORTEST_STEP_SECONDS)
    held_out = sum(_validation_tokens(store, section.data[identity]) for identity in run.data)
    # Validation has no backward pass, which is two thirds of the work.
    validating = min(held_out, recipe.evaluation_tokens or held_out) / 3 / speed
    return Estimate(run.tokens_to_train / speed + validating, host, source, validating)


def scoring_estimate(store: Store, job: ScoringJob) -> Estimate:
    """What scoring one run needs. It has no backward pass, which is two thirds of training."""
    recipe = job.recipe
    if isinstance(recipe, PretrainRecipe):
        parameters, vocab_size = recipe.parameters, recipe.vocab_size
        per_token = flops_per_token(parameters, memory.shape_of(recipe)) / 3
    else:
        sizes = sizes_of(store, job.sizes, recipe)
        parameters, vocab_size = sizes["parameters"], sizes["vocab_size"]
        per_token = 2 * sizes.get("active_parameters", parameters)
    # The weights as they are read and as they are held, and a batch.
    host = RUNTIME_MB[job.device] + SCORING_BATCH_MB + 8 * parameters / MB
    rate = known_rate(store, job.rate_key)
    if rate:
        return Estimate(rate["seconds"], host, _measured(rate))
    tokens = sum(scored.bytes for scored in job.evaluations)
    if vocab_size > BYTE_VOCABULARY:
        tokens //= BYTES_PER_TOKEN
    flops, source = _flops(store, job, recipe.precision)
    starting = ARM_START_SECONDS if job.snapshot or isinstance(recipe, FinetuneRecipe) else 0
    return Estimate(starting + tokens * per_token / flops, host, source)


def preparing_cpu_seconds(job: DataJob) -> float:
    """A guess at the work of making a corpus ready. All local text is read, if only to sort it."""
    if job.token_files:
        return job.bytes / READ_BYTES
    read = sum(file.text_bytes for file in job.files) if job.recipe.corpus_is_files else job.bytes
    return read / READ_BYTES + (0 if job.recipe.is_items else job.bytes / TOKENIZED_BYTES)


class CardNeed(NamedTuple):
    """The bytes that a job takes on each card: as it will run there, and at the very least."""

    bytes: int
    least_bytes: int
    micro_batch: int | None = None


def card_need(store: Store, job: TrainingJob) -> CardNeed | None:
    """What a job needs of its card. None on a CPU, or for a command or an unknown model."""
    if job.device != "cuda" or job.runs_a_command:
        return None
    room = planned_card(store, job).card.usable_bytes
    if isinstance(job, PretrainJob):
        rows, chunk, _ = sweep_tuning(job, room)
        least = memory.pretraining_bytes(job.recipe, min(micro_batches(job)), job.recipe.loss_chunk)
        return CardNeed(memory.pretraining_bytes(job.recipe, rows, chunk), least, rows)
    needs = []
    for arm in job.arms.values():
        if not isinstance(arm, FinetuneRecipe):
            needs.append((arm.cap_mib or 0) * MB)
            continue
        sizes = sizes_of(store, job.sizes, arm)
        if sizes == UNKNOWN_MODEL:
            return None
        if isinstance(job, FinetuneJob):
            return _finetune_need(job, sizes, room)
        needs.append(memory.finetuning_bytes(arm, sizes, arm.batch_size, arm.loss_chunk, True))
    # Running out of memory is a pair's result, so none is too large.
    return CardNeed(max(needs), least_bytes=0)


def _finetune_need(job: FinetuneJob, sizes: memory.Sizes, room: int) -> CardNeed:
    recipe, chunk = job.recipe, loss_chunk(job, sizes["vocab_size"], room)
    for rows in micro_batches(job):
        needed = memory.finetuning_bytes(recipe, sizes, rows, chunk)
        if needed <= room:
            break
    # Its rows may be far shorter than max_length.
    shortest = recipe.model_copy(update={"max_length": recipe.max_length * recipe.packing})
    least = memory.finetuning_bytes(shortest, sizes, min(micro_batches(job)), recipe.loss_chunk)
    return CardNeed(needed, least, rows)


def _validation_tokens(store: Store, data: DataJob) -> float:
    if data.token_files:
        return sum(file.count for file in data.token_files["validation"])
    meta = _prepared(store, data.recipe.identity)
    if meta:
        return float(meta["validation_tokens"])
    corpus = data.recipe.corpus
    if isinstance(corpus, Corpus):
        size = sum(file.text_bytes for file in data.files)
        return size / BYTES_PER_TOKEN * corpus.validation_fraction
    return data.bytes / BYTES_PER_TOKEN * UNKNOWN_VALIDATION_SHARE


def _pretrain_memory_mb(recipe: PretrainRecipe) -> float:
    # Saving a state takes two copies of it on the host.
    needed = 2 * memory.state_bytes(recipe)
    if recipe.device == "cpu":
        needed += 3 * memory.pretraining_bytes(recipe, recipe.micro_batch, recipe.loss_chunk) // 2
    return RUNTIME_MB[recipe.device] + needed / MB


def sizes_of(store: Store, sizes: Mapping[str, dict[str, int]], arm: TrainedArm) -> dict[str, Any]:
    """The sizes of an arm's model, given those that its job knows."""
    if not isinstance(arm.model, Shape):
        known = sizes.get(arm.model.identity) or known_rate(store, arm.model.identity)
        return UNKNOWN_MODEL | known
    vocab_size = 0
    if isinstance(arm, FinetuneRecipe):
        vocab_size = getattr(arm.data.tokenizer, "vocab_size", UNKNOWN_MODEL["vocab_size"])
    parameters = arm.model.parameters(vocab_size)
    return arm.model.plain() | {"parameters": parameters, "vocab_size": vocab_size}


def _arm_memory_mb(arm: TrainedArm, sizes: dict[str, Any], highest_cap: int) -> float:
    """The host memory that each rank of an arm needs."""
    if arm.device == "cuda":
        # One rank reads the model, and each writes its state a gigabyte at a time.
        needed = 4 * sizes["parameters"] / arm.world_size + 3 * 2**30
        if isinstance(arm, GrpoRecipe):
            # Offloaded weights and moments, in pinned blocks whose sizes are rounded up.
            copies = arm.param_offload + 2 * (arm.optimizer_offload and not arm.lora)
            needed += 8 * copies * sizes["parameters"] / arm.world_size
    elif isinstance(arm, GrpoRecipe):
        needed = max(arm.cap_mib, highest_cap) * MB + 8 * sizes["parameters"]
    else:
        per_token = 16 * sizes["vocab_size"] + 128 * sizes["layers"] * sizes["width"]
        needed = arm.batch_size * arm.max_length * per_token
        needed = 20 * sizes["parameters"] + min(needed, 2 * (arm.cap_mib or needed) * MB)
    if isinstance(arm, FinetuneRecipe) and arm.validations:
        # Its part of the weights of the best step so far.
        shards = arm.world_size if arm.parallel == "fsdp2" else 1
        needed += 4 * memory.trained_parameters(arm, sizes) / shards
    return float(RUNTIME_MB[arm.device] + needed / MB)


def _held_out_tokens(store: Store, data: DataJob) -> float:
    """A rough count of the tokens that a fine-tune validates on."""
    if data.validation:
        return data.validation.bytes / BYTES_PER_TOKEN
    meta, share = _prepared(store, data.identity), data.recipe.choice.validation_fraction or 0
    return share * (meta["train_tokens"] / (1 - share) if meta else data.bytes / BYTES_PER_TOKEN)


def _arms(
    store: Store, job: PairJob | FinetuneJob, tokens: int, rate: dict[str, Any], section: Section
) -> Estimate:
    seconds, host, source = 0.0, 0.0, CPU_GUESS
    highest_cap, trials = getattr(job.recipe, "up_to_mib", 0), 1
    if isinstance(job, PairJob) and isinstance(job.recipe, Boundary | Settings):
        trials = job.recipe.most_trials
    for name, arm in job.arms.items():
        if isinstance(arm, CommandRecipe):
            assert isinstance(job, PairJob)
            seconds, source = seconds + trials * job.commands[name].timeout_seconds, TIME_OUTS
            # On a GPU, nothing is known of what it keeps on the host.
            held = max(arm.cap_mib or 0, highest_cap) if arm.device == "cpu" else COMMAND_HOST_MB
            host = max(host, RUNTIME_MB[arm.device] + held)
            continue
        sizes = sizes_of(store, job.sizes, arm)
        flops, source = _flops(store, job, arm.precision)
        source = BLIND_GUESS if sizes == UNKNOWN_MODEL else source
        # A pair also samples and has a reference, or is metered. A CPU's guess leaves as much room.
        passes = 6 if isinstance(job, FinetuneJob) and job.device == "cuda" else 12
        work = passes * sizes.get("active_parameters", sizes["parameters"])
        per_token = rate.get("seconds_per_token", work / flops / arm.world_size)
        seconds += trials * ARM_START_SECONDS + per_token * tokens / len(job.arms)
        host = max(host, _arm_memory_mb(arm, sizes, highest_cap))
    validating = 0.0
    if isinstance(job, FinetuneJob) and job.recipe.validations:
        held_out = _held_out_tokens(store, section.data[job.recipe.data.identity])
        validating = (
            (1 + (job.recipe.stop_after or job.recipe.validations)) * held_out * per_token / 3
        )
    seconds = rate.get("seconds", seconds + validating)
    return Estimate(seconds, host, _measured(rate) if rate else source, validating)


def _finetuned_bytes(recipe: FinetuneRecipe, sizes: dict[str, Any]) -> int:
    if not (recipe.lora and recipe.stores_only_its_adapter):
        return int(4 * sizes["parameters"])
    matrices = 2 * len(recipe.lora.targets) * sizes["layers"]
    return int(4 * matrices * recipe.lora.rank * sizes["width"])


def disk_bytes(store: Store, section: Section) -> int:
    """What the missing runs and their data will add for good, under the keep-policy."""
    wanted = {identity for run in section.missing for identity in run.data}
    total = 0
    for data in (section.data[key] for key in wanted):
        meta = prepared_meta(store, data.identity)
        if not (data.token_files or data.satisfied_by(meta)):
            prepared = meta["train_tokens"] if meta else 0
            total += 2 * max(0, data.bytes // BYTES_PER_TOKEN - prepared)
    for run, count in section.to_pay:
        job = run.job
        drops_weights = any(scoring.drops_weights_after for scoring in run.scoring.jobs)
        if isinstance(job, PretrainJob):
            # While pruning goes on, a trunk's first run pays for the one fork that will be left.
            first = not section.decided and run.tokens_to_train == run.tokens_from_scratch
            recipe, ends = job.recipe, job.ends_chain or first
            kept = {"forks": True, "last": ends, "none": False}[job.keep.states]
            history = 8 * recipe.rates.steps
            state = memory.state_bytes(recipe) + history if kept and recipe.rates.fork > 0 else 0
            weights = 0 if job.keep.weights == "none" or drops_weights else 4 * recipe.parameters
            total += count * (history + state + weights)
        elif isinstance(job, FinetuneJob) and job.keep.weights != "none" and not drops_weights:
            total += count * _finetuned_bytes(job.recipe, sizes_of(store, job.sizes, job.recipe))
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
    for run, times in [*section.to_pay, *((run, 1) for run in section.to_score)]:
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
    """A section's runs, tokens and hours."""
    return {**section.cost(), **by_device(list(priced(store, section)))}


def evaluations_cost(store: Store, section: Section) -> dict[str, Any]:
    """How many stored runs have yet to be scored, and what those without weights would cost."""
    again = section.retraining
    seconds = sum(estimate(store, run, section).seconds * run.job.devices for run in again)
    return {
        "runs_to_score": len(section.to_score),
        "runs_without_weights": len(again),
        "tokens_to_retrain": sum(run.tokens_to_train for run in again),
        "hours_to_retrain": seconds / 3600,
    }
