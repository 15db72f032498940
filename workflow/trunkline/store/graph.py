"""What each of a store's results was made from, so that dropping one can take all that follows.

A node is an identity: a run's, with its weights, scores and states, or a base model's, with its
scores. The edges come from what is stored anyway, so a store of any release has them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from trunkline.spec.recipes import TuningRecipe, run_recipe
from trunkline.spec.steps import trunk_of
from trunkline.store.entries import DamagedEntryError
from trunkline.store.evaluations import read_evaluation
from trunkline.store.states import origins_of, saved_states
from trunkline.store.store import Record, Store

# From what something was made from, to that thing.
Edge = tuple[str, str]


def _edges_of(record: Record) -> Iterator[Edge]:
    identity, result = record.identity, record.result
    if record.recipe["kind"] in ("finetune", "script"):
        recipe = run_recipe(record.recipe)
        assert isinstance(recipe, TuningRecipe)
        # The stops of a pruned fine-tune are one training.
        yield from ((identity, recipe.trunk), (recipe.trunk, identity))
        for parent in recipe.made_from:
            yield from ((parent, identity), (parent, recipe.base_identity))
    elif record.recipe["kind"] == "pretrain" and "run" in record.recipe["model"]:
        yield record.recipe["model"]["run"], identity
    if "diverged_at" in result:
        # A longer run inherits its trunk's divergence, and is not trained.
        divergence = f"{trunk_of(record.recipe)} diverged at {result['diverged_at']}"
        yield identity, divergence
        if not result["train_seconds"]:
            yield divergence, identity


def _edges(store: Store) -> Iterator[Edge]:
    for identity in store.identities():
        with suppress(DamagedEntryError):
            yield from _edges_of(store.read(identity))
    for base in set(store.names("evaluations")) - set(store.identities()):
        for identity in store.names(f"evaluations/{base}"):
            with suppress(DamagedEntryError):
                made = read_evaluation(store, base, identity).provenance
                yield from ((parent, base) for parent in made.get("made_from", ()))
    for owner in store.names("states"):
        for state in saved_states(store, owner)[-1:]:
            with suppress(DamagedEntryError):
                made = origins_of(state.path, state.step)[-1]
                yield from ((parent, owner) for parent in made.get("made_from", ()))


def with_descendants(store: Store, identities: Iterable[str]) -> list[str]:
    """List these identities, and then all that was made from them, however indirectly."""
    children = defaultdict(list)
    for parent, child in _edges(store):
        children[parent].append(child)
    queue = list(identities)
    seen = set(queue)
    for identity in queue:
        queue += sorted(set(children[identity]) - seen)
        seen.update(children[identity])
    return [name for name in queue if " " not in name]
