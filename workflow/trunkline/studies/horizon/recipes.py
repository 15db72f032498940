"""From a line's settings to its recipes, refusing those that cannot be trained as written."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from trunkline.base import steering
from trunkline.base.errors import InputError
from trunkline.spec.base import Device, Spec
from trunkline.spec.load import validate
from trunkline.spec.methods import Method
from trunkline.spec.parts import OptimizerSettings, PretrainModel
from trunkline.spec.recipes import DataRecipe, Function, Mix, PretrainRecipe, UserSizes
from trunkline.spec.schedule import WsdSchedule, steps_for
from trunkline.spec.settings import MODEL_SIZES, settings_of
from trunkline.spec.steps import most_samples, stretches_of
from trunkline.studies.horizon.lines import SCHEDULES, Config, Line, Values
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.horizon.user_code import UserCode, model_options

# Settings that have a bearing on whether a recipe can be trained at all.
CHECKED = (
    *(setting.name for setting in settings_of("model")),
    *("batch_size", "micro_batch", "schedule", "warmup_steps", "decay_percent"),
)
PER_PARAMETER = "horizons are tokens per parameter"


class Reading(NamedTuple):
    """The most that one run reads of one corpus."""

    corpus: str
    samples: int
    context: int
    horizon: float


class LineData(NamedTuple):
    """What a line's recipes read, and in their decays if that is something else."""

    mix: DataRecipe | Mix
    decay_mix: DataRecipe | Mix | None


def _model(
    study: HorizonStudy, line: Line, settings: Values
) -> tuple[PretrainModel | UserSizes, int]:
    """A recipe's model and its parameters, which planning must count without running anything."""
    sizes = {name: settings[name] for name in MODEL_SIZES if settings[name] is not None}
    shape = sizes | model_options(settings)
    if settings["model_function"] == "llama" and not study.trainer:
        place = line.place if "model" in line.names else f"{line.place}.model"
        model = validate(PretrainModel, shape, place)
        return model, model.parameters(line.vocab_size)
    parameters = settings["parameters"]
    if parameters is None:
        if len(sizes) < len(MODEL_SIZES):
            raise InputError(
                f"{line.place}: {'fits need its size' if line.in_tokens else PER_PARAMETER}, "
                'so give the model\'s "parameters"'
            )
        parameters = PretrainModel.model_construct(**shape).parameters(line.vocab_size)
    context = shape.pop("context")
    return UserSizes(context=context, sizes=shape), parameters


def _check_batch(line: Line, batch: int, micro: int | None) -> None:
    method = line.names["method"]
    workers = Method.named(method).workers
    if batch % (line.ranks * workers):
        divisors = []
        if line.ranks > 1:
            divisors.append(f"{line.ranks} ranks")
        if workers > 1:
            divisors.append(f"the {workers} workers of {method}")
        raise InputError(
            f"{line.place}: batch_size {batch} does not divide by {' x '.join(divisors)}"
        )
    if micro is None:
        return
    share = batch // line.ranks
    if micro > share:
        raise InputError(
            f"{line.place}: micro_batch {micro} is more than a rank's share of the batch, {share}"
        )
    if micro % workers:
        raise InputError(
            f"{line.place}: micro_batch {micro} does not divide by the workers of {method}"
        )


def _check_steps(line: Line, settings: Values, steps: dict[float, int]) -> None:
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


def _readings(line: Line, settings: Values, steps: dict[float, int]) -> Iterator[Reading]:
    for horizon, count in steps.items():
        rates = WsdSchedule(count, settings["warmup_steps"], settings["decay_percent"])
        stretches = stretches_of(rates, line.weights, line.decay_weights)
        for corpus, samples in most_samples(stretches, settings["batch_size"]).items():
            yield Reading(corpus, samples, settings["context"], horizon)


def check_line(study: HorizonStudy, line: Line) -> list[Reading]:
    """Refuse a line that cannot be trained, and return what its runs read of each corpus."""
    distinct = {}
    for settings in map(line.settings, line.configs):
        distinct[tuple(settings[name] for name in CHECKED)] = settings
    readings: list[Reading] = []
    for settings in distinct.values():
        _check_batch(line, settings["batch_size"], settings["micro_batch"])
        _, parameters = _model(study, line, settings)
        batch_tokens = settings["batch_size"] * settings["context"]
        unit = 1 if line.in_tokens else parameters
        steps = {horizon: steps_for(horizon, unit, batch_tokens) for horizon in line.horizons}
        _check_steps(line, settings, steps)
        readings += _readings(line, settings, steps)
    return readings


def _optimizer(settings: Values, function: Function | None) -> OptimizerSettings:
    values = {setting.key: settings[setting.name] for setting in settings_of("optimizer")}
    del values["function"]
    if function:
        # What a user's function has no use for stays out of the identity.
        used = {"lr", "clip", *function.arguments}
        values = {key: value for key, value in values.items() if key in used}
    return OptimizerSettings(**values)


def _schedule(settings: Values) -> Spec:
    kind = SCHEDULES[settings["schedule"]]
    values = {setting.key: settings[setting.name] for setting in settings_of("schedule")}
    if not settings["decay_percent"]:
        # A decay without steps has no shape.
        del values["decay_shape"]
    return kind(**{key: value for key, value in values.items() if key in kind.model_fields})


def trunk_recipe(
    code: UserCode, line: Line, config: Config, data: LineData, device: Device
) -> PretrainRecipe:
    """The recipe of a line's configuration, with a seed and a horizon yet to be put in."""
    study, settings, method = code.study, line.settings(config), line.names["method"]
    model, parameters = _model(study, line, settings)
    functions = code.functions(settings | {"vocab_size": line.vocab_size}, line.place)
    trainer = code.trainer(settings)
    if trainer and functions:
        raise InputError(f'{line.place}: a "trainer" brings its own {min(functions)}: name none')
    if (functions or trainer) and method != "sync":
        raise InputError(f"{line.place}: {method} needs our own model, optimizer, loss and trainer")
    fields = {setting.key: settings[setting.name] for setting in settings_of("run")}
    if fields["micro_batch"] is None:
        fields["micro_batch"] = fields["batch_size"] // line.ranks
    if "model" in functions or "loss" in functions:
        # The chunked loss needs our own head, and a user's loss needs the whole logits.
        fields["loss"] = "nll"
    fields["schedule"] = _schedule(settings)
    return PretrainRecipe(
        data=data.mix,
        decay_data=data.decay_mix if settings["decay_percent"] else None,
        model=model,
        vocab_size=line.vocab_size,
        parameters=parameters,
        method=method,
        optimizer=_optimizer(settings, functions.get("optimizer")),
        horizon=0.0,
        seed=0,
        world_size=line.ranks,
        device=device,
        # A CPU is deterministic anyway, so there the switch must not split the cache.
        deterministic=study.deterministic or device == "cpu",
        compile=study.compile,
        evaluation_tokens=study.evaluation_tokens,
        functions=functions,
        trainer=trainer,
        variables=steering.inherited(steering.for_a_loss(device)),
        **fields,
    )
