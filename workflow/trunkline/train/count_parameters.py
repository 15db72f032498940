"""Counts a user's model for planning: `python -m trunkline.train.count_parameters CODE FUNCTION`.

CODE is the folder of its snapshot, and FUNCTION its part of a recipe, as JSON.
"""

import pkgutil
import sys

import torch

from trunkline.spec.recipes import Function


def count(function: Function) -> int:
    build = pkgutil.resolve_name(function.name)
    try:
        with torch.device("meta"):
            model = build(**function.arguments)
    except (NotImplementedError, RuntimeError):
        # It looks at its own numbers as it is built, which takes real memory.
        model = build(**function.arguments)
    return sum(weight.numel() for weight in model.parameters())


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    # On a line of its own, whatever the user's code has printed.
    print(f"\n{count(Function.model_validate_json(sys.argv[2]))}")
