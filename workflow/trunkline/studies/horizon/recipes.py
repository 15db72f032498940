"""From a line's settings to its recipes, refusing those that cannot be trained as written.

`check_line` checks a line's batches, steps and warm-up at all its horizons, and returns how much
its runs may read of each corpus, from which the data is planned. `trunk_recipe` then builds one
configuration's recipe, to which each run adds its seed and its horizon.
"""

import contextlib
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from trunkline.base import steering
from trunkline.base.errors import InputError
from trunkline.plan.architecture import architecture
from trunkline.plan.optimizers import built_in_optimizer
from trunkline.spec.base import Device, Spec
from trunkline.spec.functions import LLAMA_PARTS
from trunkline.spec.methods import Method
from trunkline.spec.optimizers import OF_MATRICES, OPTIMIZERS
from trunkline.spec.parts import SweepOptimizer
from trunkline.spec.recipes import DataRecipe, Function, Mix, PretrainRecipe
from trunkline.spec.schedule import WsdSchedule, steps_for
from trunkline.spec.settings import MODEL_OPTIONS, settings_of
from trunkline.spec.steps import most_samples, stretches_of
from trunkline.studies.horizon.lines import PretrainLine
from trunkline.studies.horizon.models import planned_model
from trunkline.studies.horizon.spec import CONFIG
from trunkline.studies.horizon.used_settings import SCHEDULES, ignored_by
from trunkline.studies.horizon.user_code import UserCode, options_of
from trunkline.sweep.lines import Config, Values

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
    # It reads up to so many more, by the share that a search gives this corpus.
    searched: int = 0


class LineData(NamedTuple):
    """What a line's recipes read, and in their decays if that is something else."""

    mix: DataRecipe | Mix
    decay_mix: DataRecipe | Mix | None
    # Whether two of those corpora have a file in common.
    shares_a_file: bool


def tokens_per_horizon(code: UserCode, line: PretrainLine, settings: Values) -> Fraction | int:
    """Count the tokens that a horizon of 1 stands for.

    Per parameter, those are the parameters of the plain model, which is the one without its
    architecture's changes and without any option. So no change buys tokens by adding weights.
    """
    if line.unit == "tokens":
        return 1
    if line.unit == "flops":
        return Fraction(
            1, architecture(*planned_model(code, line, settings), line.vocab_size).charged_flops
        )
    replaced = {k: v for k, v in line.plain.items() if k in OF_THE_MODEL or k.startswith(CONFIG)}
    plain = settings | replaced | {option.name: option.default for option in MODEL_OPTIONS}
    return planned_model(code, line, plain | dict.fromkeys(LLAMA_PARTS, "llama")).parameters


def _check_batch(line: PretrainLine, batch: int, micro: int | None) -> None:
    method = line.parts["method"]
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


def _check_steps(line: PretrainLine, settings: Values, steps: dict[float, int]) -> None:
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
        key = "warmup_steps" if "model" in line.parts else "schedule.warmup_steps"
        raise InputError(
            f"{line.place}.{key}: a warm-up of {warmup} steps {cause} of {steps[shortest]}. "
            "Shorten the warm-up or drop that horizon."
        )


def _readings(line: PretrainLine, settings: Values, steps: dict[float, int]) -> Iterator[Reading]:
    for horizon, count in steps.items():
        rates = WsdSchedule(count, settings["warmup_steps"], settings["decay_percent"])
        stretches = stretches_of(rates, line.weights, line.decay_weights)
        batch, context = settings["batch_size"], settings["context"]
        searched = stretches.pop().steps * batch if line.searched else 0
        given = most_samples(stretches, batch)
        for corpus in line.setup.study.named_corpora if line.searched else given:
            yield Reading(corpus, given.get(corpus, 0), context, horizon, searched)


def _checked(code: UserCode, line: PretrainLine, settings: Values) -> list[Reading]:
    """Refuse settings that cannot be trained, and return what their runs read of each corpus."""
    _check_batch(line, settings["batch_size"], settings["micro_batch"])
    planned_model(code, line, settings)
    batch_tokens = settings["batch_size"] * settings["context"]
    unit = tokens_per_horizon(code, line, settings)
    steps = {horizon: steps_for(horizon, unit, batch_tokens) for horizon in line.horizons}
    _check_steps(line, settings, steps)
    return list(_readings(line, settings, steps))


def can_train(code: UserCode, line: PretrainLine, config: Config) -> bool:
    """Say whether a configuration beyond the grid can be trained at all of a line's horizons."""
    try:
        _checked(code, line, line.settings(config))
    except InputError:
        return False
    return True


def check_line(code: UserCode, line: PretrainLine) -> list[Reading]:
    """Refuse a line that cannot be trained, and return what its runs may read of each corpus."""
    distinct = {}
    for settings in map(line.settings, line.configs):
        # A user's options can change the size of their model.
        is_ours = all(settings[key] == "llama" for key in ("model_function", *LLAMA_PARTS))
        options = () if is_ours else options_of(settings).items()
        distinct[(*(settings[name] for name in CHECKED), *options)] = settings
    readings: list[Reading] = []
    for settings in distinct.values():
        readings += _checked(code, line, settings)
        readings += _readings_beyond(code, line, settings)
    return readings


