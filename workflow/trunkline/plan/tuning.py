"""What a job on a GPU chooses where the study does not: its micro-batch, chunk and compilation.

These change only rounding, so the recipe keeps its own values and the record says what was used.
The plan and the job choose with the same functions, the one from the card's data sheet and the
other from the memory that it finds free. A job that still runs out starts again with half the rows.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from trunkline.plan.architecture import architecture_of
from trunkline.plan.memory import WIDTHS, pretraining_bytes
from trunkline.spec.combinations import dropouts, model_sizes
from trunkline.spec.methods import Method
from trunkline.spec.recipes import FinetuneRecipe, PretrainRecipe
from trunkline.spec.training_jobs import Choice, FinetuneJob, PretrainJob

# The share of the free memory that a micro-batch is planned to fill.
FILLED_SHARE = 0.8
# A chunk of logits takes at most so many bytes, and so much of the free memory.
CHUNK_BYTES, CHUNK_SHARE = 2**29, 1 / 32
# Compiling takes about a minute, which is what an A100 needs for half as many operations.
FLOPS_WORTH_COMPILING = 1e16


class Tuning(NamedTuple):
    micro_batch: int
    loss_chunk: int
    compile: bool = False


def splits_freely(recipe: PretrainRecipe) -> bool:
    """Say whether a step's gradient is known to be the same however its rows are divided."""
    depends = recipe.counts and recipe.counts.depends_on_the_split
    return not (depends or recipe.trainer or {"model", "loss"} & recipe.functions.keys())


def sweep_choices(longest: PretrainRecipe, named: Collection[str]) -> list[Choice]:
    """List what one configuration's runs may choose, given its longest run and the keys it sets."""
    if longest.device != "cuda" or longest.deterministic or not splits_freely(longest):
        return []
    choices: list[Choice] = ["micro_batch"]
    if longest.loss == "chunked_nll":
        choices.append("loss_chunk")
    flops = longest.tokens * architecture_of(longest).flops_per_token
    if flops >= FLOPS_WORTH_COMPILING and longest.parallel == "ddp":
        choices.append("compile")
    return [choice for choice in choices if choice not in named]


def finetune_choices(
    recipe: FinetuneRecipe, config: Mapping[str, Any], names_chunk: bool
) -> list[Choice]:
    """List what a fine-tune may choose. Its `batch_size` sets a step's rows, so it can be split."""
    if recipe.device != "cuda" or recipe.deterministic:
        return []
    choices: list[Choice] = [] if names_chunk or recipe.loss == "nll" else ["loss_chunk"]
    # Dropout's draws and the balancing of experts both go by the micro-batch.
    depends_on_the_split = (recipe.dropout and dropouts(config)) or "experts" in model_sizes(config)
    if recipe.mean_over == "tokens" and not depends_on_the_split:
        choices.append("micro_batch")
    return choices


def micro_batches(job: PretrainJob | FinetuneJob) -> Iterator[int]:
    """Yield the micro-batches that a job may try, largest first. Each is about half the last."""
    recipe = job.recipe
    if isinstance(recipe, PretrainRecipe):
        rows, multiple = recipe.micro_batch, Method.named(recipe.method).workers
    else:
        rows, multiple = recipe.batch_size, 1
    while True:
        if rows <= (job.most_rows or rows):
            yield rows
        if rows == multiple or "micro_batch" not in job.choices:
            return
        rows = -(-rows // (2 * multiple)) * multiple


def loss_chunk(job: PretrainJob | FinetuneJob, vocab_size: int, free_bytes: float) -> int:
    """Choose the tokens in the loss's chunk: a power of two, and no fewer than the recipe's."""
    recipe = job.recipe
    if "loss_chunk" not in job.choices or job.most_rows:
        return recipe.loss_chunk
    room = min(CHUNK_BYTES, CHUNK_SHARE * free_bytes) // (vocab_size * WIDTHS[recipe.precision])
    return max(recipe.loss_chunk, 2 ** max(0, int(room).bit_length() - 1))


def sweep_tuning(job: PretrainJob, free_bytes: float, can_compile: bool = True) -> Tuning:
    """Choose a run's chunk, its compilation, and the largest micro-batch that fits the memory."""
    recipe = job.recipe
    chunk = loss_chunk(job, recipe.vocab_size, free_bytes)
    for rows in micro_batches(job):
        if pretraining_bytes(recipe, rows, chunk) <= FILLED_SHARE * free_bytes:
            break
    else:
        chunk = recipe.loss_chunk
    return Tuning(rows, chunk, recipe.compile or ("compile" in job.choices and can_compile))


def smaller(job: PretrainJob | FinetuneJob, failed: Tuning) -> int | None:
    """Choose the `most_rows` to try after running out of memory, or None if nothing is left."""
    # With any `most_rows`, the chunk is the recipe's again.
    least = failed.micro_batch if failed.loss_chunk > job.recipe.loss_chunk else None
    return next((rows for rows in micro_batches(job) if rows < failed.micro_batch), least)
