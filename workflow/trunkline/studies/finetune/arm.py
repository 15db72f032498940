"""From a fine-tune's settings to its recipe.

The finetune section and the arms of a variant both go through `plan_arm`. It pins the model, plans
the job that tokenizes the rows, and refuses settings that cannot be trained together.
"""

from collections.abc import Mapping
from typing import Any

from trunkline.base import steering
from trunkline.data.survey import most_rows, surveyed_job
from trunkline.inputs.interpreters import arm_environment
from trunkline.plan.arms import PlannedArm, last_to_set, refuse_first
from trunkline.plan.context import Context
from trunkline.plan.data import RowsTokenizer
from trunkline.plan.optimizers import built_in_optimizer
from trunkline.spec.combinations import conflicts, has_its_experts_mended
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.spec.parts import BYTE_VOCABULARY, FreshModel
from trunkline.spec.recipes import TRL_GENERATIONS, FinetuneRecipe, RowsKind, Start, Trl
from trunkline.spec.sources import Tokenizer
from trunkline.studies.finetune.spec import FinetuneSetup

StartAndTokenizer = tuple[Start, RowsTokenizer]


def _start(context: Context, setup: FinetuneSetup, keys: str) -> StartAndTokenizer:
    if isinstance(setup.model, FreshModel):
        return setup.model, setup.tokenizer or Tokenizer(vocab_size=BYTE_VOCABULARY)
    return context.models.resolve(setup.model, context.place(f"{keys}.model"))


def plan_arm(
    context: Context,
    setup: FinetuneSetup,
    layers: Mapping[str, Any],
    keys: str,
    start: StartAndTokenizer | None = None,
    trl: Trl | None = None,
) -> PlannedArm:
    """Plan one fine-tune. `layers` made its set-up, and `keys` names them all in a message.

    `start` has its model and tokenizer, where the caller has found those.
    """
    fields, device = setup.values(FinetuneRecipe), context.study.device
    fields["model"], tokenizer = start or _start(context, setup, last_to_set(layers, "model"))
    kind: RowsKind = trl.objective if trl else "chat"
    data = surveyed_job(context, last_to_set(layers, "data"), setup.data, tokenizer, kind)
    libraries = ["torch", "transformers", *(trl.libraries if trl else ())]
    if setup.lora:
        libraries.append("peft")
    if setup.attention == "flash_attention_2":
        libraries.append("flash-attn")
    optimizer = getattr(setup.optimizer, "function", "adamw")
    library = OPTIMIZERS[optimizer].library
    libraries += filter(None, [library])
    place = context.place(keys)
    environment, python = arm_environment(context.known, setup, libraries, place)
    version = environment.libraries.get(library) if environment and library else None
    fields["optimizer"] = built_in_optimizer(
        context, optimizer, dict(setup.optimizer), place, version
    )
    if not data.recipe.validates:
        fields["validations"] = None
    # A CPU is deterministic anyway, so there the switch must not split the cache.
    fields |= {"data": data.recipe, "deterministic": setup.deterministic and device == "cuda"}
    fields |= {"seed": 0, "device": device, "world_size": setup.ranks, "environment": environment}
    recipe = FinetuneRecipe(**fields, trl=trl, variables=context.inherited(steering.for_a_loss))
    refuse_first(conflicts(recipe, context.models.config(recipe.model)), context.place(keys))
    if has_its_experts_mended(recipe, context.models.config(recipe.model)):
        recipe = recipe.model_copy(update={"trains_experts": True})
    rows = most_rows(context, data, recipe.max_length) if recipe.epochs else 0
    if trl and trl.objective == "grpo":
        rows *= trl.options.get("num_generations", TRL_GENERATIONS)
        rows *= trl.options.get("num_iterations", 1)
    steps = recipe.steps_over(-(-rows // 2) if kind == "dpo" else rows)
    libraries, names_chunk = (
        [] if environment else libraries,
        "loss_chunk" in setup.model_fields_set,
    )
    return PlannedArm(recipe, data, python, libraries, steps=steps, names_chunk=names_chunk)
