"""The names of trunks, from the JSON of a pretraining recipe."""

from typing import Any

from trunkline.spec.base import canonical_json, digest, text_digest
from trunkline.spec.settings import AFTER_FORK, without

# The first release put a run's own `decay_percent` into its trunk's name. A name now always holds
# this one, the default, so that most stored trunks keep theirs.
NAMED_DECAY = 10


def _any_horizon(recipe: dict[str, Any]) -> dict[str, Any]:
    return {
        key: part for key, part in recipe.items() if key not in ("horizon", "evaluation_tokens")
    }


def series_of(recipe: dict[str, Any]) -> str:
    """The name of all runs that differ from this one only in their horizon."""
    return digest(_any_horizon(recipe))


def _before_the_fork(recipe: dict[str, Any]) -> dict[str, Any]:
    trunk = without(_any_horizon(recipe), AFTER_FORK)
    trunk.pop("decay_data", None)
    if "decay_percent" in recipe["schedule"]:
        trunk["schedule"] = trunk["schedule"] | {"decay_percent": NAMED_DECAY}
    return trunk


def trunk_of(recipe: dict[str, Any]) -> str:
    """The name of what a run shares with every other horizon and every other decay."""
    return digest(_before_the_fork(recipe))


def trunk_names(recipe: dict[str, Any]) -> list[str]:
    """Every name under which some release may have saved the states of a run's trunk."""
    start = '"schedule":{"decay_percent":'
    # Cut as text, since a hundred dumps for each trunk would slow a large plan.
    before, found, after = canonical_json(_before_the_fork(recipe)).partition(
        f"{start}{NAMED_DECAY}"
    )
    if not found:
        return [trunk_of(recipe)]
    return [text_digest(f"{before}{start}{percent}{after}") for percent in range(101)]
