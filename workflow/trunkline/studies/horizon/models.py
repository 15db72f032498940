"""From a line's settings to the model in its recipes, with the counts that its horizons rest on.

The model is our Llama, one of Transformers' with random weights or with those of a start, or a
user's. An option that the chosen one would not heed is refused.
"""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.plan.counts import Question, counted
from trunkline.spec.combinations import model_sizes
from trunkline.spec.functions import LLAMA_PARTS
from trunkline.spec.load import validate
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import Counts, RunSource, TransformersModel, UserSizes
from trunkline.spec.settings import MODEL_SIZES
from trunkline.spec.sources import FolderName, HubName, WinnerName
from trunkline.studies.horizon.lines import LineStart, PretrainLine
from trunkline.studies.horizon.spec import CONFIG, START, STARTS
from trunkline.studies.horizon.user_code import UserCode, model_options
from trunkline.sweep.lines import Values
from trunkline.sweep.starts import Starts


class PlannedModel(NamedTuple):
    model: PretrainModel | UserSizes | TransformersModel
    parameters: int
    counts: Counts | None = None


def _place(line: PretrainLine) -> str:
    return line.place if "model" in line.parts else f"{line.place}.model"


def _start(line: PretrainLine, starts: Starts) -> LineStart:
    key, fields = json.loads(line.fixed[START])
    name, models, place = STARTS[key].model_validate(fields), starts.context.models, _place(line)
    if isinstance(name, HubName | FolderName):
        weights, tokenizer = models.resolve(name, place)
        words = "@".join(filter(None, fields.values()))
        return LineStart(words, weights, tokenizer, models.config(weights))
    assert isinstance(name, WinnerName)
    parent = starts.of_entry(name, line.setup.entry, place)
    if parent.handover.tokenizer is None:
        raise InputError(f'{place}: a script makes that model. Export it, and name its "folder".')
    words = name.model_copy(update={"winner": [parent.name]} if parent.name else {}).words
    first = RunSource(run=parent.runs[min(parent.runs)].identity)
    return LineStart(words, first, parent.handover.tokenizer, parent.handover.config, parent)


def with_its_start(line: PretrainLine, starts: Starts) -> PretrainLine:
    """Find the model that a line continues, if it does, and give the line its vocabulary."""
    if START not in line.fixed:
        return line
    start, study, place = _start(line, starts), line.setup.study, _place(line)
    sizes = model_sizes(start.config)
    if "vocab_size" not in sizes:
        raise InputError(
            f"{place}: the config of {start.name} is out of reach, or has no vocabulary"
        )
    if start.config.get("quantization_config"):
        raise InputError(f"{place}: this model is quantized, and only whole weights can be trained")
    context = max(line.axes.get("context", [line.fixed["context"]]))
    limit = json.loads(line.fixed.get(f"{CONFIG}max_position_embeddings", "0"))
    limit = limit if isinstance(limit, int) and limit else sizes.get("positions", context)
    if context > limit:
        raise InputError(f"{place}: context {context} is over the model's {limit}")
    tokens = [each for each in study.named_corpora.values() if each.tokens]
    if study.tokenizers or ("tokenizer" in study.model_fields_set and not tokens):
        raise InputError(f"{place}: a pretrained model brings its own tokenizer: name none")
    if any(
        (each.vocab_size or study.tokenizer.vocab_size) > sizes["vocab_size"] for each in tokens
    ):
        raise InputError(
            f"{place}: its vocabulary of {sizes['vocab_size']:,} is less than the tokens'"
        )
    return replace(line, start=start, vocab_size=sizes["vocab_size"])


