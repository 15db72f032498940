"""The study file's JSON Schema, for editors, from the models and their fields' docstrings.

Pydantic's schema describes a study after validation, so it is widened here to what a user may
write: short forms, a value in place of a list of one, numbers such as 2B, and layers that give only
some keys.
"""

import ast
import copy
import functools
import inspect
import itertools
import sys
from typing import Any

from trunkline.spec.base import Spec
from trunkline.studies.finetune.spec import FinetuneSetup, FinetuneStudy
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.oom.spec import CommandSetup, GrpoSetup, OomArms, OomStudy
from trunkline.studies.study import Study
from trunkline.studies.variants.spec import Arms, VariantsStudy

Schema = dict[str, Any]
# The fields that hold some keys of a set-up, and whether they hold several such by name.
LAYERS: dict[type[Spec], tuple[tuple[type[Spec], ...], dict[str, bool]]] = {
    VariantsStudy: ((FinetuneSetup,), {"base": False, "changes": True}),
    HorizonStudy: ((HorizonStudy,), {"lines": True}),
    FinetuneStudy: ((FinetuneStudy,), {"lines": True}),
    Arms: ((FinetuneSetup,), {"a": False, "b": False}),
    OomStudy: ((GrpoSetup, CommandSetup), {"base": False, "configurations": True}),
    OomArms: ((GrpoSetup, CommandSetup), {"release": False, "resident": False}),
}
# The short forms that validators spell out.
WORDS: Schema = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
SHORT_FORMS = {
    ("HorizonStudy", "methods"): WORDS,
    **{
        (model, "schedule"): {"enum": ["constant", "linear", "cosine"]}
        for model in ("FinetuneSetup", "FinetuneStudy")
    },
    ("HorizonStudy", "schedule"): {"enum": ["wsd", "cosine"]},
}


@functools.cache
def _docstrings(model: type) -> dict[str, str]:
    """Read the docstrings of the fields that a class declares in its source.

    They are read here, and not by pydantic, which would parse the source at the start of every job.
    """
    tree = ast.parse(inspect.getsource(sys.modules[model.__module__]))
    classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
    if model.__name__ not in classes:
        return {}
    return {
        field.target.id: " ".join(str(after.value.value).split())
        for field, after in itertools.pairwise(classes[model.__name__].body)
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
        if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }


def descriptions(model: type[Spec]) -> dict[str, str]:
    """Collect the description of each key that has one, in the model's order."""
    found = {name: field.description for name, field in model.model_fields.items()}
    for base in reversed(model.__mro__):
        if issubclass(base, Spec):
            found |= _docstrings(base)
    return {name: text for name, text in found.items() if text}


def _as_written(node: Any) -> Any:
    """Widen a schema to all that a study may write.

    A list of one may be its value, a number may be text such as 2B, and text may be a number.
    """
    if isinstance(node, list):
        return list(map(_as_written, node))
    if not isinstance(node, dict):
        return node
    schema = {k: v if k == "default" else _as_written(v) for k, v in node.items() if k != "title"}
    kind = node.get("type")
    if kind == "array":
        either = {"anyOf": [schema, schema["items"]]}
        if "default" in schema:
            either["default"] = schema["default"]
        return either
    if kind in ("integer", "number"):
        return schema | {"type": [kind, "string"], "pattern": r"^\s*[\d.]"}
    if kind == "string" and not {"enum", "const"} & set(node):
        return schema | {"type": ["string", "number", "boolean"]}
    return schema


def spec_models(model: type[Spec] = Spec) -> dict[str, type[Spec]]:
    """Find a model and all that derive from it, by name."""
    found = {model.__name__: model}
    for child in model.__subclasses__():
        found |= spec_models(child)
    return found


def _complete(definition: Schema, model: type[Spec]) -> None:
    """Add to a model's schema its layers, its short forms and its descriptions."""
    # A mapping can be laid over another, or be a name alone, so any may be partial or empty.
    definition.pop("required", None)
    definition["type"] = ["object", "null"]
    keys = definition["properties"]
    setups, layers = LAYERS.get(model, ((), {}))
    for key, by_name in layers.items():
        layer = {"anyOf": [{"$ref": f"#/$defs/{setup.__name__}"} for setup in setups]}
        keys[key] = {"type": "object", "additionalProperties": layer} if by_name else layer
    for key in keys:
        if (model.__name__, key) in SHORT_FORMS:
            keys[key] = {"anyOf": [keys[key], SHORT_FORMS[model.__name__, key]]}
    for key, text in descriptions(model).items():
        keys[key]["description"] = text.replace("•", "(not in the identity)")


def study_schema() -> Schema:
    definitions: Schema = {}
    for root in (Study, FinetuneSetup, GrpoSetup, CommandSetup):
        schema = copy.deepcopy(root.model_json_schema())
        definitions |= schema.pop("$defs", {})
        definitions[root.__name__] = schema
    definitions = _as_written(definitions)
    models = spec_models()
    for name, definition in definitions.items():
        _complete(definition, models[name])
    definitions["Imported"] = {"anyOf": [definitions["Imported"], WORDS]}
    definitions["Grid"]["patternProperties"] = {r"^(optimizer|schedule|model)\.\w+$": {}}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | {
        "title": "A Trunkline study",
        **definitions.pop("Study"),
        "$defs": definitions,
    }
