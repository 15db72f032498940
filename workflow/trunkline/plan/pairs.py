"""The pairs of the variants and oom sections."""

from collections.abc import Iterator, Mapping
from typing import Any

from trunkline.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.jobs import DataJob, PairJob
from trunkline.plan.section import Run, Section
from trunkline.spec.base import leaves
from trunkline.spec.load import SpecT, overlay, validate
from trunkline.spec.parts import BYTE_VOCABULARY
from trunkline.spec.recipes import FinetuneRecipe, GrpoRecipe, Pair
from trunkline.spec.sources import HubName, Tokenizer
from trunkline.spec.study import FinetuneSetup, OomSetup, OomStudy, VariantsStudy
from trunkline.store.provenance import versions

ArmRecipe = FinetuneRecipe | GrpoRecipe
NamedRun = tuple[Run, dict[str, str]]


def plan_variants(context: Context, study: VariantsStudy) -> Section:
    libraries = versions(["torch", "transformers"])
    data: dict[str, DataJob] = {}
    runs: list[NamedRun] = []
    for name, change in study.changes.items():
        keys = f"variants.changes.{name}"
        arms = []
        for arm, difference in study.arms:
            if shadowed := set(leaves(change)) & set(leaves(difference)):
                raise InputError(
                    f'{context.place(keys)}: "{min(shadowed)}" is also set by variants.arms.{arm}'
                )
            layers = {"variants.base": study.base, keys: change, f"variants.arms.{arm}": difference}
            recipe, job = _finetune(context, layers)
            data.setdefault(job.recipe.identity, job)
            arms.append(recipe)
        names = {"variant": name, "a": _describe(study.arms.a), "b": _describe(study.arms.b)}
        runs += _pairs(context, study, keys, name, (arms[0], arms[1]), libraries, names)
    return _section(runs, data)


def plan_oom(context: Context, study: OomStudy) -> Section:
    libraries = versions(["torch"])
    runs: list[NamedRun] = []
    for name, change in study.configurations.items():
        keys = f"oom.configurations.{name}"
        setup = _layered(context, OomSetup, {"oom.base": study.base, keys: change})
        release, resident = (
            GrpoRecipe(**setup.values(GrpoRecipe), release=on, seed=0, device=context.study.device)
            for on in (True, False)
        )
        names = {"configuration": name, "risk_tier": setup.risk_tier or ""}
        runs += _pairs(context, study, keys, name, (release, resident), libraries, names)
    return _section(runs, {})


def _layered(context: Context, model: type[SpecT], layers: Mapping[str, Any]) -> SpecT:
    """Lay changes over a base, checking after each, so that an error names the right one."""
    content: dict[str, Any] = {}
    for keys, layer in layers.items():
        content = overlay(content, layer)
        setup = validate(model, content, context.origin, keys)
    return setup


def _finetune(context: Context, layers: Mapping[str, Any]) -> tuple[FinetuneRecipe, DataJob]:
    setup = _layered(context, FinetuneSetup, layers)

    def last_to_set(key: str) -> str:
        return [keys for keys, layer in layers.items() if key in layer][-1]

    fields = setup.values(FinetuneRecipe)
    if isinstance(setup.model, HubName):
        place = context.place(f"{last_to_set('model')}.model")
        tokenizer = fields["model"] = context.pins.pin(setup.model.hub, setup.model.revision, place)
        job = context.chat_job(last_to_set("data"), setup.data, tokenizer)
    else:
        own = setup.tokenizer or Tokenizer(vocab_size=BYTE_VOCABULARY)
        job = context.chat_job(last_to_set("data"), setup.data, own)
    fields["data"] = job.recipe
    return FinetuneRecipe(**fields, seed=0, device=context.study.device), job


def _describe(difference: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in leaves(difference).items()) or "the base"


def _most_tokens(recipe: ArmRecipe) -> int:
    """Exact for GRPO. For fine-tuning it is a bound, since rows can be shorter than the limit."""
    if isinstance(recipe, GrpoRecipe):
        return recipe.steps * recipe.prompts * recipe.samples * recipe.response_length
    return recipe.steps * recipe.accumulation * recipe.batch_size * recipe.max_length


def _pairs(
    context: Context,
    study: VariantsStudy | OomStudy,
    keys: str,
    name: str,
    arms: tuple[ArmRecipe, ArmRecipe],
    libraries: dict[str, str],
    names: dict[str, str],
) -> Iterator[NamedRun]:
    for seed in sorted(study.seeds):
        a, b = (arm.model_copy(update={"seed": seed}) for arm in arms)
        pair = Pair(
            a=a,
            b=b,
            first="b" if seed % 2 else "a",
            hardware=context.study.hardware_label,
            threads=study.threads,
            libraries=libraries,
        )
        job = PairJob(
            store=context.store.root,
            label=f"{name} seed={seed}",
            place=context.place(keys),
            recipe=pair,
        )
        tokens = _most_tokens(a) + _most_tokens(b)
        cached = context.store.has(pair.identity)
        yield Run(pair.identity, job, cached, tuple(job.uses), None, tokens, tokens), names


def _section(runs: list[NamedRun], data: dict[str, DataJob]) -> Section:
    """Two names for one recipe would count a single observation twice."""
    rows: dict[str, dict[str, str]] = {}
    for run, names in runs:
        if (twin := rows.setdefault(run.identity, names)) is not names:
            name = twin.get("variant") or twin["configuration"]
            raise InputError(f'{run.job.place}: this is the same recipe as "{name}". Keep one.')
    return Section([run for run, _ in runs], data, list(rows.items()))
