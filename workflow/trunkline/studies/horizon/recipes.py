"""From a line's settings to its recipes, refusing those that cannot be trained as written."""

import contextlib
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from trunkline.base import steering
from trunkline.base.errors import InputError
from trunkline.plan.utilization import training_flops
from trunkline.spec.base import Device, Spec
from trunkline.spec.load import validate
from trunkline.spec.methods import Method
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import DataRecipe, Mix, PretrainRecipe, UserSizes
from trunkline.spec.schedule import WsdSchedule, steps_for
from trunkline.spec.settings import MODEL_OPTIONS, MODEL_SIZES, settings_of
from trunkline.spec.steps import most_samples, stretches_of
from trunkline.studies.horizon.lines import Config, Line, Values
from trunkline.studies.horizon.optimizer_recipe import optimizer_recipe
from trunkline.studies.horizon.used_settings import SCHEDULES, ignored_by
from trunkline.studies.horizon.user_code import UserCode, model_options, options_of

# Settings that have a bearing on whether a recipe can be trained at all.
CHECKED = (
    *(setting.name for setting in settings_of("model")),
    *("batch_size", "micro_batch", "schedule", "warmup_steps", "decay_percent"),
)
OF_THE_MODEL = {"parameters", *(setting.name for setting in settings_of("model"))}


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


def _llama(line: Line, shape: Values) -> PretrainModel:
    place = line.place if "model" in line.names else f"{line.place}.model"
    return validate(PretrainModel, shape, place)


def _users_parameters(code: UserCode, line: Line, settings: Values, shape: Values) -> int:
    """The count of a user's model: as it is given, as it is built, or as a Llama of its sizes."""
    if settings["parameters"] is not None:
        return int(settings["parameters"])
    has_every_size = all(name in shape for name in MODEL_SIZES)
    if not code.study.trainer:
        try:
            return code.parameters(settings | {"vocab_size": line.vocab_size}, line.place)
        except InputError:
            if not has_every_size:
                raise
    if not has_every_size:
        cause = "fits need its size" if line.unit == "tokens" else f"horizons are {line.unit}"
        raise InputError(f'{line.place}: {cause}, so give the model\'s "parameters"')
    return PretrainModel.model_construct(**shape).parameters(line.vocab_size)


def _model(code: UserCode, line: Line, settings: Values) -> tuple[PretrainModel | UserSizes, int]:
    """A recipe's model, and its number of parameters."""
    sizes = {name: settings[name] for name in MODEL_SIZES if settings[name] is not None}
    shape = sizes | model_options(settings)
    if settings["model_function"] == "llama" and not code.study.trainer:
        model = _llama(line, shape)
        return model, model.parameters(line.vocab_size)
    parameters = _users_parameters(code, line, settings, shape)
    context = shape.pop("context")
    return UserSizes(context=context, sizes=shape), parameters


def tokens_per_horizon(code: UserCode, line: Line, settings: Values) -> Fraction | int:
    """The tokens that a horizon of 1 stands for.

    Per parameter, those are the parameters of the plain model, which is the one without its
    architecture's changes and without any option. So no change buys tokens by adding weights.
    """
    if line.unit == "tokens":
        return 1
    if line.unit == "flops":
        return Fraction(1, training_flops(*_model(code, line, settings), line.vocab_size))
    replaced = {name: value for name, value in line.plain.items() if name in OF_THE_MODEL}
    plain = settings | replaced | {option.name: option.default for option in MODEL_OPTIONS}
    return _model(code, line, plain)[1]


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


def _checked(code: UserCode, line: Line, settings: Values) -> list[Reading]:
    """Refuse settings that cannot be trained, and return what their runs read of each corpus."""
    _check_batch(line, settings["batch_size"], settings["micro_batch"])
    _model(code, line, settings)
    batch_tokens = settings["batch_size"] * settings["context"]
    unit = tokens_per_horizon(code, line, settings)
    steps = {horizon: steps_for(horizon, unit, batch_tokens) for horizon in line.horizons}
    _check_steps(line, settings, steps)
    return list(_readings(line, settings, steps))


def can_train(code: UserCode, line: Line, config: Config) -> bool:
    """Whether a configuration from beyond the grid can be trained at all of a line's horizons."""
    try:
        _checked(code, line, line.settings(config))
    except InputError:
        return False
    return True


def check_line(code: UserCode, line: Line) -> list[Reading]:
    """Refuse a line that cannot be trained, and return what its runs may read of each corpus."""
    distinct = {}
    for settings in map(line.settings, line.configs):
        # A user's options can change the size of their model.
        options = options_of(settings).items() if settings["model_function"] != "llama" else ()
        distinct[(*(settings[name] for name in CHECKED), *options)] = settings
    readings: list[Reading] = []
    for settings in distinct.values():
        readings += _checked(code, line, settings)
        readings += _readings_beyond(code, line, settings)
    return readings


def _readings_beyond(code: UserCode, line: Line, settings: Values) -> Iterator[Reading]:
    """What runs outside the grid may read. Data is prepared once, and has to serve those too."""
    extended = [name for name in ("batch_size", "decay_percent") if name in line.lattices]
    if not extended:
        return
    least = {
        name: line.lattices[name][0]
        for name in ("warmup_steps", "micro_batch")
        if name in line.lattices
    }
    for values in itertools.product(*(line.lattices[name] for name in extended)):
        with contextlib.suppress(InputError):
            yield from _checked(
                code, line, settings | least | dict(zip(extended, values, strict=True))
            )


def _schedule(settings: Values) -> Spec:
    kind = SCHEDULES[settings["schedule"]]
    values = {setting.key: settings[setting.name] for setting in settings_of("schedule")}
    if "decay_shape" in ignored_by(settings):
        del values["decay_shape"]
    return kind(**{key: value for key, value in values.items() if key in kind.model_fields})


def trunk_recipe(
    code: UserCode, line: Line, config: Config, data: LineData, device: Device
) -> PretrainRecipe:
    """The recipe of a line's configuration, with a seed and a horizon yet to be put in."""
    study, settings, method = code.study, line.settings(config), line.names["method"]
    model, parameters = _model(code, line, settings)
    functions = code.functions(settings | {"vocab_size": line.vocab_size}, line.place)
    trainer = code.trainer(settings)
    if trainer and functions:
        raise InputError(f'{line.place}: a "trainer" brings its own {min(functions)}: name none')
    optimizer = optimizer_recipe(code.context, settings, functions, bool(trainer), line.place)
    if trainer and settings["z_loss"]:
        raise InputError(f'{line.place}: a "trainer" brings its own loss: remove "z_loss"')
    if optimizer.name != "adamw" and method != "sync":
        raise InputError(
            f"{line.place}: {method} needs adamw, and cannot train with {optimizer.name}"
        )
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
        optimizer=optimizer,
        evaluates_average=code.is_schedule_free(functions),
        horizon=0.0,
        seed=0,
        world_size=line.ranks,
        device=device,
        # A CPU is deterministic anyway, so there the switch must not split the cache.
        deterministic=study.deterministic or device == "cpu",
        compile=bool(study.compile),
        evaluation_tokens=study.evaluation_tokens,
        functions=functions,
        trainer=trainer,
        variables=code.context.inherited(steering.for_a_loss),
        **fields,
    )
