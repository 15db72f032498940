"""Settings that a study writes and a recipe holds unchanged.

They cover models' shapes, LoRA, optimizers, schedules, fine-tuning and GRPO. A field's docstring is
its entry in the user reference. Since these models are hashed into identities, a new field needs
the default `added(OLD)`.
"""

import math
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator

from trunkline.spec.base import (
    Beta,
    Count,
    LossName,
    Names,
    NonNegative,
    Percent,
    Positive,
    Precision,
    Share,
    Spec,
    Whole,
    added,
)
from trunkline.spec.schedule import DECAYS, DecayShape, linear_factor
from trunkline.spec.settings import MODEL_OPTIONS, OWN_SETTINGS

# One token for each byte, and one that ends a document.
BYTE_VOCABULARY = 257


class Shape(Spec):
    """The size of a decoder."""

    layers: Count
    """The number of decoder layers."""
    width: Count
    """The hidden size."""
    heads: Count
    """The number of attention heads."""
    ffn_width: Count
    """The hidden size of the feed-forward layers."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(
                f"width {self.width} must be a multiple of 2 x heads ({2 * self.heads}), "
                "because rotary positions turn each head's dimensions in pairs"
            )
        return self

    def parameters(self, vocab_size: int) -> int:
        """Our Llama's count, with the embedding, which is also its head."""
        layer = 4 * self.width**2 + 3 * self.width * self.ffn_width + 2 * self.width
        return vocab_size * self.width + self.layers * layer + self.width


_OPTION_FIELDS: dict[str, Any] = {
    option.key: (option.type | None, added(option.default)) for option in MODEL_OPTIONS
}
_ModelOptions: Any = create_model("ModelOptions", __base__=Spec, **_OPTION_FIELDS)


class PretrainModel(_ModelOptions, Shape):
    """Our Llama in a sweep: its sizes, and a field for each of `MODEL_OPTIONS`."""

    context: Count

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"kv_heads {self.kv_heads} must divide heads {self.heads}")
        if self.parametrization == "mup" and not self.base_width:
            raise ValueError('"parametrization: mup" needs a "base_width"')
        return self

    @property
    def width_ratio(self) -> float:
        """Under muP, how many times wider it is than its base. Otherwise 1."""
        return self.width / (self.base_width or self.width)

    @property
    def depth_ratio(self) -> float:
        return self.layers / (self.base_layers or self.layers)

    def parameters(self, vocab_size: int) -> int:
        head_width = self.width // self.heads
        count = Shape.parameters(self, vocab_size)
        if self.kv_heads:
            count -= self.layers * 2 * self.width * (self.heads - self.kv_heads) * head_width
        if self.qk_norm:
            count += self.layers * 2 * head_width
        if self.untie_head:
            count += vocab_size * self.width
        return int(count)


class FreshModel(Shape):
    """A Transformers architecture with random weights."""

    architecture: Literal["llama", "qwen2", "qwen3", "gpt2"] = "llama"
    """The Transformers architecture to build with random weights."""
    kv_heads: Count | None = added(None)
    """The number of key and value heads. By default there are as many as `heads`."""

    @model_validator(mode="after")
    def _groups_of_heads(self) -> Self:
        if self.kv_heads and self.architecture == "gpt2":
            raise ValueError('gpt2 has no "kv_heads"')
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"kv_heads {self.kv_heads} must divide heads {self.heads}")
        return self


class Lora(Spec):
    rank: Count = 16
    """The adapters' rank."""
    alpha: Positive = 32.0
    """The adapters' output is scaled by `alpha` over `rank`."""
    targets: Annotated[Names, AfterValidator(sorted)] = ["k_proj", "o_proj", "q_proj", "v_proj"]
    """The linear layers that get adapters."""


class OptimizerSettings(Spec):
    """AdamW. Weight decay applies to tensors of two or more dimensions."""

    lr: Positive = 1e-3
    """The peak learning rate."""
    beta1: Beta = 0.9
    """The decay of AdamW's first moment."""
    beta2: Beta = 0.999
    """The decay of AdamW's second moment."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """The weight decay of all tensors with two or more dimensions."""
    clip: Positive = 1.0
    """A gradient with a larger norm is scaled down to this one."""


_OWN_FIELDS: dict[str, Any] = {own.key: (own.type | None, added(None)) for own in OWN_SETTINGS}
_OwnSettings: Any = create_model("OwnSettings", __base__=Spec, **_OWN_FIELDS)


class SweepOptimizer(_OwnSettings, OptimizerSettings):
    """A sweep's optimizer. Of `OWN_SETTINGS`, it has values only for its own."""

    name: str = added("adamw")
    # The version of the library that has it.
    version: str | None = added(None)


class Wsd(Spec):
    warmup_steps: Whole = 20
    decay_percent: Percent = 10
    decay_shape: DecayShape = added("sqrt")


class Cosine(Spec):
    kind: Literal["cosine"]
    warmup_steps: Whole
    final_percent: Percent


class FinetuneSchedule(Spec):
    """The rates of the Transformers `Trainer`. A warm-up starts from zero."""

    kind: Literal["constant", "linear", "cosine"] = "linear"
    """How the rate falls to zero after the warm-up. With `constant` it stays at its peak."""
    warmup_percent: Annotated[NonNegative, Field(le=100)] = 0.0
    """The length of the warm-up in percent of the steps, rounded up."""
    warmup_steps: Whole = 0
    """The length of the warm-up in steps, in place of `warmup_percent`."""

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_percent and self.warmup_steps:
            raise ValueError('give "warmup_percent" or "warmup_steps", not both')
        return self

    def factor(self, step: int, steps: int) -> float:
        warmup = self.warmup_steps or math.ceil(Fraction(str(self.warmup_percent)) * steps / 100)
        if step <= warmup:
            return (step - 1) / warmup
        left = linear_factor(step - warmup, steps - warmup)
        return {"constant": 1.0, "linear": left, "cosine": DECAYS["cosine"](1 - left)}[self.kind]


