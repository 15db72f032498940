"""Scoring a model on tasks of lm-evaluation-harness, by the harness itself.

Each value is the harness's own. Where that is the mean of its items' scores, those are kept too, so
that gaps can be paired by item. Any other, such as a perplexity, counts as one item.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trunkline.base.errors import InputError
from trunkline.data.harness_tasks import stored_tasks
from trunkline.evaluate.scores import Ratio, Sample, Scores
from trunkline.plan.harness import metric_name
from trunkline.spec.recipes import DataRecipe, HarnessTasks
from trunkline.spec.scoring_jobs import Scored
from trunkline.store.entries import check_entry
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store

BATCH_SIZE = 8


def _logged(found: Mapping[str, Any], name: str) -> Iterator[dict[str, Any]]:
    """Yield what was logged of each item of a task, or of all the tasks in a group."""
    for member in found["group_subtasks"].get(name) or ():
        yield from _logged(found, member)
    yield from sorted(found["samples"].get(name, ()), key=lambda item: item["doc_id"])


def _ratio(value: float, items: list[Any]) -> Ratio:
    is_a_mean = items and all(
        isinstance(item, int | float | np.number | np.bool_) for item in items
    )
    if is_a_mean and math.isclose(np.mean(items), value, rel_tol=1e-9, abs_tol=1e-12):
        return Ratio.mean(items)
    return Ratio.mean([value])


def _samples(found: Mapping[str, Any]) -> Iterator[Sample]:
    for task, items in found["samples"].items():
        first = [item for item in items if item["filter"] == items[0]["filter"]]
        for item in first if found["configs"][task]["output_type"] == "generate_until" else ():
            is_right = bool(item["exact_match"]) if "exact_match" in item else None
            yield Sample(
                prompt=str(item["arguments"][0][0]),
                generated=str(item["resps"][0][0]),
                extracted=str(item["filtered_resps"][0]),
                answer=str(item["target"]),
                correct=is_right,
            )


def score(model: Any, tokenizer: Any, store: Store, scored: Scored) -> Scores:
    data, prompting = scored.recipe.data, scored.recipe.prompting
    assert isinstance(data, DataRecipe) and isinstance(data.corpus, HarnessTasks) and prompting
    if prompting.apply_chat_template and not tokenizer.chat_template:
        # A model that has learnt no turns is given the plain text.
        prompting = prompting.model_copy(update={"apply_chat_template": False})
    shard = shard_path(require_prepared(store, data.identity)[0], 0)
    check_entry(shard)
    with stored_tasks(data.corpus, scored.task_folders, shard, scored.place) as manager:
        import lm_eval
        from lm_eval.models.huggingface import HFLM

        found = lm_eval.simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=BATCH_SIZE),
            tasks=data.corpus.tasks,
            task_manager=manager,
            limit=data.choice.max_rows,
            bootstrap_iters=0,
            **prompting.plain(),
        )
    results, metrics = found["results"], {}
    for task in sorted(results, key=lambda name: name in found["samples"]):
        logged = list(_logged(found, task))
        for key, value in results[task].items():
            metric, has_a_filter, kept = key.partition(",")
            if has_a_filter and not metric.endswith("_stderr") and not isinstance(value, str):
                items = [item.get(metric) for item in logged if item["filter"] == kept]
                name = metric_name(task, metric, kept, is_alone=len(results) == 1)
                metrics[name] = _ratio(float(value), items)
    if not metrics:
        raise InputError(f"{scored.place}.harness: its tasks give no number")
    return Scores(metrics, samples=list(_samples(found)))
