"""The `Costs` of the built-in jobs: pretraining, a fine-tune, a script, and a pair of arms.

Time is FLOPs over a guessed speed until one is measured. Memory on the card is counted in
`memory.py`, and that on the host here. Fine-tunes and pairs share most of it, since both train
arms in child processes.
"""

import functools
from typing import Any, TypeVar

from trunkline.plan import memory
from trunkline.plan.architecture import architecture_of
from trunkline.plan.cost import (
    ARM_START_SECONDS,
    BLIND_GUESS,
    CPU_GUESS,
    MB,
    RUNTIME_MB,
    UNKNOWN_MODEL,
    CardNeed,
    Costs,
    Estimate,
    Source,
    TrainedArm,
    guessed_flops,
    measured_source,
    sizes_of,
)
from trunkline.plan.section import Run, Section
from trunkline.plan.tuning import loss_chunk, micro_batches, sweep_tuning
from trunkline.spec.data_jobs import BYTES_PER_TOKEN, DataJob
from trunkline.spec.options import Keep
from trunkline.spec.recipes import (
    Corpus,
    FinetuneRecipe,
    GrpoRecipe,
)
from trunkline.spec.training_jobs import ArmsJob, FinetuneJob, PairJob, PretrainJob, ScriptJob
from trunkline.store.prepared import prepared_meta
from trunkline.store.store import Store

SHORTEST_STEP_SECONDS = 0.005
COMMAND_HOST_MB = 64_000
# For a split whose size is not known until it is read.
UNKNOWN_VALIDATION_SHARE = 0.05
TIME_OUTS = Source("that of the commands' time-outs")
# A script cannot go on after a time limit, so until one has been timed it gets plenty.
SCRIPT_HOURS = 8
UNTIMED_SCRIPT = Source(
    f"not known, so a run counts as {SCRIPT_HOURS} hours until one has been timed"
)
# The work for a token, against plain fine-tuning: a reference model, a second batch, or sampling.
TRL_WORK = {"dpo": 1.5, "kto": 2.5, "grpo": 4}
# Asked for every run, and an estimate need not be fresh.
_prepared = functools.lru_cache(maxsize=16)(prepared_meta)
ArmsJobT = TypeVar("ArmsJobT", bound=ArmsJob)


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


class PretrainCosts(Costs[PretrainJob]):
    ADVICE = "Use a larger card, or a smaller model, context or micro_batch."

    def parameters(self) -> int:
        return self.job.recipe.parameters

    def _host_mb(self) -> float:
        recipe = self.job.recipe
        # Saving a state takes two copies of it on the host.
        needed = 2 * memory.state_bytes(recipe)
        if recipe.device == "cpu":
            needed += (
                3 * memory.pretraining_bytes(recipe, recipe.micro_batch, recipe.loss_chunk) // 2
            )
        return RUNTIME_MB[recipe.device] + needed / MB

    def estimate(self, run: Run, section: Section) -> Estimate:
        recipe, rate, host = self.job.recipe, self.rate(), self._host_mb()
        if rate:
            validating = rate["evaluation_seconds"]
            seconds = run.tokens_to_train / rate["tokens_per_second"] + validating
            return Estimate(
                seconds, max(host, 1.3 * rate["memory_mb"]), measured_source(rate), validating
            )
        flops, source = guessed_flops(self.store, self.job, recipe.precision)
        speed = flops * recipe.world_size / architecture_of(recipe).flops_per_token
        speed = min(speed, recipe.batch_tokens / SHORTEST_STEP_SECONDS)
        held_out = sum(
            _validation_tokens(self.store, section.data[identity]) for identity in run.data
        )
        # Validation has no backward pass, which is two thirds of the work.
        validating = min(held_out, recipe.evaluation_tokens or held_out) / 3 / speed
        return Estimate(run.tokens_to_train / speed + validating, host, source, validating)

    def card_need(self, room: int) -> CardNeed:
        job, recipe = self.job, self.job.recipe
        rows, chunk, _ = sweep_tuning(job, room)
        least = memory.pretraining_bytes(recipe, min(micro_batches(job)), recipe.loss_chunk)
        # Little is known of another model than ours, and of a user's optimizer nothing.
        is_counted = not (recipe.functions or recipe.counts)
        return CardNeed(memory.pretraining_bytes(recipe, rows, chunk), least, rows, is_counted)

    def weights_bytes(self) -> int:
        return self.parameters() * memory.WIDTHS[self.job.recipe.precision]

    def disk_bytes(self, run: Run, is_decided: bool) -> int:
        job, recipe = self.job, self.job.recipe
        # While pruning goes on, a trunk's first run pays for the one fork that will be left.
        is_first = not is_decided and run.tokens_to_train == run.tokens_from_scratch
        kept = {"forks": True, "last": job.ends_chain or is_first, "none": False}[job.keep.states]
        history = 8 * job.last_step
        state = memory.state_bytes(recipe) + history if kept and job.fork_step else 0
        return history + state + (4 * recipe.parameters if _keeps_weights(run, job.keep) else 0)


