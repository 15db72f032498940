"""The memory that training takes on a card, counted from the tensors that it holds.

The peak comes either where the loss is taken, with all activations alive, or at the end of the
backward pass, with all gradients. The counts are for torch's eager operators. A compiled model
saves fewer activations, and the allocator's cache and the driver take some more.
"""

from collections.abc import Mapping

from trunkline.plan.architecture import architecture_of
from trunkline.spec.methods import Method
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.spec.recipes import FinetuneRecipe, PretrainRecipe

Sizes = Mapping[str, int]
WIDTHS = {"fp32": 4, "bf16": 2}
# What a layer saves for its backward pass, in bytes for a token: for each unit of its width (norms'
# inputs and outputs, their casts, queries, keys and values), and of its feed-forward width.
SAVED = {"fp32": (40, 16), "bf16": (34, 8)}
# The plain loss holds each logit in fp32 three times: its log-softmax, and two gradients.
PLAIN_LOSS_BYTES = 12
# Attention without a fused kernel holds each score before and after the softmax.
SCORE_BYTES = {"fp32": 4, "bf16": 6}


def state_bytes(recipe: PretrainRecipe) -> int:
    """Count the bytes of the weights of all of a run's workers, with their optimizer's moments."""
    copies = recipe.parameters * Method.named(recipe.method).workers
    return 4 * (1 + OPTIMIZERS[recipe.optimizer.name].moments) * copies


def _layer_bytes(precision: str, width: int, ffn_width: int) -> int:
    for_width, for_ffn = SAVED[precision]
    return for_width * width + for_ffn * ffn_width


def _loss_bytes(recipe: PretrainRecipe | FinetuneRecipe, tokens: int, chunk: int) -> int:
    """Count the bytes that the loss holds for each token of the vocabulary."""
    if recipe.loss != "chunked_nll":
        return PLAIN_LOSS_BYTES * tokens
    # Without the Triton kernel, a chunk in bf16 gets a copy in fp32.
    return min(tokens, chunk) * (6 if recipe.precision == "bf16" else 4)


def pretraining_bytes(recipe: PretrainRecipe, rows: int, chunk: int) -> int:
    """Count one rank's peak bytes, with `rows` in a pass and `chunk` tokens in the loss's chunk."""
    shape, workers = architecture_of(recipe).shape, Method.named(recipe.method).workers
    shards = recipe.world_size if recipe.parallel == "fsdp2" else 1
    gradients, tokens = 4 * recipe.parameters * workers // shards, rows * shape.context
    held = state_bytes(recipe) // shards + (4 * recipe.parameters if workers > 1 else 0)
    head = 4 * recipe.vocab_size * shape.width * workers
    layer = _layer_bytes(recipe.precision, shape.width, shape.ffn_width)
    saved = shape.layers * layer
    if recipe.gradient_checkpointing:
        saved = shape.layers * 4 * shape.width + layer
    passing = tokens * (saved + 16 * shape.width)
    if shards > 1:
        # Two layers and the embeddings are gathered at a time.
        passing += 2 * WIDTHS[recipe.precision] * recipe.parameters // shape.layers + head
    passing += recipe.vocab_size * _loss_bytes(recipe, tokens, chunk) + head
    if recipe.precision == "bf16":
        passing += gradients // 2
    # The gradients accumulated in earlier passes, or DDP's buckets.
    if rows < recipe.batch_size:
        passing += gradients
    return held + max(passing, gradients + head)


def trained_parameters(recipe: FinetuneRecipe, sizes: Sizes) -> int:
    """Count the weights that a fine-tune updates: all of them, or those of its LoRA adapters."""
    if not recipe.lora:
        return sizes["parameters"]
    ffn_width = sizes.get("ffn_width", 3 * sizes["width"])
    is_wide = (
        any(word in name for word in ("gate", "up", "down", "fc")) for name in recipe.lora.targets
    )
    sides = sum(sizes["width"] + (ffn_width if wide else sizes["width"]) for wide in is_wide)
    return sizes["layers"] * recipe.lora.rank * sides


def finetuning_bytes(
    recipe: FinetuneRecipe, sizes: Sizes, rows: int, chunk: int, in_a_pair: bool = False
) -> int:
    """Count one rank's peak bytes in a fine-tune, if each of its rows has the full length."""
    width, layers, vocab_size = sizes["width"], sizes["layers"], sizes["vocab_size"]
    trained, computed = trained_parameters(recipe, sizes), WIDTHS[recipe.precision]
    is_narrow = recipe.freezes_in_bf16 and not in_a_pair
    frozen = sizes["parameters"] * (2 if is_narrow else 4) if recipe.lora else 0
    shards = recipe.world_size if recipe.parallel == "fsdp2" else 1
    moments = OPTIMIZERS[recipe.optimizer.name].moments
    held, gradients = (frozen + 4 * (1 + moments) * trained) // shards, 4 * trained // shards
    head = 0 if recipe.lora else 4 * vocab_size * width
    # Copies of weights in the type that is computed in: FSDP2's of two layers and the embeddings.
    copies = (
        2 * (trained + frozen // 4 * (not (is_narrow or recipe.gradient_checkpointing)))
        if computed == 2
        else 0
    )
    if recipe.parallel == "fsdp2":
        gathered = 2 * (sizes["parameters"] // layers + vocab_size * width)
        copies = computed * (gathered if recipe.reshard else sizes["parameters"])
    tokens = rows * recipe.max_length // recipe.ulysses
    ffn_width = sizes.get("expert_width", 0) * sizes.get("active_experts", 0)
    layer = _layer_bytes(recipe.precision, width, ffn_width or sizes.get("ffn_width", 3 * width))
    if recipe.lora:
        # A frozen matrix needs no saved input, and a frozen norm no saved output.
        layer = layer * 3 // 4
    if recipe.attention in ("eager", "math"):
        layer += SCORE_BYTES[recipe.precision] * sizes.get("heads", 1) * recipe.max_length
    is_recomputed = recipe.gradient_checkpointing
    saved = tokens * (layers * (4 * width if is_recomputed else layer) + 12 * width)
    loss = vocab_size * _loss_bytes(recipe, tokens, chunk) + head * (recipe.loss != "nll")
    is_accumulating = rows < recipe.batch_size * recipe.accumulation or recipe.world_size > 1
    at_the_loss = copies + saved + loss + (gradients if is_accumulating else 0)
    going_back = gradients + head + tokens * (layer * 3 // 2 if is_recomputed else 0)
    return held + max(at_the_loss, going_back + (saved if is_recomputed and recipe.lora else 0))
