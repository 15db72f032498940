"""A Transformers causal LM, and its plain and chunked losses."""

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, logging

from trunkline.errors import InfrastructureError, InputError
from trunkline.spec.recipes import FinetuneRecipe, HubSource
from trunkline.train.loop import Batch
from trunkline.train.loss import chunked_nll, plain_nll

# Settings under which a model changes its logits after the head, each with its neutral value.
AFTER_THE_HEAD = {"final_logit_softcapping": None, "logit_scale": 1, "logits_scaling": 1}


def load_model(recipe: FinetuneRecipe, vocab_size: int, place: str) -> PreTrainedModel:
    """On the CPU and in fp32, whatever the checkpoint's type: bf16 is a matter of autocast."""
    torch.manual_seed(recipe.seed)
    options = {"dtype": torch.float32, "attn_implementation": "sdpa"}
    source = recipe.model
    if isinstance(source, HubSource):
        logging.disable_progress_bar()
        try:
            model = AutoModelForCausalLM.from_pretrained(
                source.hub, revision=source.revision, use_safetensors=True, **options
            )
        except (OSError, ValueError) as error:
            kind = InputError if isinstance(error, ValueError) else InfrastructureError
            raise kind(f"{place}: cannot load {source.hub}: {str(error).splitlines()[0]}") from None
    else:
        config = AutoConfig.for_model(
            source.architecture,
            vocab_size=vocab_size,
            num_hidden_layers=source.layers,
            hidden_size=source.width,
            num_attention_heads=source.heads,
            num_key_value_heads=source.heads,
            head_dim=source.width // source.heads,
            intermediate_size=source.ffn_width,
            max_position_embeddings=recipe.max_length,
            tie_word_embeddings=True,
        )
        model = AutoModelForCausalLM.from_config(config, **options)
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and recipe.max_length > limit:
        raise InputError(f"{place}: max_length {recipe.max_length} is over the model's {limit}")
    if recipe.untie_head:
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    if recipe.loss == "chunked_nll":
        check_head(model, place)
    if recipe.gradient_checkpointing:
        model.activation_checkpointing_enable()
    return model.train()


@torch.no_grad()
def check_head(model: PreTrainedModel, place: str) -> None:
    """The chunked loss goes around the model's own head, so that must be a bare linear map."""
    causes = [
        f"its config sets {name}"
        for name, neutral in AFTER_THE_HEAD.items()
        if getattr(model.config, name, None) not in (None, neutral)
    ]
    head, probe = model.eval().get_output_embeddings(), torch.arange(4)[None]
    if type(head) is not nn.Linear:
        causes.append("its head is not a plain linear layer")
    elif not torch.allclose(model(probe).logits, head(model.base_model(probe)[0]), atol=1e-5):
        causes.append("its logits are not its head's output")
    if causes:
        raise InputError(f'{place}: this model cannot use "loss: chunked_nll": {causes[0]}')


def summed_loss(model: PreTrainedModel, recipe: FinetuneRecipe, batch: Batch) -> Tensor:
    # Transformers keeps packed documents apart only with positions, no mask and no cache.
    inputs = {"input_ids": batch.inputs, "position_ids": batch.extras[0], "use_cache": False}
    if recipe.loss == "nll":
        return plain_nll(model(**inputs).logits, batch.targets)
    head = model.get_output_embeddings()
    hidden = model.base_model(**inputs)[0]
    return chunked_nll(hidden, head.weight, batch.targets, recipe.loss_chunk, head.bias)
