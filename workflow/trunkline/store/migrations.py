"""Reading the states and records that earlier releases stored.

A store can be read-only, or shared with jobs of an earlier release that still run. So nothing is
rewritten: each function here finds or completes an old entry when it is read.
`tests/store/test_released_store.py` opens a store of each release.

A correction that moves some identities is no migration, and lives with what it corrects, as
`data/survey.py` does.
"""

from collections.abc import Iterator
from typing import Any

from trunkline.spec.base import canonical_json, text_digest
from trunkline.spec.steps import NAMED_DECAY, before_the_fork
from trunkline.store.provenance import Provenance


def older_trunk_names(recipe: dict[str, Any]) -> Iterator[str]:
    """List the names under which fa44650 may have saved the states of a recipe's trunk.

    It put the `decay_percent` of the run that saved a state into the name, which can be any.
    """
    if "decay_percent" not in recipe.get("schedule", ()):
        return
    start = '"schedule":{"decay_percent":'
    # Cut as text, since a hundred dumps for each trunk would slow a large plan.
    before, _, after = canonical_json(before_the_fork(recipe)).partition(f"{start}{NAMED_DECAY}")
    yield from (text_digest(f"{before}{start}{percent}{after}") for percent in range(101))


def unknown_origin(step: int) -> Provenance:
    """Make the provenance of a state that has none, as those of fa44650 do not."""
    return Provenance(
        finished="",
        libraries={},
        commit=None,
        device_name="unknown",
        host="",
        job_id=None,
        step=step,
    )


def search_rules(made: Provenance) -> int:
    """Tell under which rules of search a run was stored. Those of 9574aa8 had no descent."""
    return made.get("search_rules", 1)
