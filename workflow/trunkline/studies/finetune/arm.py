"""From a fine-tune's settings to its recipe."""

from collections.abc import Mapping
from typing import Any

from trunkline.base import steering
from trunkline.data.survey import most_rows, surveyed_job
from trunkline.inputs.interpreters import arm_environment
from trunkline.plan.arms import PlannedArm, last_to_set, refuse_first
from trunkline.plan.context import Context
from trunkline.plan.data import RowsTokenizer
from trunkline.spec.combinations import conflicts
from trunkline.spec.parts import BYTE_VOCABULARY, FreshModel
from trunkline.spec.recipes import FinetuneRecipe, Pretrained, RunSource
from trunkline.spec.sources import Tokenizer
from trunkline.studies.finetune.spec import FinetuneSetup

Start = tuple[FreshModel | Pretrained | RunSource, RowsTokenizer]


def _start(context: Context, setup: FinetuneSetup, keys: str) -> Start:
    if isinstance(setup.model, FreshModel):
        return setup.model, setup.tokenizer or Tokenizer(vocab_size=BYTE_VOCABULARY)
    return context.models.resolve(setup.model, context.place(f"{keys}.model"))


def plan_arm(
    context: Context,
    setup: FinetuneSetup,
    layers: Mapping[str, Any],
    keys: str,
    start: Start | None = None,
) -> PlannedArm:
    """Plan one fine-tune. `layers` made its set-up, and `keys` names them all in a message.

    `start` has its model and tokenizer, where the caller has found those.
    """
    fields, device = setup.values(FinetuneRecipe), context.study.device
    fields["model"], tokenizer = start or _start(context, setup, last_to_set(layers, "model"))
    data = surveyed_job(context, last_to_set(layers, "data"), setup.data, tokenizer)
    libraries = ["torch", "transformers"]
    if setup.lora:
        libraries.append("peft")
    if setup.attention == "flash_attention_2":
        libraries.append("flash-attn")
    environment, python = arm_environment(context.known, setup, libraries, context.place(keys))
    if not data.recipe.validates:
        fields["validations"] = None
    # A CPU is deterministic anyway, so there the switch must not split the cache.
    fields |= {"data": data.recipe, "deterministic": setup.deterministic and device == "cuda"}
    fields |= {"seed": 0, "device": device, "world_size": setup.ranks, "environment": environment}
    recipe = FinetuneRecipe(**fields, variables=context.inherited(steering.for_a_loss))
    refuse_first(conflicts(recipe, context.models.config(recipe.model)), context.place(keys))
    steps = recipe.steps_over(most_rows(context, data, recipe.max_length) if recipe.epochs else 0)
    libraries, names_chunk = (
        [] if environment else libraries,
        "loss_chunk" in setup.model_fields_set,
    )
    return PlannedArm(recipe, data, python, libraries, steps=steps, names_chunk=names_chunk)
