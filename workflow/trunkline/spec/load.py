"""Reading a study file, with errors that name the file, the place and the cause.

The YAML loader leaves scalars as text for pydantic to type, and refuses repeated keys and very
large documents. `overlay` merges changes, such as those of `--config`, into what was read.
`validate` checks it against a model, and rewords pydantic's first error.
"""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trunkline.base.errors import InputError
from trunkline.base.textfile import open_text
from trunkline.spec.base import Quoted, Spec

SpecT = TypeVar("SpecT", bound=Spec)

SOURCE_KEYS = {"files", "builtin", "hub", "tokens", "folder", "stage"}
MOST_CHARACTERS, MOST_VALUES, DEEPEST = 2**18, 100_000, 30
MERGE_TAG = "tag:yaml.org,2002:merge"
HINTS = {
    "\t": "Indent with spaces, not tabs.",
    "\u00a0": "Type a plain space for the no-break space on this line or the one before.",
    "```": "Remove the Markdown fence.",
}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the models to type: YAML reads 010 as 8, and `no` as false."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [pair for pair in pairs if pair[0] in ("tag:yaml.org,2002:null", MERGE_TAG)]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_scalar(self, node: Any) -> Any:
        text = super().construct_scalar(node)
        return Quoted(text) if getattr(node, "style", None) else text

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != MERGE_TAG:
                if key.value in seen:
                    problem = f'the key "{key.value}" is written twice'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


# So that what was read can be written again.
yaml.SafeDumper.add_representer(
    Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"')
)


class _Dumper(yaml.SafeDumper):
    """Writes a scalar without quotes if it was read without."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers


def dump_yaml(content: Any) -> str:
    """Write content as text that `parse_yaml` reads back the same."""
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _count_values(node: yaml.Node, counted: dict[int, int], depth: int = 0) -> int:
    """Count a node's values with each alias written out, and refuse too many or too deep."""
    if id(node) not in counted and depth <= DEEPEST:
        inner = sum(_count_values(child, counted, depth + 1) for child in _children(node))
        counted[id(node)] = 1 + inner
    if depth > DEEPEST or counted[id(node)] > MOST_VALUES:
        problem = f"the limits are {MOST_VALUES:,} values, nested {DEEPEST} deep"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    return counted[id(node)]


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    """Word an error's place and cause, with a hint if the lines there show a usual slip."""
    mark = error.problem_mark
    if mark is None:
        return str(error.problem)
    message = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}"
    near = "\n".join(text.split("\n")[max(0, mark.line - 1) : mark.line + 1])
    for sign, hint in HINTS.items():
        if sign in near:
            return f"{message}. {hint}"
    return message


def parse_yaml(text: str, origin: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _count_values(root, {})
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{origin}: {_syntax_error(error, text)}") from None
    except (yaml.YAMLError, RecursionError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"{origin}: not YAML: {str(error).splitlines()[0]}") from None


def read_yaml(path: Path) -> Any:
    origin = short_path(path)
    try:
        with open_text(path) as file:
            text = file.read(MOST_CHARACTERS + 1)
            if len(text) > MOST_CHARACTERS:
                raise InputError(
                    f"{origin}: it is over the limit of {MOST_CHARACTERS:,} characters"
                )
            return parse_yaml(text, origin)
    except OSError as error:
        raise InputError(f"{origin}: cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{origin}: not UTF-8 text. Save it as UTF-8.") from None


def short_path(path: Path) -> str:
    """Shorten a path for a message, if it lies under the working directory."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def overlay(base: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """Lay a change over a base.

    Mappings merge key by key, but one that names a source replaces the one that it meets.
    """
    merged = copy.deepcopy(dict(base))
    for key, value in change.items():
        old = merged.get(key)
        if isinstance(value, Mapping) and isinstance(old, dict) and not SOURCE_KEYS & set(value):
            merged[key] = overlay(old, value)
        else:
            merged[key] = value
    return merged


def parse_overrides(entries: Iterable[str]) -> dict[str, Any]:
    """Parse the entries of `--config KEY=VALUE` into changes to a study."""
    changes: dict[str, Any] = {}
    for entry in entries:
        key, equals, value = entry.partition("=")
        if not equals:
            raise InputError(f'--config: expected KEY=VALUE, not "{entry}"')
        changes = overlay(changes, {key: parse_yaml(value, f"--config {key}")})
    return changes


def _describe(error: ErrorDetails, place: str) -> str:
    """Word one of pydantic's errors as its place and its cause."""
    path = [part for part in error["loc"] if part != "[key]"]
    given = error["input"]
    if error["type"] == "missing":
        cause = f'the key "{path.pop()}" is missing'
    elif error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif given is None:
        cause = "no value is given"
    elif error["type"] in ("model_type", "dict_type"):
        cause = "expected keys with values"
    else:
        cause = error["msg"].replace("Input should be", "expected").split(", unable")[0]
        if isinstance(given, str | int | float):
            cause += f', not "{given}"'
    place += "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"{place.lstrip('.')}: {cause}" if place else cause


def validate(model: type[SpecT], content: Any, origin: str, place: str = "") -> SpecT:
    """Check content against a model. An error names the file `origin`, and the keys `place`."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{origin}: {_describe(error.errors()[0], place)}") from None
