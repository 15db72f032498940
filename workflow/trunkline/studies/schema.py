"""The study file's JSON Schema, for editors, from the models and their fields' docstrings."""

import ast
import copy
import functools
import inspect
import itertools
import sys
from typing import Any

from trunkline.spec.base import Spec
from trunkline.studies.finetune.spec import FinetuneSetup
from trunkline.studies.oom.spec import CommandSetup, GrpoSetup, OomArms, OomStudy
from trunkline.studies.study import Study
from trunkline.studies.variants.spec import Arms, VariantsStudy

Schema = dict[str, Any]
# The fields that hold some keys of a set-up, and whether they hold several such by name.
LAYERS: dict[type[Spec], tuple[tuple[type[Spec], ...], dict[str, bool]]] = {
    VariantsStudy: ((FinetuneSetup,), {"base": False, "changes": True}),
    Arms: ((FinetuneSetup,), {"a": False, "b": False}),
    OomStudy: ((GrpoSetup, CommandSetup), {"base": False, "configurations": True}),
    OomArms: ((GrpoSetup, CommandSetup), {"release": False, "resident": False}),
}
# The short forms that validators spell out.
WORDS: Schema = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
SHORT_FORMS = {
    ("HorizonStudy", "methods"): WORDS,
    ("HorizonStudy", "schedule"): {"enum": ["wsd", "cosine"]},
}


@functools.cache
def _own_descriptions(model: type) -> dict[str, str]:
    """Read here, and not by pydantic, which would parse the source at the start of every job."""
    tree = ast.parse(inspect.getsource(sys.modules[model.__module__]))
    (own,) = (n for n in tree.body if isinstance(n, ast.ClassDef) and n.name == model.__name__)
    return {
        field.target.id: " ".join(str(after.value.value).split())
        for field, after in itertools.pairwise(own.body)
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
        if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }


def descriptions(model: type[Spec]) -> dict[str, str]:
    bases = (base for base in reversed(model.__mro__) if issubclass(base, Spec))
    return {name: text for base in bases for name, text in _own_descriptions(base).items()}


def _as_written(node: Any) -> Any:
    """A list of one may be its value, a number may be text such as 2B, and text a number."""
    if isinstance(node, list):
        return list(map(_as_written, node))
    if not isinstance(node, dict):
        return node
    own = {k: v if k == "default" else _as_written(v) for k, v in node.items() if k != "title"}
    kind = node.get("type")
    if kind == "array":
        return {"anyOf": [own, own["items"]], **{k: own[k] for k in ("default",) if k in own}}
    if kind in ("integer", "number"):
        return own | {"type": [kind, "string"], "pattern": r"^\s*[\d.]"}
    if kind == "string" and not {"enum", "const"} & set(node):
        return own | {"type": ["string", "number", "boolean"]}
    return own


def spec_models(model: type[Spec] = Spec) -> dict[str, type[Spec]]:
    found = {model.__name__: model}
    for child in model.__subclasses__():
        found |= spec_models(child)
    return found


def study_schema() -> Schema:
    definitions: Schema = {}
    for root in (Study, FinetuneSetup, GrpoSetup, CommandSetup):
        own = copy.deepcopy(root.model_json_schema())
        definitions |= own.pop("$defs", {}) | {root.__name__: own}
    models, definitions = spec_models(), _as_written(definitions)
    for name, own in definitions.items():
        # A mapping can be laid over another, or be a name alone, so any may be partial or empty.
        own.pop("required", None)
        own["type"], keys = ["object", "null"], own["properties"]
        kinds, layers = LAYERS.get(models[name], ((), {}))
        for key, by_name in layers.items():
            layer = {"anyOf": [{"$ref": f"#/$defs/{kind.__name__}"} for kind in kinds]}
            keys[key] = {"type": "object", "additionalProperties": layer} if by_name else layer
        for key in keys:
            if short := SHORT_FORMS.get((name, key)):
                keys[key] = {"anyOf": [keys[key], short]}
            if text := descriptions(models[name]).get(key):
                keys[key]["description"] = text.replace("•", "(not in the identity)")
    definitions["Imported"] = {"anyOf": [definitions["Imported"], WORDS]}
    definitions["Grid"]["patternProperties"] = {r"^(optimizer|schedule|model)\.\w+$": {}}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | {
        "title": "A Trunkline study",
        **definitions.pop("Study"),
        "$defs": definitions,
    }
