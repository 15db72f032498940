"""From a line's settings to its recipes, refusing those that cannot be trained as written."""

import itertools
from typing import Any

from trunkline.base.errors import InputError
from trunkline.spec.base import Device
from trunkline.spec.load import validate
from trunkline.spec.methods import Method
from trunkline.spec.parts import Cosine, Optimizer, PretrainModel, Wsd
from trunkline.spec.recipes import DataRecipe, OwnSizes, PretrainRecipe
from trunkline.spec.schedule import WsdSchedule, steps_for
from trunkline.studies.horizon.lines import Line
from trunkline.studies.horizon.own_code import OwnCode
from trunkline.studies.horizon.spec import HorizonStudy

# Settings that have a bearing on whether a recipe can be trained at all.
SIZES = (*PretrainModel.model_fields, "batch_size", "micro_batch", "model_function")
TIMING = ("schedule", "warmup_steps", "decay_percent")


def _model(
    study: HorizonStudy, line: Line, settings: dict[str, Any]
) -> tuple[PretrainModel | OwnSizes, int]:
    """With its number of parameters, which planning must know without running anything."""
    shape = {name: settings[name] for name in PretrainModel.model_fields if settings[name]}
    declared, whole = settings["parameters"], len(shape) == len(PretrainModel.model_fields)
    if settings["model_function"] == "llama" and not study.trainer:
        model = validate(PretrainModel, shape, line.place + ".model" * ("model" not in line.names))
        return model, model.parameters(study.vocab_size)
    if not (declared or whole):
        raise InputError(
            f'{line.place}: horizons are tokens per parameter, so give the model\'s "parameters"'
        )
    parameters = declared or PretrainModel.model_construct(**shape).parameters(study.vocab_size)
    return OwnSizes(context=shape.pop("context"), sizes=shape), parameters


def _check_batch(line: Line, batch: int, micro: int | None) -> None:
    method = line.names["method"]
    workers = Method.named(method).workers
    if batch % (line.ranks * workers):
        parts = [f"{line.ranks} ranks"] * (line.ranks > 1)
        parts += [f"the {workers} workers of {method}"] * (workers > 1)
        raise InputError(f"{line.place}: batch_size {batch} does not divide by {' x '.join(parts)}")
    if micro and micro > (share := batch // line.ranks):
        raise InputError(
            f"{line.place}: micro_batch {micro} is more than a rank's share of the batch, {share}"
        )
    if micro and micro % workers:
        raise InputError(
            f"{line.place}: micro_batch {micro} does not divide by the workers of {method}"
        )


def _check_steps(line: Line, settings: dict[str, Any], steps: dict[float, int]) -> None:
    shortest, warmup = min(steps), settings["warmup_steps"]
    if not steps[shortest]:
        raise InputError(
            f"{line.place}.horizons: horizon {shortest:g} is less than one batch of tokens"
        )
    for shorter, longer in itertools.pairwise(steps):
        if steps[shorter] == steps[longer]:
            raise InputError(
                f"{line.place}.horizons: {shorter:g} and {longer:g} both come to "
                f"{steps[longer]} steps. Keep one."
            )
    last = WsdSchedule(steps[shortest], warmup, settings["decay_percent"]).undecayed_steps
    cause = f"is longer than the first fork: horizon {shortest:g} starts to decay after step {last}"
    if settings["schedule"] == "cosine":
        last = steps[shortest] - 1
        cause = f"leaves horizon {shortest:g} no time to decay, with a total"
    if warmup > last:
        key = "warmup_steps" if "model" in line.names else "schedule.warmup_steps"
        raise InputError(
            f"{line.place}.{key}: a warm-up of {warmup} steps {cause} of {steps[shortest]}. "
            "Shorten the warm-up or drop that horizon."
        )


def check_line(study: HorizonStudy, line: Line) -> list[tuple[int, int]]:
    """Returns the tokens and the context of each size's longest run."""
    longest, sizes = [], {}
    for settings in map(line.settings, line.configs):
        sizes[tuple(settings[name] for name in SIZES + TIMING)] = settings
    for settings in sizes.values():
        _check_batch(line, settings["batch_size"], settings["micro_batch"])
        parameters = _model(study, line, settings)[1]
        batch_tokens = settings["batch_size"] * settings["context"]
        steps = {h: steps_for(h, parameters, batch_tokens) for h in line.horizons}
        _check_steps(line, settings, steps)
        longest.append((max(steps.values()) * batch_tokens, settings["context"]))
    return longest


def trunk_recipe(
    code: OwnCode, line: Line, config: tuple[Any, ...], data: DataRecipe, device: Device
) -> PretrainRecipe:
    """With a seed and a horizon yet to be put in."""
    study, settings = code.study, line.settings(config)
    (model, parameters), warmup = _model(study, line, settings), settings["warmup_steps"]
    functions, trainer = code.functions(settings, line.place), code.trainer(settings)
    if trainer and functions:
        raise InputError(f'{line.place}: a "trainer" brings its own {min(functions)}: name none')
    if (functions or trainer) and (method := line.names["method"]) != "sync":
        raise InputError(f"{line.place}: {method} needs our own model, optimizer, loss and trainer")
    # What a user's function has no use for stays out of the identity.
    used = functions["optimizer"].arguments if "optimizer" in functions else Optimizer.model_fields
    optimizer = {k: settings[k] for k in Optimizer.model_fields if k in used or k in ("lr", "clip")}
    schedule: Wsd | Cosine = Wsd(warmup_steps=warmup, decay_percent=settings["decay_percent"])
    if settings["schedule"] == "cosine":
        final = settings["final_percent"]
        schedule = Cosine(kind="cosine", warmup_steps=warmup, final_percent=final)
    return PretrainRecipe(
        data=data,
        model=model,
        vocab_size=study.vocab_size,
        parameters=parameters,
        method=line.names["method"],
        optimizer=Optimizer(**optimizer),
        schedule=schedule,
        horizon=0.0,
        seed=0,
        micro_batch=settings["micro_batch"] or settings["batch_size"] // line.ranks,
        world_size=line.ranks,
        device=device,
        # A CPU is deterministic anyway, so there the switch must not split the cache.
        deterministic=study.deterministic or device == "cpu",
        compile=study.compile,
        evaluation_tokens=study.evaluation_tokens,
        functions=functions,
        trainer=trainer,
        # The chunked loss needs our own head, and an own loss needs the whole logits.
        loss="nll" if functions.keys() - {"optimizer"} else settings["loss"],
        **{name: settings[name] for name in ("batch_size", "loss_chunk", "precision")},
    )
