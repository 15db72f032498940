"""What a job will need: from the rates measured on this store, or else from a rough guess."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.plan.section import Run, Section
from trunkline.plan.utilization import flops_per_token
from trunkline.spec.jobs import (
    BYTES_PER_TOKEN,
    ArmsJob,
    BaseJob,
    DataJob,
    FinetuneJob,
    PairJob,
    PretrainJob,
    ScoringJob,
)
from trunkline.spec.methods import Method
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.spec.parts import BYTE_VOCABULARY, PretrainModel, Shape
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
from trunkline.store.rates import known_rate
from trunkline.store.store import Store

TrainedArm = FinetuneRecipe | GrpoRecipe
MB = 2**20
TIME_OUTS = "that of the commands' time-outs"
GUESS = "a guess from the model's size"
BLIND_GUESS = "a guess for a billion parameters, since the model's config is out of reach"
# Sustained FLOP/s of one CPU thread and of one GPU, on the low side.
FLOPS = {
    ("cpu", "fp32"): 1e10,
    ("cpu", "bf16"): 1e9,
    ("cuda", "fp32"): 1e13,
    ("cuda", "bf16"): 5e13,
}
# A processor with one of these instructions is faster in bf16 than in fp32. Any other emulates it.
BF16_INSTRUCTIONS = re.compile(r"\b(avx512_bf16|amx_bf16|bf16)\b")
NATIVE_BF16_FLOPS = 1.5e10
CPU_INFO = Path("/proc/cpuinfo")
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


@dataclass(frozen=True)
class Estimate:
    seconds: float
    # Host memory, for each rank.
    memory_mb: float
    source: str


def estimate(store: Store, run: Run, section: Section) -> Estimate:
    measured = known_rate(store, run.job.rate_key)
    if isinstance(run.job, ArmsJob):
        return _arms(store, run.job, run.tokens_to_train, measured)
    job, recipe = run.job, run.job.recipe
    memory = _pretrain_memory_mb(recipe)
    if measured:
        seconds = run.tokens_to_train / measured["tokens_per_second"]
        seconds += measured["evaluation_seconds"]
        return Estimate(seconds, max(memory, 1.3 * measured["memory_mb"]), measured["source"])
    per_token = flops_per_token(recipe.parameters, _shape(recipe))
    speed = _flops(recipe, job.threads) * recipe.world_size / per_token
    speed = min(speed, recipe.batch_tokens / SHORTEST_STEP_SECONDS)
    # Evaluation has no backward pass, which is two thirds of the work.
    held_out = sum(_validation_tokens(store, section.data[identity]) for identity in run.data)
    held_out = min(held_out, recipe.evaluation_tokens or held_out)
    return Estimate((run.tokens_to_train + held_out / 3) / speed, memory, GUESS)


def scoring_estimate(store: Store, job: ScoringJob) -> Estimate:
    """What scoring one run needs. It has no backward pass, which is two thirds of training."""
    recipe = job.recipe
    if isinstance(recipe, PretrainRecipe):
        parameters, vocab_size = recipe.parameters, recipe.vocab_size
        per_token = flops_per_token(parameters, _shape(recipe)) / 3
    else:
        sizes = _sizes(store, job.sizes, recipe)
        parameters, vocab_size = sizes["parameters"], sizes["vocab_size"]
        per_token = 2 * parameters
    # The weights as they are read and as they are held, and a batch.
    memory = RUNTIME_MB[job.device] + SCORING_BATCH_MB + 8 * parameters / MB
    measured = known_rate(store, job.rate_key)
    if measured:
        return Estimate(measured["seconds"], memory, measured["source"])
    tokens = sum(scored.bytes for scored in job.evaluations)
    if vocab_size > BYTE_VOCABULARY:
        tokens //= BYTES_PER_TOKEN
    seconds = tokens * per_token / _flops(recipe, job.threads)
    if job.snapshot or isinstance(recipe, FinetuneRecipe):
        seconds += ARM_START_SECONDS
    return Estimate(seconds, memory, GUESS)


def _shape(recipe: PretrainRecipe) -> PretrainModel:
    """The model's shape. For a user's model, that of a usual decoder with as many parameters."""
    if isinstance(recipe.model, PretrainModel):
        return recipe.model
    width = round((recipe.parameters * 8) ** (1 / 3))
    sizes = {"layers": max(1, width // 96), "width": width, "heads": 1, "ffn_width": 3 * width}
    return PretrainModel.model_construct(None, context=recipe.model.context, **sizes)


@functools.cache
def _cpu_has_bf16() -> bool:
    return CPU_INFO.exists() and bool(BF16_INSTRUCTIONS.search(CPU_INFO.read_text()))


def _flops(recipe: PretrainRecipe | TrainedArm, threads: int) -> float:
    """The FLOP/s of one rank."""
    if recipe.device == "cuda":
        return FLOPS["cuda", recipe.precision]
    if recipe.precision == "bf16" and _cpu_has_bf16():
        return threads * NATIVE_BF16_FLOPS
    return threads * FLOPS["cpu", recipe.precision]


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


def _copies(recipe: PretrainRecipe) -> int:
    """The parameters of all its workers."""
    return recipe.parameters * Method.named(recipe.method).workers


def _state_bytes(recipe: PretrainRecipe) -> int:
    return 4 * (1 + OPTIMIZERS[recipe.optimizer.name].moments) * _copies(recipe)


def _pretrain_memory_mb(recipe: PretrainRecipe) -> float:
    # Saving a state takes two copies of it on the host.
    needed = 2.0 * _state_bytes(recipe)
    if recipe.device == "cpu":
        shape, tokens = _shape(recipe), recipe.micro_batch * recipe.model.context
        logits = 3 * tokens if recipe.loss == "nll" else min(tokens, recipe.loss_chunk)
        needed += _state_bytes(recipe) + 4 * _copies(recipe) + 4 * logits * recipe.vocab_size
        needed += 4 * tokens * shape.layers * (16 * shape.width + 4 * shape.ffn_width)
    return RUNTIME_MB[recipe.device] + needed / MB


def _sizes(store: Store, sizes: Mapping[str, dict[str, int]], arm: TrainedArm) -> dict[str, Any]:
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
    return float(RUNTIME_MB[arm.device] + needed / MB)


def _arms(
    store: Store, job: PairJob | FinetuneJob, tokens: int, measured: dict[str, Any]
) -> Estimate:
    seconds, memory, guess = 0.0, 0.0, GUESS
    highest_cap, trials = getattr(job.recipe, "up_to_mib", 0), 1
    if isinstance(job, PairJob) and isinstance(job.recipe, Boundary | Settings):
        trials = job.recipe.most_trials
    for name, arm in job.arms.items():
        if isinstance(arm, CommandRecipe):
            assert isinstance(job, PairJob)
            seconds, guess = seconds + trials * job.commands[name].timeout_seconds, TIME_OUTS
            # On a GPU, nothing is known of what it keeps on the host.
            held = max(arm.cap_mib or 0, highest_cap) if arm.device == "cpu" else COMMAND_HOST_MB
            memory = max(memory, RUNTIME_MB[arm.device] + held)
            continue
        sizes = _sizes(store, job.sizes, arm)
        guess = BLIND_GUESS if sizes == UNKNOWN_MODEL else guess
        # Beside forward and backward: recomputing, or sampling and the reference; and metering.
        work = 12 * sizes["parameters"] * tokens / len(job.arms)
        seconds += trials * ARM_START_SECONDS + work / _flops(arm, job.threads) / arm.world_size
        memory = max(memory, _arm_memory_mb(arm, sizes, highest_cap))
    if "seconds_per_token" in measured:
        seconds = ARM_START_SECONDS + tokens * measured["seconds_per_token"]
    return Estimate(measured.get("seconds", seconds), memory, measured.get("source", guess))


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
            state = _state_bytes(recipe) + history if kept and recipe.rates.fork > 0 else 0
            weights = 0 if job.keep.weights == "none" or drops_weights else 4 * recipe.parameters
            total += count * (history + state + weights)
        elif isinstance(job, FinetuneJob) and job.keep.weights != "none" and not drops_weights:
            total += count * _finetuned_bytes(job.recipe, _sizes(store, job.sizes, job.recipe))
    return total


def _hours(estimates: Iterable[tuple[BaseJob, Estimate, int]]) -> dict[str, float]:
    """The device hours of these jobs, each with its estimate and how many there are of it."""
    hours = {"cpu": 0.0, "cuda": 0.0}
    for job, needs, count in estimates:
        hours[job.device] += count * needs.seconds * job.devices / 3600
    return {"gpu_hours": hours["cuda"], "cpu_hours": hours["cpu"]}


def evaluations_cost(store: Store, section: Section) -> dict[str, Any]:
    """How many stored runs have yet to be scored, and what those without weights would cost."""
    again = section.retraining
    hours = _hours((run.job, estimate(store, run, section), 1) for run in again)
    return {
        "runs_to_score": len(section.to_score),
        "runs_without_weights": len(again),
        "tokens_to_retrain": sum(run.tokens_to_train for run in again),
        "hours_to_retrain": sum(hours.values()),
    }


def section_cost(store: Store, section: Section) -> dict[str, Any]:
    estimates: list[tuple[BaseJob, Estimate, int]] = [
        (run.job, estimate(store, run, section), count) for run, count in section.to_pay
    ]
    for run, count in [*section.to_pay, *((run, 1) for run in section.to_score)]:
        estimates += [(job, scoring_estimate(store, job), count) for job in run.scoring.jobs]
    cost: dict[str, Any] = {**section.cost(), **_hours(estimates)}
    cost["disk_bytes"] = disk_bytes(store, section)
    cost["rate_sources"] = sorted({needs.source for _, needs, _ in estimates})
    cost["upper_bound"] = not section.decided
    if any(run.scoring.identities for run in section.runs):
        cost["evaluations"] = evaluations_cost(store, section)
    return cost
