"""Planning a fine-tune by a user's script: the values of its placeholders, and its recipe.

A script hears only of what its command names. So its identity holds just those values, and a key
that the study gives and the command does not name is refused, since it would change nothing.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from trunkline.base import steering
from trunkline.base.errors import InputError
from trunkline.inputs.files import described, expand
from trunkline.inputs.known import key_of
from trunkline.plan.arms import refuse_first
from trunkline.plan.context import Context
from trunkline.plan.trainers import read_trainer
from trunkline.spec.arms import PLACEHOLDER, named_in
from trunkline.spec.base import digest, leaves, unknown_key
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import Snapshot, SourceFile
from trunkline.spec.parts import FreshModel
from trunkline.spec.recipes import Pretrained, ScriptRecipe, TrainedTokenizer
from trunkline.studies.finetune.arm import StartAndTokenizer
from trunkline.studies.finetune.spec import FinetuneRun

# The placeholders that stand for a key of the study, with its dotted name.
KEYS = {
    name: f"optimizer.{name}" for name in ("lr", "beta1", "beta2", "eps", "weight_decay", "clip")
}
KEYS |= {name: f"schedule.{name}" for name in ("warmup_percent", "warmup_steps")}
KEYS |= {"schedule": "schedule.kind", "lora_rank": "lora.rank", "lora_alpha": "lora.alpha"}
KEYS |= {k: k for k in ("steps", "epochs", "batch_size", "accumulation", "max_length", "precision")}
FILES = {"data": "data.files", "validation": "data.validation_files"}
# Those that the job fills in.
OF_THE_JOB = ("python", "model", "output", "log", "seed", "ranks")
# The keys that have a use without a placeholder.
ALWAYS_USED = ("trainer", "sources", "ignored", "hub_models", "ranks", "threads", "precision")
# What is meant as a placeholder, and has a name that none can have.
MISSPELT = re.compile(r"(?<![${])\{([A-Za-z][\w.-]*)\}")


class PlannedScript(NamedTuple):
    # With a seed yet to be put in.
    recipe: ScriptRecipe
    snapshot: Snapshot
    files: dict[str, list[SourceFile]]


def _value(setup: FinetuneRun, key: str) -> Any:
    owner, _, name = key.rpartition(".")
    return getattr(getattr(setup, owner) if owner else setup, name, None)


def _faults(setup: FinetuneRun, named: set[str]) -> Iterator[str]:
    assert setup.trainer
    known = [*OF_THE_JOB, *KEYS, *FILES, *setup.options]
    others = MISSPELT.findall(PLACEHOLDER.sub("", " ".join(setup.trainer.command)))
    for name in sorted({*named, *others} - set(known)):
        hint = unknown_key(name, known).replace("key", "placeholder")
        yield f'{hint} To give it a value, list it under "options".'
    for name, value in setup.options.items():
        if name in (*OF_THE_JOB, *KEYS, *FILES):
            yield f'"{{{name}}}" has a meaning of its own, so it cannot be among the "options"'
        if not isinstance(value, bool | int | float | str):
            yield f'the option "{name}" must be a number, true, false or a word'
    if "output" not in named:
        yield 'the command needs "{output}", which is the folder for the model that it writes'
    if isinstance(setup.model, FreshModel):
        yield 'a script builds a model with random weights itself, so leave "model" out'
    keys = KEYS | FILES | {"model": "model"} | {name: f"options.{name}" for name in setup.options}
    for name in sorted(named & (keys.keys() - setup.options.keys())):
        if _value(setup, keys[name]) is None:
            yield f'the command has "{{{name}}}", and the study gives no "{keys[name]}"'
    used, names = {keys[name] for name in named if name in keys}, {v: k for k, v in keys.items()}
    for key, value in leaves(setup.model_dump(exclude_unset=True)).items():
        key = "model" if key.startswith("model.") else key
        if value is not None and key not in used and key.partition(".")[0] not in ALWAYS_USED:
            remedy = f'put "{{{names[key]}}}" into the command' if key in names else "leave it out"
            yield f'the script would never hear of "{key}", so {remedy}'


def _files(context: Context, names: list[str], place: str) -> tuple[list[str], list[SourceFile]]:
    def find() -> tuple[list[str], list[SourceFile]]:
        files = [described(path, "text", context.digests) for path in expand(names, place)]
        return [file.sha256 for file in files], files

    key, present = (
        key_of("script files", names),
        functools.partial(context.digests.of_those_there, names),
    )
    sums, files = context.once(key, lambda: context.known.of_files(key, find, present))
    for file in files or ():
        context.known.list_files(file.sha256, [file])
    return sums, files or []


def planned_script(
    context: Context, setup: FinetuneRun, start: StartAndTokenizer | None, place: str
) -> PlannedScript:
    assert setup.trainer
    trainer, named = setup.trainer, named_in(setup.trainer.command)
    refuse_first(_faults(setup, named), f"{place}.trainer")
    names = {*(setup.hub_models or ()), *(trainer.hub_models or ())}
    models = context.pins.pin_models(names, f"{place}.hub_models")
    listed = setup.sources or [], setup.ignored or []

    def read() -> tuple[Any, Snapshot]:
        found = read_trainer(context, trainer, *listed, models, place)
        return found.command, found.snapshot()

    command, snapshot = context.once(digest([place, trainer.plain(), *listed, sorted(names)]), read)
    files = {
        n: _files(context, _value(setup, FILES[n]), f"{place}.data") for n in named & set(FILES)
    }
    for name, (sums, _) in files.items():
        if len(sums) > 1 and any(f"{{{name}}}" in word[1:] for word in trainer.command):
            raise InputError(f'{place}.trainer: "{{{name}}}" has several files, so make it a word')
    values = {name: _value(setup, KEYS[name]) for name in named & set(KEYS)}
    model, tokenizer = start or (None, None)
    known = tokenizer.recipe.tokenizer if isinstance(tokenizer, DataJob) else tokenizer
    assert not isinstance(model, FreshModel)
    assert known is None or isinstance(known, Pretrained | TrainedTokenizer)
    recipe = ScriptRecipe(
        trainer=command.model_copy(update={"options": values | setup.options}),
        model=model,
        tokenizer=known,
        files={name: sums for name, (sums, _) in files.items()},
        seed=0,
        precision=setup.precision,
        device=context.study.device,
        world_size=setup.ranks,
        variables=context.inherited(steering.for_a_loss),
    )
    return PlannedScript(recipe, snapshot, {name: each[1] for name, each in files.items()})
