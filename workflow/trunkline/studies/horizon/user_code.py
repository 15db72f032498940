"""From a sweep's settings to its user's functions or trainer, and to the snapshot that jobs run.

A study may replace the model or a part of it, the optimizer or the loss with a function, or all of
training with a command. `UserCode` reads that code once, and gives a recipe the code's digest with
the settings and options that it takes. A setting that a function does not take is not passed to it.
"""

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.files import expand
from trunkline.inputs.known import key_of
from trunkline.plan.context import Context
from trunkline.plan.counts import Question, counted
from trunkline.plan.functions import (
    ModelCode,
    UserFunction,
    read_function,
    snapshot_of,
    taken_arguments,
)
from trunkline.plan.trainers import UserTrainer, read_trainer
from trunkline.spec.base import unknown_key
from trunkline.spec.files import Snapshot
from trunkline.spec.functions import BUILT_IN, LLAMA_PARTS, MODEL_PARTS, OPTION
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import Counts, Function, HubSource, TrainerCommand
from trunkline.spec.settings import MODEL_OPTIONS, MODEL_SIZES
from trunkline.studies.horizon.lines import Setup
from trunkline.studies.horizon.used_settings import ignored_by
from trunkline.sweep.lines import Values

# What each kind of function gets by position.
POSITIONAL: dict[str, tuple[str, ...]] = {
    "model": (),
    "optimizer": ("the model",),
    "loss": ("the logits", "the targets"),
}
POSITIONAL |= dict.fromkeys(LLAMA_PARTS, ())
# The settings that each can ask for by name. More here would change the identity of a function
# that takes **kwargs.
OFFERED = {
    "model": ("vocab_size", *MODEL_SIZES),
    "optimizer": ("lr", "beta1", "beta2", "eps", "weight_decay"),
    "loss": (),
    **dict.fromkeys(LLAMA_PARTS, tuple(MODEL_SIZES)),
}
# The options of our Llama that lie within a part. A user's part has to take those that are set.
WITHIN = {"mlp": ("activation",), "attention": ("kv_heads", "qk_norm")}
# What the function of `metrics` can ask for by name, and gets anew at each call.
OF_A_STEP = ("step", "tokens", "previous")


def options_of(settings: Values) -> dict[str, Any]:
    """Pick the user's options out of a line's settings, under the user's names."""
    return {k.removeprefix(OPTION): v for k, v in settings.items() if k.startswith(OPTION)}


def model_options(settings: Values) -> dict[str, Any]:
    """Pick the options of our Llama that are not at their defaults. Only those enter recipes."""
    ignored = ignored_by(settings)
    options = {
        option.key: settings[option.name]
        for option in MODEL_OPTIONS
        if settings[option.name] != option.default and option.name not in ignored
    }
    if options.get("kv_heads") == settings["heads"]:
        options.pop("kv_heads", None)
    if options.get("window", 0) >= settings["context"]:
        del options["window"]
    return options


def _averages(tree: ast.Module) -> bool:
    """Say whether code names a schedule-free optimizer, or defines one with `step` and `eval`."""
    for node in ast.walk(tree):
        words = [getattr(node, field, None) for field in ("id", "attr", "module", "name")]
        is_named = not isinstance(node, ast.FunctionDef)
        if is_named and any("schedulefree" in str(word).lower() for word in words):
            return True
        if isinstance(node, ast.ClassDef):
            methods = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
            if {"step", "train", "eval"} <= methods:
                return True
    return False


def _arguments(part: str, signature: ast.arguments, settings: Values, place: str) -> dict[str, Any]:
    """Select the settings and options that a function takes, with their values."""
    offered = {name: settings[name] for name in OFFERED[part] if settings[name] is not None}
    own = {
        k: v
        for k, v in model_options(settings).items()
        if part == "model" or k in WITHIN.get(part, ())
    }
    offered |= own | options_of(settings) | ({"layer": 0} if part in WITHIN else {})
    if part == "attention":
        # For one that does without `attend`.
        offered |= {key: settings[key] for key in ("window", "rope_base") if settings[key]}
    arguments = taken_arguments(signature, POSITIONAL[part], offered, place)
    for key in sorted(own.keys() - arguments.keys()):
        raise InputError(f'{place} takes no "{key}", which would then change nothing')
    return arguments


