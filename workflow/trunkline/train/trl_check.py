"""Checking configs for TRL while planning: `python trl_check.py`, with JSON on standard input.

It gets a list of pairs, each the name of a trainer and the fields of its config, and ends with the
first fault. It has a process of its own, since a config loads torch and sets environment variables.
It imports nothing of Trunkline, so that a user's own interpreter can run it.
"""

import dataclasses
import difflib
import json
import pkgutil
import sys
import tempfile
import typing
import warnings
from typing import Any

SIMPLE: dict[Any, tuple[type, ...]] = {
    bool: (bool,),
    int: (int,),
    float: (int, float),
    str: (str,),
    type(None): (type(None),),
}


def _check_value(field: dataclasses.Field[Any], value: Any) -> None:
    is_a_union = typing.get_origin(field.type) not in (None, list, dict)
    kinds = typing.get_args(field.type) if is_a_union else (field.type,)
    if all(kind in SIMPLE for kind in kinds) and not any(type(value) in SIMPLE[k] for k in kinds):
        expected = " or ".join(kind.__name__ for kind in kinds if kind is not type(None))
        raise ValueError(f'"{field.name}" takes a value of the type {expected}, not {value!r}')
    choices = field.metadata.get("choices")
    for item in value if isinstance(value, list) else [value]:
        if choices and isinstance(item, str) and item not in choices:
            raise ValueError(f'"{field.name}" takes {", ".join(map(str, choices))}, not "{item}"')


def check(trainer: str, config: dict[str, Any], folder: str) -> None:
    kind = pkgutil.resolve_name(f"{trainer}Config")
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}
    for name, value in config.items():
        if name not in fields:
            near = difflib.get_close_matches(name, fields, n=1, cutoff=0.85)
            hint = f' Did you mean "{near[0]}"?' if near else ""
            raise ValueError(f'TRL\'s {kind.__name__} has no field "{name}".{hint}')
        _check_value(fields[name], value)
    kind(**config | {"output_dir": folder, "use_cpu": True, "bf16": False, "tf32": None})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as _folder:
        for _trainer, _config in json.load(sys.stdin):
            try:
                check(_trainer, _config, _folder)
            except (ValueError, TypeError, ImportError) as _error:
                sys.exit(" ".join(str(_error).split()))