def _of_transformers(
    code: UserCode, line: PretrainLine, settings: Values, shape: Values, changes: dict[str, Any]
) -> PlannedModel:
    start, place, context = line.start, _place(line), shape.pop("context")
    whose = "a pretrained model" if start else "Transformers' model"
    own = {"function": settings["model_function"]} | {part: settings[part] for part in LLAMA_PARTS}
    others = [key for key, name in own.items() if name != "llama"]
    others += ["trainer"] * bool(code.study.trainer) + ["parameters"] * bool(settings["parameters"])
    others += ["architecture"] * bool(start and settings["model_type"])
    for key in others:
        raise InputError(f'{place}: "{key}" cannot be used with {whose}')
    heeded = () if start else (*MODEL_SIZES, "kv_heads", "untie_head")
    for key in (key for key in shape if key not in heeded):
        raise InputError(
            f'{place}: {whose} takes no "{key}". Its own fields can be given under "config".'
        )
    question = Question(
        context=context,
        vocab_size=line.vocab_size,
        config=start.config if start else {"model_type": settings["model_type"]},
        sizes={} if start else {"untie_head": 0} | {key: int(v) for key, v in shape.items()},
        changes=changes,
    )
    answer, origin = counted(code.context, question, None, place), dict[str, Any]()
    if start:
        weights = start.weights
        origin = {"run": weights.run} if isinstance(weights, RunSource) else {"pretrained": weights}
    model = TransformersModel(context=context, config=answer.config, **origin)
    return PlannedModel(model, answer.counts.parameters, answer.counts)


def _our_llama(code: UserCode, line: PretrainLine, settings: Values, shape: Values) -> PlannedModel:
    model = validate(PretrainModel, shape, _place(line))
    if all(settings[part] == "llama" for part in LLAMA_PARTS):
        return PlannedModel(model, model.parameters(line.vocab_size))
    unmasked = model.model_copy(update={"window": None, "document_mask": False})
    counts = code.counts(settings | {"vocab_size": line.vocab_size}, _place(line), unmasked)
    if counts.failure:
        raise InputError(f"{_place(line)}: the model with your part fails: {counts.failure}")
    own = code.functions(settings | {"vocab_size": line.vocab_size}, line.place).get("attention")
    if model.window and not (own and "window" in own.arguments):
        # A pass without numbers cannot see what a mask hides.
        seen = counts.attention_products * model.window // model.context
        counts = counts.model_copy(update={"attention_products": seen})
    return PlannedModel(model, counts.parameters, counts)


def _users(code: UserCode, line: PretrainLine, settings: Values, shape: Values) -> PlannedModel:
    """Count a user's model's parameters: as given, as built, or as a Llama of its sizes."""
    for part in (part for part in LLAMA_PARTS if settings[part] != "llama"):
        raise InputError(f'{_place(line)}: "{part}" replaces a part of our own model alone')
    if settings["parametrization"] == "mup" and not code.study.trainer:
        raise InputError(
            f'{line.place}: mup needs our own model, of which "mlp" and "attention" can be yours'
        )
    sizes = {key: value for key, value in shape.items() if key != "context"}
    model, given, counts = (
        UserSizes(context=shape["context"], sizes=sizes),
        settings["parameters"],
        None,
    )
    has_every_size = all(name in shape for name in MODEL_SIZES)
    if not code.study.trainer and (given is None or line.unit == "flops"):
        try:
            counts = code.users_counts(settings | {"vocab_size": line.vocab_size}, line.place)
        except InputError:
            if not (has_every_size or given):
                raise
        if line.unit == "flops" and (counts is None or counts.failure):
            cause = f" ({counts.failure})" if counts else ""
            code.warnings[
                f"{line.place}: the model cannot be run here{cause}, so each token is charged for "
                "all its weights, also for any experts that are idle"
            ] = None
    if given is not None or counts:
        return PlannedModel(model, int(given or (counts and counts.parameters) or 0), counts)
    if not has_every_size:
        cause = "fits need its size" if line.unit == "tokens" else f"horizons are {line.unit}"
        raise InputError(f'{line.place}: {cause}, so give the model\'s "parameters"')
    return PlannedModel(model, PretrainModel.model_construct(**shape).parameters(line.vocab_size))


def planned_model(code: UserCode, line: PretrainLine, settings: Values) -> PlannedModel:
    sizes = {name: settings[name] for name in MODEL_SIZES if settings[name] is not None}
    shape = sizes | model_options(settings)
    given = (item for item in settings.items() if item[0].startswith(CONFIG) and item[1])
    changes = {name.removeprefix(CONFIG): json.loads(value) for name, value in given}
    if line.start or settings["model_type"]:
        return _of_transformers(code, line, settings, shape, changes)
    if changes:
        raise InputError(f'{_place(line)}: "config" needs an "architecture" or a model to continue')
    if settings["model_function"] == "llama" and not code.study.trainer:
        return _our_llama(code, line, settings, shape)
    return _users(code, line, settings, shape)