def _readings_beyond(code: UserCode, line: PretrainLine, settings: Values) -> Iterator[Reading]:
    """List what runs outside the grid may read, since data is prepared once for all runs."""
    lattices = line.beyond
    extended = [name for name in ("batch_size", "decay_percent") if name in lattices]
    if not extended:
        return
    least = {
        name: lattices[name][0] for name in ("warmup_steps", "micro_batch") if name in lattices
    }
    for values in itertools.product(*(lattices[name] for name in extended)):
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


def _optimizer(
    code: UserCode, settings: Values, functions: dict[str, Function], place: str
) -> SweepOptimizer:
    """Make a recipe's optimizer, and refuse one that cannot train this model or schedule."""
    name, has_trainer = settings["optimizer_function"], bool(code.study.trainer)
    known = OPTIMIZERS.get(name)
    if has_trainer and name != "adamw":
        raise InputError(f'{place}: a "trainer" brings its own optimizer: do not name {name}')
    if settings["parametrization"] == "mup" and known and not known.has_mup:
        raise InputError(f"{place}: the rules of mup are not known for {name}")
    if known and known.averages and settings["schedule"] != "wsd":
        raise InputError(
            f"{place}: {name} trains at a constant rate, so it takes no cosine schedule"
        )
    if known:
        return built_in_optimizer(code.context, name, settings, place)
    used = {"lr", "clip", *functions["optimizer"].arguments} - ignored_by(settings)
    return SweepOptimizer(
        **{s.key: settings[s.name] for s in settings_of("optimizer") if s.name in used}
    )


def _check_memory_savers(line: PretrainLine, settings: Values, is_sharded: bool) -> None:
    """Refuse FSDP2, checkpointing and `metrics` beside what they do not work with."""
    study, method, optimizer = (
        line.setup.study,
        line.parts["method"],
        settings["optimizer_function"],
    )
    others = {'a "trainer"': study.trainer, method: method != "sync"}
    of_layers = others | {"a whole model of your own": settings["model_function"] != "llama"}
    of_shards = {optimizer: optimizer != "adamw", '"compile"': study.compile}
    for key, is_used, clashes in (
        ("parallel: fsdp2", is_sharded, of_layers | of_shards | {'"metrics"': study.metrics}),
        ("gradient_checkpointing", study.gradient_checkpointing, of_layers),
        ("metrics", study.metrics, others),
    ):
        for name in (name for name, is_there in clashes.items() if is_used and is_there):
            raise InputError(f'{line.place}: "{key}" cannot be used with {name}')


def trunk_recipe(
    code: UserCode, line: PretrainLine, config: Config, data: LineData, device: Device
) -> PretrainRecipe:
    """Make the recipe of a line's configuration, with a seed and a horizon yet to be put in."""
    study, settings, method = code.study, line.settings(config), line.parts["method"]
    model, parameters, counts = planned_model(code, line, settings)
    functions = code.functions(settings | {"vocab_size": line.vocab_size}, line.place)
    trainer = code.trainer(settings)
    if trainer and functions:
        raise InputError(f'{line.place}: a "trainer" brings its own {min(functions)}: name none')
    optimizer = _optimizer(code, settings, functions, line.place)
    if trainer and settings["z_loss"]:
        raise InputError(f'{line.place}: a "trainer" brings its own loss: remove "z_loss"')
    if optimizer.name != "adamw" and method != "sync":
        raise InputError(
            f"{line.place}: {method} needs adamw, and cannot train with {optimizer.name}"
        )
    if (functions or trainer or counts) and method != "sync":
        raise InputError(f"{line.place}: {method} needs our own model, optimizer, loss and trainer")
    fields = {setting.key: settings[setting.name] for setting in settings_of("run")}
    if fields["micro_batch"] is None:
        fields["micro_batch"] = fields["batch_size"] // line.ranks
    if "model" in functions or "loss" in functions:
        # The chunked loss needs our own head, and a user's loss needs the whole logits.
        fields["loss"] = "nll"
    fields["schedule"] = _schedule(settings)
    is_sharded = study.parallel == "fsdp2" and line.ranks > 1
    _check_memory_savers(line, settings, is_sharded)
    if getattr(model, "document_mask", False) and not data.mix.tokenizer:
        raise InputError(f'{line.place}: "document_mask" needs text, to know where a document ends')
    # Up to 9574aa8 such a model of a user's was trained otherwise.
    has_changed = optimizer.name in OF_MATRICES or settings["precision"] == "bf16"
    has_experts = counts and (counts.has_auxiliary_loss or (counts.has_stacks and has_changed))
    return PretrainRecipe(
        counts=counts,
        trains_experts=bool(has_experts and "model" in functions),
        parallel="fsdp2" if is_sharded else "ddp",
        gradient_checkpointing=study.gradient_checkpointing,
        data=data.mix,
        decay_data=data.decay_mix if settings["decay_percent"] else None,
        model=model,
        vocab_size=line.vocab_size,
        parameters=parameters,
        method=method,
        optimizer=optimizer,
        holds_out_shared_text=data.shares_a_file,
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