class UserCode:
    """A sweep's functions and trainer. Each file is read once, however many rounds there are."""

    def __init__(self, context: Context, setup: Setup) -> None:
        self.context, self.setup, self.study = context, setup, setup.study
        study, self.place = setup.study, context.place(setup.entry.keys)
        self._sources = expand(study.sources or [], f"{self.place}.sources", empty=True)
        self._functions: dict[str, UserFunction] = {}
        self._snapshots: dict[tuple[str, ...], Snapshot] = {}
        self.warnings: dict[str, None] = {}

    @functools.cached_property
    def _hub_models(self) -> list[HubSource]:
        own = self.study.trainer.hub_models if self.study.trainer else None
        place = f"{self.place}{'.trainer' if own else ''}.hub_models"
        return self.context.pins.pin_models({*(self.study.hub_models or ()), *(own or ())}, place)

    def functions(self, settings: Values, place: str) -> dict[str, Function]:
        """Read the user's functions that these settings name, by the part that each replaces."""
        found = {}
        for part, (setting, built_in) in BUILT_IN.items():
            name = settings[setting]
            if name in built_in:
                continue
            if name not in self._functions:
                found_in = self._sources, self.study.ignored, place
                self._functions[name] = read_function(self.context, name, *found_in)
            function = self._functions[name]
            arguments = _arguments(part, function.signature, settings, f'{place}: "{name}"')
            found[part] = Function(
                name=name, sha256=function.sha256, arguments=arguments, hub_models=self._hub_models
            )
        return found

    def counts(self, settings: Values, place: str, llama: PretrainModel | None = None) -> Counts:
        """Count the user's model that these settings name, or this Llama with their parts."""
        found = {k: v for k, v in self.functions(settings, place).items() if k in MODEL_PARTS}
        snapshot = self.snapshot(tuple(function.name for function in found.values()))
        assert snapshot
        sizes = {key: settings[key] for key in ("context", "vocab_size")}
        question = Question(**sizes, functions=found, llama=llama)
        return counted(self.context, question, snapshot.path, place).counts

    def users_counts(self, settings: Values, place: str) -> Counts:
        """Count a user's model. Where it cannot be built, the store may have noted its size."""
        function = self.functions(settings, place)["model"]

        def note(find: Callable[[], int]) -> int:
            return self.context.known.lasting(key_of("parameters", function.identity), find)

        try:
            counts = self.counts(settings, place)
        except InputError as error:
            cause = str(error).removeprefix(f"{place}: ")
            if note(int):
                return Counts(parameters=note(int), failure=cause)
            raise InputError(
                f'{place}: "{function.name}" cannot be built here to be counted ({cause}), '
                'so give the model\'s "parameters"'
            ) from None
        return counts

    @functools.cached_property
    def metrics(self) -> tuple[Function, Snapshot] | None:
        """The function of `metrics`, with a snapshot apart from that of the code that trains."""
        name, place = self.study.metrics, f"{self.place}.metrics"
        if name is None:
            return None
        read = read_function(self.context, name, (), self.study.ignored, place)
        first = ("the model", "the optimizer")
        taken_arguments(read.signature, first, dict.fromkeys(OF_A_STEP), f'{place}: "{name}"')
        snapshot = snapshot_of([read.code], place, [], self.study.ignored or [])
        return Function(name=name, sha256=read.sha256, arguments={}), snapshot

    def is_schedule_free(self, functions: Mapping[str, Function]) -> bool:
        """Say whether a user's optimizer seems to be one that gives an average of its weights."""
        if "optimizer" not in functions:
            return False
        name = functions["optimizer"].name
        files = self._functions[name].code.files.values()
        trees = (file.tree for file in files if file.path.suffix == ".py")
        return self.context.once(("averages", name), lambda: any(map(_averages, trees)))

    def check_options(self, named: set[str], taken: set[str]) -> None:
        """Refuse an option that nothing takes, which would train the same run over and over."""
        unused = named - taken
        if not unused:
            return
        name = min(unused)
        signatures = [function.signature for function in self._functions.values()]
        known = [argument.arg for s in signatures for argument in (*s.args, *s.kwonlyargs)]
        hint = unknown_key(name, known) if signatures else "The study names none."
        raise InputError(f'{self.place}: no function takes the option "{name}": {hint}')

    @functools.cached_property
    def _trainer(self) -> UserTrainer | None:
        study = self.study
        if study.trainer is None:
            return None
        listed = study.sources or [], study.ignored or []
        return read_trainer(self.context, study.trainer, *listed, self._hub_models, self.place)

    def trainer(self, settings: Values) -> TrainerCommand | None:
        """Give the user's trainer with the options of these settings, if the study has one."""
        if self._trainer is None:
            return None
        return self._trainer.command.model_copy(update={"options": options_of(settings)})

    def snapshot(self, names: tuple[str, ...]) -> Snapshot | None:
        """Copy the code that jobs run: that of the trainer, or else of these functions."""
        if not (names or self._trainer):
            return None
        if names not in self._snapshots:
            self._snapshots[names] = self._take_snapshot(names)
        return self._snapshots[names]

    def _take_snapshot(self, names: tuple[str, ...]) -> Snapshot:
        if self._trainer:
            return self._trainer.snapshot()
        codes, study = [self._functions[name].code for name in names], self.study
        return snapshot_of(codes, self.place, study.sources or [], study.ignored or [])

    def model_code(self, functions: list[Function]) -> ModelCode:
        """Give the code that builds the model of these functions again."""
        codes = [self._functions[function.name].code for function in functions]
        return ModelCode(codes, self.study.ignored or [])
