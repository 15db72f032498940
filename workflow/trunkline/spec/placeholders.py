"""The `{names}` in an outside command's words and variables. Doubled braces are plain ones."""

import re
from collections.abc import Iterable, Mapping

from trunkline.spec.recipes import CommandRecipe

# Other braces, such as those of JSON or of a shell's ${name}, stay as they are.
PLACEHOLDER = re.compile(r"\{(\{[a-z_][a-z0-9_]*\})\}|(?<!\$)\{([a-z_][a-z0-9_]*)\}")
BUILT_IN = ("python", "release", "seed", "steps", "full_length", "cap_mib", "ranks")


def named_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for _, name in PLACEHOLDER.findall(text) if name}


def fill(text: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda found: found[1] or values.get(found[2], found[0]), text)


def values_of(recipe: CommandRecipe, python: str) -> dict[str, str]:
    """The text for each placeholder: the recipe's settings, and those of `BUILT_IN`."""
    fields = recipe.plain() | {"ranks": recipe.world_size}
    built_in = {name: str(fields[name]).lower() for name in BUILT_IN if name != "python"}
    return recipe.settings | built_in | {"python": python}