def by_its_kind(value: Any) -> Any:
    return {"kind": value} if isinstance(value, str) else value


class FinetuneSettings(Spec):
    steps: Count = 100
    """The number of updates."""
    epochs: Annotated[Positive, Field(le=10**6)] | None = added(None)
    """The number of passes over the rows, in place of `steps`. No step mixes two passes, so the
    last step of each may have fewer rows."""
    schedule: Annotated[FinetuneSchedule, BeforeValidator(by_its_kind)] = added(FinetuneSchedule())
    """How the learning rate warms up and decays."""
    batch_size: Count = 8
    """The rows in one forward pass of one rank, which is a micro-batch. If they do not fit a GPU, a
    job of `finetune` takes them in several passes."""
    accumulation: Count = 1
    """The number of micro-batches whose gradients add up to one step."""
    max_length: Annotated[Count, Field(ge=2)] = 1024
    """The most tokens in a row. Longer conversations are cut."""
    packing: bool = False
    """Fill each row with several conversations."""
    untie_head: bool = False
    """Give the head its own copy of the embedding."""
    gradient_checkpointing: bool = True
    """Save memory by computing each layer again in the backward pass."""
    loss: LossName = "nll"
    """The cross-entropy loss. `chunked_nll` computes the same as `nll` for a few tokens at a time,
    and so never holds all the logits."""
    loss_chunk: Count = 256
    """With `chunked_nll`: the number of tokens whose logits are held at once. On a GPU, a job of
    `finetune` picks its own unless you give one."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """AdamW's settings."""
    precision: Precision = "fp32"
    """With `bf16`, the computation is in bf16, and the weights that are trained stay in fp32."""
    parallel: Literal["ddp", "fsdp2"] = added("ddp")
    """With several ranks: whether each holds the whole model (`ddp`) or a shard of it (`fsdp2`)."""
    reshard: bool = added(True)
    """With `fsdp2`: free each layer's gathered weights between the forward and the backward
    pass."""
    ulysses: Count = added(1)
    """The number of ranks over which each row is split, by Ulysses sequence parallelism."""
    lora: Lora | None = added(None)
    """Train only LoRA adapters. `lora: {}` does that with the defaults."""
    attention: Literal["sdpa", "flash", "math", "eager", "flash_attention_2"] = added("sdpa")
    """The attention kernel. `flash_attention_2` is that of the flash-attn package, and the others
    are torch's. A model that cannot use `sdpa`, such as Gemma 2, gets `eager` in its place."""
    dropout: bool = added(True)
    """False turns off the dropout that the model's config asks for."""
    mean_over: Literal["tokens", "micro_batches"] = added("tokens")
    """What a step's loss is averaged over. `micro_batches` reproduces a common mistake: it averages
    the micro-batches' means, although they hold different numbers of tokens."""
    deterministic: bool = added(False)
    """Use deterministic kernels on CUDA."""
    cap_mib: Count | None = added(None)
    """The memory that each rank may use, in MiB. Only `variants` takes this key."""


class Arithmetic(Spec):
    """Sums of two numbers from 0 to `largest`."""

    builtin: Literal["arithmetic"] = "arithmetic"
    """Generated problems that ask for the sum of two numbers, which suit a model with random
    weights."""
    largest: Count = 4
    """The largest number in a sum."""

    @property
    def answer_length(self) -> int:
        return len(str(2 * self.largest))


class GrpoSettings(Spec):
    steps: Count = 2
    """The number of updates. The optimizer's state takes memory from the second on."""
    prompts: Count = 8
    """The number of prompts in a step, over all ranks."""
    samples: Annotated[Count, Field(ge=2)] = 4
    """The number of responses that are sampled for each prompt."""
    response_length: Count = 32
    """The most tokens in a response."""
    actor_micro_batch: Count = 8
    """The number of sequences in one forward and backward pass of the model that is trained."""
    reference_micro_batch: Count = 8
    """The number of sequences in one forward pass of the reference model."""
    engine_fraction: Share = 0.5
    """The share of `cap_mib` that the rollout engine reserves for its weights and its KV cache."""
    cap_mib: Count
    """The memory that each rank may use, in MiB."""
    kl: NonNegative = 0.001
    """The weight in the loss of the KL divergence from the reference model."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """AdamW's settings."""
    precision: Precision = "fp32"
    """With `bf16`, the rollout engine keeps its KV cache in bf16. For a Transformers model, its
    copy of the weights is in bf16 too."""
    prompt_length: Count = added(512)
    """The most tokens in a prompt. Problems with longer ones are left out."""
    full_length: bool = added(False)
    """Try the worst case for memory: pad each prompt to `prompt_length`, and let no response end
    early. The built-in sums always run that way."""
    old_micro_batch: Count | None = added(None)
    """Add a forward pass for the log-probabilities before the update, as verl has, with this many
    sequences at a time."""
    max_sequences: Count | None = added(None)
    """The most sequences that the rollout engine generates at once. By default it takes as many as
    fit its KV cache."""
    lora: Lora | None = added(None)
    """Train only LoRA adapters. The reference model is then the same model without them."""
    gradient_checkpointing: bool = added(False)
    """Save memory by computing each layer again in the backward pass."""
    param_offload: bool = added(False)
    """Keep the weights off the device between the phases that need them."""
    optimizer_offload: bool = added(False)
    """Keep AdamW's moments off the device between the phases that need them."""
