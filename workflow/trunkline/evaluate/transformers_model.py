"""Any causal language model that Transformers loads, ready to be scored.

No code from a model's repository is run, and weights come only from safetensors. `as_scorable`
tries the model on a few tokens, to check that it is causal and to see whether its head can be
applied apart from its body, which saves memory.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from trunkline.base.errors import InputError, first_line
from trunkline.evaluate.likelihood import TorchModel
from trunkline.evaluate.scores import Coding
from trunkline.inputs.hub import hub_failure
from trunkline.spec.base import Precision
from trunkline.spec.combinations import model_sizes
from trunkline.train import grouped_keys

# For a model whose config sets no limit, as in lm-evaluation-harness.
USUAL_CONTEXT = 2048
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
PROBE_TOKENS = 4


def _loaded(kind: Any, name: str | Path, place: str, **options: Any) -> Any:
    logging.disable_progress_bar()
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A damaged file fails in whichever library reads it.
        failure = hub_failure(error, f"load {name}", place)
        if isinstance(failure, InputError):
            raise failure from None
        raise InputError(f"{place}: cannot load {name}: {first_line(error)}") from None


def load_tokenizer(name: str | Path, place: str) -> Any:
    tokenizer = _loaded(AutoTokenizer, name, place)
    # Where a folder has none, Transformers makes up one that knows no word.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{place}: {name} has no tokenizer. Save one beside the model.")
    return tokenizer


def _on(device: torch.device, model: Any) -> Any:
    grouped_keys.wrap_attention()
    if getattr(model.config, "output_router_logits", False):
        # Only training needs them.
        model.config.output_router_logits = False
    return model.to(device).eval()


def load_model(name: str | Path, device: torch.device, precision: Precision, place: str) -> Any:
    options = {"dtype": TYPES[precision], "use_safetensors": True, "output_loading_info": True}
    model, report = _loaded(AutoModelForCausalLM, name, place, **options)
    if report["missing_keys"]:
        raise InputError(
            f"{place}: {name} has no weights for {min(report['missing_keys'])}, so it is no whole "
            "causal language model"
        )
    return _on(device, model)


def placed(model: Any, device: torch.device, precision: Precision) -> Any:
    """Cast a model's weights and move it to the device. Its buffers keep their own types."""
    for weight in model.parameters():
        weight.data = weight.data.to(TYPES[precision])
    return _on(device, model)


def context_of(model: Any) -> int:
    return model_sizes(model.config.get_text_config().to_dict()).get("positions") or USUAL_CONTEXT


@torch.no_grad()
def as_scorable(
    model: Any, coding: Coding | None, context: int | None, precision: Precision, place: str
) -> TorchModel:
    """Wrap a model for scoring, with its head apart if the logits are just the head's output."""

    def logits(tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, use_cache=False).logits

    def body(tokens: Tensor) -> Tensor:
        return model.base_model(input_ids=tokens, use_cache=False)[0]

    head = model.get_output_embeddings()
    probe = torch.arange(1, PROBE_TOKENS + 1, device=model.device)[None]
    whole = logits(probe)
    # Any other ending leaves what a causal model gives for the first token as it is.
    other = logits(torch.cat([probe[:, :1], probe[:, 1:] + 1], 1))
    if not torch.allclose(whole[:, 0], other[:, 0], rtol=0.02, atol=0.02, equal_nan=True):
        raise InputError(f"{place}: the model looks ahead, so it is no causal language model")
    states = body(probe)
    is_plain = getattr(head, "in_features", None) == states.shape[-1]
    is_plain = is_plain and torch.equal(head(states.to(whole.dtype)), whole)
    return TorchModel(
        body=body if is_plain else logits,
        head=head if is_plain else None,
        vocab_size=whole.shape[-1],
        context=context or context_of(model),
        tokenizer=coding,
        device=model.device,
        precision=precision,
    )
