"""The built-in metrics by name, and the items that an evaluation gives to one."""

from collections.abc import Callable
from typing import Any

from trunkline.data.stored_items import read_items
from trunkline.evaluate import multiple_choice, text, tokens
from trunkline.evaluate.scores import LanguageModel, Scores
from trunkline.spec.recipes import DataRecipe
from trunkline.spec.scoring_jobs import Scored
from trunkline.store.store import Store

# Each takes a model, the items, and how a message names the evaluation.
METRICS: dict[str, Callable[[LanguageModel, Any, str], Scores]] = {
    "text": text.score,
    "tokens": tokens.score,
    "multiple_choice": multiple_choice.score,
}


def items_of(store: Store, scored: Scored) -> list[Any]:
    data = scored.recipe.data
    return read_items(store, data) if isinstance(data, DataRecipe) else tokens.pieces(scored)