def _keeps_weights(run: Run, keep: Keep) -> bool:
    return keep.weights != "none" and not any(job.drops_weights_after for job in run.scoring.jobs)


def _arm_memory_mb(arm: TrainedArm, sizes: dict[str, Any], highest_cap: int) -> float:
    """Estimate the host memory that each rank of an arm needs."""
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
    if isinstance(arm, FinetuneRecipe) and arm.trl:
        # Each rank reads the whole model and its reference, and a CPU holds more rows.
        needed += needed + 8 * sizes["parameters"]
    elif isinstance(arm, FinetuneRecipe) and arm.validations:
        # Its part of the weights of the best step so far.
        shards = arm.world_size if arm.parallel == "fsdp2" else 1
        needed += 4 * memory.trained_parameters(arm, sizes) / shards
    return float(RUNTIME_MB[arm.device] + needed / MB)


def _held_out_tokens(store: Store, data: DataJob) -> float:
    """Estimate the tokens that a fine-tune validates on."""
    if data.validation:
        return data.validation.bytes / BYTES_PER_TOKEN
    meta, share = _prepared(store, data.identity), data.recipe.choice.validation_fraction or 0
    return share * (meta["train_tokens"] / (1 - share) if meta else data.bytes / BYTES_PER_TOKEN)


class ArmsCosts(Costs[ArmsJobT]):
    def sizes(self, arm: TrainedArm) -> dict[str, Any]:
        return sizes_of(self.store, self.job.sizes, arm)

    def parameters(self) -> int | None:
        sizes = (self.sizes(arm) for arm in self.job.arms.values() if arm.kind != "command")
        return max((each["parameters"] for each in sizes if each != UNKNOWN_MODEL), default=None)

    def _guess(self, arm: TrainedArm, flops_per_weight: int) -> tuple[float, Source]:
        """Guess the seconds that an arm takes for a token."""
        sizes = self.sizes(arm)
        flops, source = guessed_flops(self.store, self.job, arm.precision)
        work = flops_per_weight * sizes.get("active_parameters", sizes["parameters"])
        return work / flops / arm.world_size, BLIND_GUESS if sizes == UNKNOWN_MODEL else source


