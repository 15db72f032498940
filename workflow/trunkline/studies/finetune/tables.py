"""What every fine-tune reports, with a partner or without."""

from collections.abc import Iterable

import pandas as pd

from trunkline.store.store import Named
from trunkline.studies.finetune.measures import final_loss, row_counts, step_rows, tokens_per_second


def finetune_tables(runs: Iterable[Named]) -> dict[str, pd.DataFrame]:
    ((record, names),) = runs
    recipe, result = record.recipe, record.result
    replicas = recipe["world_size"] // recipe.get("ulysses", 1)
    rows_read = len(result["losses"]) * recipe["batch_size"] * recipe["accumulation"] * replicas
    row = {
        "identity": record.identity,
        "base": names["base"],
        "seed": recipe["seed"],
        "status": result["status"],
        "steps": len(result["losses"]),
        "tokens": sum(result["step_tokens"]),
        "passes": rows_read / result["sequences"],
        "first_loss": result["losses"][0],
        "final_loss": final_loss(result),
        "tokens_per_second": tokens_per_second(result),
        "peak_mib": max(result["step_memory_mib"]),
        **row_counts(result),
    }
    return {"finetune": pd.DataFrame([row]), "finetune_steps": pd.DataFrame(step_rows(result))}
