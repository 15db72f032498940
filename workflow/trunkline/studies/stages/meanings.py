"""What the columns of the table of stages mean."""

from trunkline.report.meanings import Meanings, some
from trunkline.studies.evaluations.meanings import BEST

STAGES = Meanings(
    "stages",
    "A row for each metric and each winner of each [stage](post-training.md#pipelines). A "
    "stage's own tables are under `results/stages/NAME/tables/`.",
    {
        **some(BEST.columns, ["evaluation", "metric"]),
        "stage": "`horizon`, `finetune`, an entry of `stages`, or `base` for a pretrained model.",
        "line": "What tells the winner from the others of its stage.",
        "from_stage from_line": "The winner that it starts from.",
        **some(BEST.columns, ["seeds items", "mean", "low high", "chance", "unit", "better"]),
    },
)
TABLES = (STAGES,)
