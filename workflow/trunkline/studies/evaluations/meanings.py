"""What the columns of the evaluations' tables mean."""

from trunkline.report.meanings import Meanings, audit_of, ends, some
from trunkline.studies.horizon.meanings import NAMES

VALUES = Meanings(
    "evaluations",
    "A row for each run, [evaluation](evaluations.md) and metric.",
    {
        "identity": "The identity of the run that was scored.",
        "evaluation": "The entry of `evaluations`.",
        "metric": (
            "`loss` in nats per token, `bits_per_byte`, the accuracies `acc` and `acc_norm` from 0 "
            "to 1, or a name that your own function returns."
        ),
        "value": "The run's score, in the metric's unit.",
        "items": "The number of items, such as documents or questions, that were scored.",
    },
)
MEASURE = some(VALUES.columns, ["evaluation", "metric"])
POINT = {
    **MEASURE,
    "line": (
        "All the names of a sweep's line. A fine-tune is the line `finetune`, and the model that "
        "it started from is `base`."
    ),
    "horizon": "The sweep's budget, as the study gives it. For a fine-tune it is empty.",
    "tokens": "The tokens that were trained on. For `base` it is 0.",
}
BEST = Meanings(
    "evaluations_best",
    "A row for each metric and each winner: that of a line at a horizon, or that of a fine-tune. "
    "With `winner_seeds`, only those count.",
    {
        **POINT,
        "seeds items": "The numbers of seeds and of items that the mean is over.",
        "mean": "The winner's mean score, in the metric's unit.",
        "low high": (
            "The 95% interval of `mean`, over seeds and items. With one seed it covers only the "
            "choice of items."
        ),
        "chance": "For an accuracy, that of a random guess.",
    },
    (NAMES,),
)
SEEDS = Meanings(
    "evaluations_seeds",
    "A row for each metric and each run of such a winner.",
    {**POINT, "seed": "The run's seed.", **some(VALUES.columns, ["identity", "value"])},
    (NAMES,),
)
GAPS = Meanings(
    "evaluations_gaps",
    "A row for each metric, each two lines that differ in one name, and each horizon at which "
    "their budgets are equal. A fine-tune is compared with the model that it started from.",
    {
        **MEASURE,
        "a b": "The two lines, as `line` names them.",
        "horizon": POINT["horizon"],
        "tokens": "The tokens that b trained on.",
        "seeds items": "The numbers of seeds and of items that both share.",
        "gap": "The score of b minus that of a, in the metric's unit.",
        **ends("gap", "It is paired by seed and item, and empty with one seed."),
    },
)
TABLES = (VALUES, BEST, SEEDS, GAPS, audit_of("evaluations", "The entry of `evaluations`."))
