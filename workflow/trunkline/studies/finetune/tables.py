"""A single fine-tune's tables, and its record in the published form."""

import json

import pandas as pd

from trunkline.plan.kind import Stored
from trunkline.report.findings import findings_table, result_findings
from trunkline.store.train_stats import train_stats
from trunkline.studies.finetune.measures import final_loss, row_counts, step_rows, tokens_per_second


def finetune_tables(stored: Stored) -> dict[str, pd.DataFrame | str]:
    ((record, names),) = stored.runs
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
    stats = json.dumps(train_stats(record, names["base"]), indent=1, allow_nan=False)
    return {
        "finetune": pd.DataFrame([row]),
        "finetune_steps": pd.DataFrame(step_rows(result)),
        "finetune_audit": findings_table(result_findings(names["base"], result)),
        "finetune/train_stats.json": stats + "\n",
    }
