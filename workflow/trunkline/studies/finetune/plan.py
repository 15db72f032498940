"""From a fine-tune's settings to its recipe, and the section that runs one without a partner."""

from collections.abc import Mapping
from typing import Any

from trunkline.base import steering
from trunkline.inputs.interpreters import arm_environment
from trunkline.plan.arms import PlannedArm, job_fields, last_to_set, most_tokens, refuse_first
from trunkline.plan.context import Context
from trunkline.plan.data import rows_job
from trunkline.plan.scoring import Scorer
from trunkline.plan.section import Run, Section
from trunkline.spec.combinations import conflicts
from trunkline.spec.jobs import DataJob, FinetuneJob
from trunkline.spec.parts import BYTE_VOCABULARY, FreshModel
from trunkline.spec.recipes import FinetuneRecipe, Pretrained
from trunkline.spec.sources import HubName, Tokenizer
from trunkline.store.states import saved_states
from trunkline.studies.finetune.spec import FinetuneSetup, FinetuneStudy


def plan_arm(
    context: Context, setup: FinetuneSetup, layers: Mapping[str, Any], keys: str
) -> PlannedArm:
    """Plan one fine-tune. `layers` made its set-up, and `keys` names them all in a message."""
    fields, device = setup.values(FinetuneRecipe), context.study.device
    tokenizer: Tokenizer | Pretrained = setup.tokenizer or Tokenizer(vocab_size=BYTE_VOCABULARY)
    if not isinstance(setup.model, FreshModel):
        place = context.place(f"{last_to_set(layers, 'model')}.model")
        fields["model"], tokenizer = context.models.resolve(setup.model, place)
    data = rows_job(context, last_to_set(layers, "data"), setup.data, tokenizer)
    libraries = ["torch", "transformers"]
    if setup.lora:
        libraries.append("peft")
    if setup.attention == "flash_attention_2":
        libraries.append("flash-attn")
    environment, python = arm_environment(setup, libraries, context.place(keys))
    # A CPU is deterministic anyway, so there the switch must not split the cache.
    fields |= {"data": data.recipe, "deterministic": setup.deterministic and device == "cuda"}
    fields |= {"seed": 0, "device": device, "world_size": setup.ranks, "environment": environment}
    recipe = FinetuneRecipe(**fields, variables=steering.inherited(steering.for_a_loss(device)))
    refuse_first(conflicts(recipe, context.models.config(recipe.model)), context.place(keys))
    return PlannedArm(recipe, data, python, [] if environment else libraries)


def plan_finetune(context: Context, study: FinetuneStudy) -> Section:
    arm = plan_arm(context, study, {"finetune": ("model", "data")}, "finetune")
    assert isinstance(arm.recipe, FinetuneRecipe) and arm.data
    recipe, model = arm.recipe.model_copy(update={"seed": study.seed}), study.model
    if isinstance(model, FreshModel):
        base = f"{model.architecture} with random weights"
    else:
        base = model.hub if isinstance(model, HubName) else model.folder
    job = FinetuneJob(
        **job_fields(context, {FinetuneJob.ARM: arm}, study.threads),
        label=f"{base} seed={study.seed}",
        place=context.place("finetune"),
        recipe=recipe,
        base=base,
        hardware=context.study.hardware_label,
        checkpoint_seconds=context.study.checkpoint_seconds,
        keep=context.study.keep,
    )
    done = max((state.step for state in saved_states(context.store, job.identity)), default=0)
    tokens = most_tokens(recipe), most_tokens(recipe, done)
    cached = context.store.has(job.identity)
    run = Run(job.identity, job, cached, (arm.data.identity,), None, *tokens)
    return _scored_section(context, run, arm.data, {"base": base})


def _scored_section(context: Context, run: Run, data: DataJob, names: dict[str, Any]) -> Section:
    scorer = Scorer(context)
    if context.study.retrain:
        run = scorer.if_retrained(run)
    run = scorer.with_scoring(run)
    assert isinstance(run.job, FinetuneJob)
    recipe = run.job.recipe
    positions = recipe.max_length
    if isinstance(recipe.model, Pretrained):
        positions = run.job.sizes[recipe.model.identity].get("positions", 0)
    corpora = {data.identity: ("the fine-tune", data)}
    planned, checks = scorer.checks(corpora, positions or None)
    if scorer.evaluations:
        names = names | {"evaluations": run.scoring.identities}
    return Section(
        runs=[run],
        data={data.identity: data} | scorer.items,
        rows=[(run.identity, names)],
        inputs=planned,
        checks=checks,
        retraining=[run] if run.scoring.lacking else [],
        warnings=scorer.warnings(corpora, planned),
    )
