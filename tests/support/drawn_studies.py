"""Edits of a study, drawn from its schema, so that a new key is tried as soon as it is added."""

import copy

from hypothesis import strategies as st

from trunkline.studies.schema import study_schema

SCHEMA = study_schema()
NOT_DRAWN = {
    **dict.fromkeys(("hub", "hub_models", "revision"), "needs the Hub"),
    **dict.fromkeys(("variants", "oom"), "pairs have no states, weights or scores"),
    **dict.fromkeys(("imported", "published", "figures"), "reads nothing of the store"),
    **dict.fromkeys(("tensorboard", "trackio"), "starts a process for each run"),
    "builtin": "takes seconds to read",
    "store": "the two projects share theirs",
}
# What stands for any name that the user chooses, by the key above it.
NAMES = {"methods": "awc2", "optimizers": "muon", "evaluations": "held", "env": "LAB_MODE"}
NAMES["stages"] = "next"
WORDS = ["corpus.txt", "held.txt", "rows.jsonl", "held", "sync", "lr", "paper", "~nobody/x", "none"]


def _forms(node):
    if "$ref" in node:
        yield from _forms(SCHEMA["$defs"][node["$ref"].rpartition("/")[2]])
    elif "anyOf" in node:
        for option in node["anyOf"]:
            yield from _forms(option)
    else:
        yield node


def _values(form):
    """Some values of a form: mostly good ones, and a few that are far too large."""
    kinds = form.get("type", ["string", "number"])
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if "enum" in form or "const" in form:
        return [value for value in form.get("enum", [form.get("const")]) if value != "cuda"]
    if "boolean" in kinds:
        return [True, False]
    if "integer" in kinds:
        return [1, 2, 4, 16, 10**9]
    if "number" in kinds:
        return [0, 0.01, 0.5, 2, 1e308]
    if "array" in kinds:
        items = [value for item in _forms(form.get("items", {})) for value in _values(item)]
        return [items[first : first + 2] for first in range(len(items))]
    return WORDS if "string" in kinds else []


def _leaves(node, path):
    for form in _forms(node):
        inner = dict(form.get("properties", {}))
        if isinstance(form.get("additionalProperties"), dict):
            inner[NAMES.get(path[-1], "extra")] = form["additionalProperties"]
        for key, child in inner.items():
            # An entry of `lines` has the keys of its section, but no lines of its own.
            if key not in NOT_DRAWN and not (key == "lines" and key in path):
                yield from _leaves(child, (*path, key))
        if not inner:
            yield from ((path, value) for value in _values(form))


KEYS = {}
for _path, _value in _leaves(SCHEMA, ()):
    KEYS.setdefault(_path, [None]).append(_value)


def _edit_among(paths):
    def with_value(path):
        return st.sampled_from(KEYS[path]).map(lambda value: {".".join(path): value})

    return st.sampled_from(paths).flatmap(with_value)


# Most keys lie deep under grids, and would crowd out those that shape a study.
any_edit = st.one_of([_edit_among([p for p in KEYS if min(len(p), 4) == n]) for n in (1, 2, 3, 4)])


def edited(study, edit):
    """A study with values put in under dotted keys. None takes a key out."""
    study = copy.deepcopy(study)
    for name, value in edit.items():
        *above, last = name.split(".")
        inner = study
        for key in above:
            if not isinstance(inner.get(key), dict):
                inner[key] = {}
            inner = inner[key]
        inner.pop(last, None)
        if value is not None:
            inner[last] = copy.deepcopy(value)
    return study
