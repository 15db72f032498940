"""The published results in the shape of our own, so that one analysis serves both.

The files that ship with Trunkline become a sweep's table of runs, a table of variants' pairs, a
table of OOM pairs and one fine-tune's losses. Cells that the sources do not give stay empty.
"""

import json

import pandas as pd

from trunkline.analysis import columns as horizon
from trunkline.analysis.winners import winners
from trunkline.base import assets
from trunkline.plan.kind import Stored
from trunkline.report.findings import findings_table
from trunkline.studies.finetune.measures import final_loss
from trunkline.studies.horizon import published_recipe
from trunkline.studies.horizon.audit import winner_findings
from trunkline.studies.variants import tables as variants
from trunkline.studies.variants.tables import by_variant
from trunkline.tables.csvfile import read_table

ARMS = {"a": "nll", "b": "chunked_nll"}
RUN_NAME = r"^(?:qwen3-1\.7b-)?(?P<stem>.+?)-(?P<loss>nll|chunked_nll)(?P<suffix>-\d+)?$"


def published_tables() -> dict[str, pd.DataFrame]:
    runs = read_table(assets.PUBLISHED / "horizon_runs.csv")
    runs = runs.assign(identity="", status="completed")[horizon.COLUMNS]
    speeds = runs["method"].map(published_recipe.TOKENS_PER_SECOND)
    return {
        "horizon_runs": runs.assign(params=published_recipe.PARAMETERS, tokens_per_second=speeds),
        "variants": _variants(),
        "oom_pairs": read_table(assets.PUBLISHED / "oom_pairs.csv"),
    }


def result_tables(stored: Stored) -> dict[str, pd.DataFrame]:
    """Make the published tables, with the audit and the summary that a study's would have."""
    tables = published_tables()
    runs = tables["horizon_runs"]
    tables["horizon_audit"] = findings_table(winner_findings(runs, winners(runs)))
    tables["variants_summary"] = by_variant(tables["variants"])
    return tables


def published_finetune() -> pd.DataFrame:
    stats = json.loads((assets.PUBLISHED / "train_stats.json").read_text())
    losses = stats["loss_curve"]
    return pd.DataFrame([{"first_loss": losses[0], "final_loss": final_loss({"losses": losses})}])


def _variants() -> pd.DataFrame:
    """Arrange the published runs as a table of pairs.

    Every verdict is `incomplete`: ours needs the first gradient, which was not published.
    """
    runs = read_table(assets.PUBLISHED / "variant_runs.csv")
    parts = runs["name"].str.extract(RUN_NAME)
    runs = runs.assign(variant=parts["stem"] + parts["suffix"].fillna(""), loss=parts["loss"])
    table = pd.DataFrame(index=pd.Index(runs["variant"].unique(), name="variant"))
    for arm, loss in ARMS.items():
        steps = runs[runs["loss"] == loss].set_index("variant")["last_step"].reindex(table.index)
        status = pd.Series("stopped", table.index).mask(
            steps == runs["last_step"].max(), "completed"
        )
        table[f"status_{arm}"] = status.mask(steps.isna(), "missing")
        table[f"steps_{arm}"] = steps.fillna(0).astype(int)
        table[f"arm_{arm}"] = f"loss={loss}"
    ratios = read_table(assets.PUBLISHED / "variant_ratios.csv").set_index("variant")
    table = table.join(ratios).assign(verdict="incomplete").reset_index()
    return table.reindex(columns=variants.COLUMNS)