class FinetuneCosts(ArmsCosts[FinetuneJob]):
    ADVICE = 'Use a larger card, "lora" with "precision: bf16", or ranks of "parallel: fsdp2".'

    def estimate(self, run: Run, section: Section) -> Estimate:
        recipe, rate = self.job.recipe, self.rate()
        # A guess for a CPU leaves twice the room.
        per_token, source = self._guess(recipe, 6 if recipe.device == "cuda" else 12)
        if recipe.trl:
            per_token *= TRL_WORK[recipe.trl.objective]
        if rate:
            per_token, source = rate["seconds_per_token"], measured_source(rate)
        validating = 0.0
        if recipe.validations:
            held_out = _held_out_tokens(self.store, section.data[recipe.data.identity])
            validating = (1 + (recipe.stop_after or recipe.validations)) * held_out * per_token / 3
        seconds = ARM_START_SECONDS + per_token * run.tokens_to_train + validating
        return Estimate(seconds, _arm_memory_mb(recipe, self.sizes(recipe), 0), source, validating)

    def card_need(self, room: int) -> CardNeed | None:
        job, recipe, sizes = self.job, self.job.recipe, self.sizes(self.job.recipe)
        # TRL's tensors are not ours to count.
        if sizes == UNKNOWN_MODEL or recipe.trl:
            return None
        chunk = loss_chunk(job, sizes["vocab_size"], room)
        for rows in micro_batches(job):
            needed = memory.finetuning_bytes(recipe, sizes, rows, chunk)
            if needed <= room:
                break
        # Its rows may be far shorter than max_length.
        shortest = recipe.model_copy(update={"max_length": recipe.max_length * recipe.packing})
        least = memory.finetuning_bytes(shortest, sizes, min(micro_batches(job)), recipe.loss_chunk)
        return CardNeed(needed, least, rows)

    def weights_bytes(self) -> int:
        return (self.parameters() or 0) * memory.WIDTHS[self.job.recipe.precision]

    def disk_bytes(self, run: Run, is_decided: bool) -> int:
        recipe, sizes = self.job.recipe, self.sizes(self.job.recipe)
        if not _keeps_weights(run, self.job.keep):
            return 0
        if not (recipe.lora and recipe.stores_only_its_adapter):
            return int(4 * sizes["parameters"])
        matrices = 2 * len(recipe.lora.targets) * sizes["layers"]
        return int(4 * matrices * recipe.lora.rank * sizes["width"])


class ScriptCosts(Costs[ScriptJob]):
    def parameters(self) -> int | None:
        sizes = sizes_of(self.store, self.job.sizes, self.job.recipe)
        return None if sizes == UNKNOWN_MODEL else int(sizes["parameters"])

    def estimate(self, run: Run, section: Section) -> Estimate:
        rate, host = self.rate(), super().estimate(run, section).memory_mb
        if rate:
            return Estimate(
                rate["seconds"], max(host, 1.3 * rate["memory_mb"]), measured_source(rate)
            )
        return Estimate(3600 * SCRIPT_HOURS, host, UNTIMED_SCRIPT)

    def disk_bytes(self, run: Run, is_decided: bool) -> int:
        return 4 * (self.parameters() or 0) if _keeps_weights(run, self.job.keep) else 0


class PairCosts(ArmsCosts[PairJob]):
    def estimate(self, run: Run, section: Section) -> Estimate:
        job, rate = self.job, self.rate()
        seconds, host, source = 0.0, 0.0, CPU_GUESS
        highest_cap = getattr(job.recipe, "up_to_mib", 0)
        trials = getattr(job.recipe, "most_trials", 1)
        for name, arm in job.arms.items():
            if arm.kind == "command":
                seconds, source = seconds + trials * job.commands[name].timeout_seconds, TIME_OUTS
                # On a GPU, nothing is known of what it keeps on the host.
                held = (
                    max(arm.cap_mib or 0, highest_cap) if arm.device == "cpu" else COMMAND_HOST_MB
                )
                host = max(host, RUNTIME_MB[arm.device] + held)
                continue
            # An arm also samples and has a reference model, or is metered.
            per_token, source = self._guess(arm, 12)
            seconds += trials * ARM_START_SECONDS + per_token * run.tokens_to_train / len(job.arms)
            host = max(host, _arm_memory_mb(arm, self.sizes(arm), highest_cap))
        if rate:
            return Estimate(rate["seconds"], host, measured_source(rate))
        return Estimate(seconds, host, source)

    def card_need(self, room: int) -> CardNeed | None:
        needs = []
        for arm in self.job.arms.values():
            if arm.kind != "finetune":
                needs.append((arm.cap_mib or 0) * MB)
                continue
            sizes = self.sizes(arm)
            if sizes == UNKNOWN_MODEL:
                return None
            needs.append(memory.finetuning_bytes(arm, sizes, arm.batch_size, arm.loss_chunk, True))
        return CardNeed(max(needs), least_bytes=0)
