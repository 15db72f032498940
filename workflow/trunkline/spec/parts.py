"""Settings that a study writes and a recipe holds unchanged."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trunkline.spec.base import (
    Beta,
    Count,
    LossName,
    NonNegative,
    Positive,
    Precision,
    Share,
    Spec,
    Whole,
)

# One token for each byte, and one that ends a document.
BYTE_VOCABULARY = 257
Percent = Annotated[Whole, Field(le=100)]


class Shape(Spec):
    """The size of a decoder."""

    layers: Count
    width: Count
    heads: Count
    ffn_width: Count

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


class PretrainModel(Shape):
    context: Count


class FreshModel(Shape):
    """A Transformers architecture with random weights."""

    architecture: Literal["llama", "qwen2", "qwen3"] = "llama"


class Optimizer(Spec):
    """AdamW. Weight decay applies to tensors of two or more dimensions."""

    lr: Positive = 1e-3
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    clip: Positive = 1.0


class Wsd(Spec):
    warmup_steps: Whole = 20
    decay_percent: Percent = 10


class Cosine(Spec):
    kind: Literal["cosine"]
    warmup_steps: Whole
    final_percent: Percent


class FinetuneSettings(Spec):
    steps: Count = 100
    batch_size: Count = 8
    accumulation: Count = 1
    max_length: Annotated[Count, Field(ge=2)] = 1024
    packing: bool = False
    untie_head: bool = False
    gradient_checkpointing: bool = True
    loss: LossName = "nll"
    loss_chunk: Count = 256
    optimizer: Optimizer = Optimizer()
    precision: Precision = "fp32"


class Arithmetic(Spec):
    """Sums of two numbers from 0 to `largest`."""

    builtin: Literal["arithmetic"] = "arithmetic"
    largest: Count = 4

    @property
    def answer_length(self) -> int:
        return len(str(2 * self.largest))


class GrpoSettings(Spec):
    model: Shape
    task: Arithmetic = Arithmetic()
    steps: Count = 2
    prompts: Count = 8
    samples: Annotated[Count, Field(ge=2)] = 4
    response_length: Count = 32
    actor_micro_batch: Count = 8
    reference_micro_batch: Count = 8
    engine_fraction: Share = 0.5
    cap_mib: Count
    kl: NonNegative = 0.001
    optimizer: Optimizer = Optimizer()
    precision: Precision = "fp32"

    @model_validator(mode="after")
    def _answer_fits(self) -> Self:
        if self.response_length < self.task.answer_length:
            raise ValueError(
                f"response_length {self.response_length} cannot hold the task's "
                f"{self.task.answer_length}-digit answers"
            )
        return self
