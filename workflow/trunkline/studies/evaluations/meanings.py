"""What the columns of the evaluations' tables mean."""

from trunkline.report.meanings import VERDICT, Meanings, audit_of, ends, some
from trunkline.studies.horizon.meanings import NAMES

VALUES = Meanings(
    "evaluations",
    "A row for each run, [evaluation](evaluations.md) and metric.",
    {
        "identity": "The identity of the run that was scored.",
        "evaluation": "The entry of `evaluations`.",
        "metric": (
            "`loss` in nats per token, `bits_per_byte`, the accuracies `acc`, `acc_norm` and "
            "`exact_match` from 0 to 1, or a name that the harness or your own function gives."
        ),
        "value": "The run's score, in the metric's unit.",
        "items": "The number of items, such as documents or questions, that were scored.",
    },
)
MEASURE = some(VALUES.columns, ["evaluation", "metric"])
POINT = {
    **MEASURE,
    "entry": "Only with `lines` under `horizon`: the entry of that.",
    "line": (
        "All the names of a sweep's line. A fine-tune has its stage's name, and the model that "
        "it started from is `base`."
    ),
    "horizon": "The sweep's budget, as the study gives it. For a fine-tune it is empty.",
    "tokens": "The tokens that were trained on. For `base` it is 0.",
}
UNIT = {
    "unit": "The metric's unit. It is empty for a share, and for your own function's metrics.",
    "better": "1 if more of the metric is better, -1 if less is, and 0 if that is not known.",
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
        **UNIT,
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
    "their budgets are equal. A fine-tune is compared with the model that it started from, "
    "and with other fine-tunes.",
    {
        **MEASURE,
        "a b": "The two lines, as `line` names them.",
        "horizon": POINT["horizon"],
        "tokens": "The tokens that b trained on.",
        "seeds items": "The numbers of seeds and of items that both share.",
        "gap": "The score of b minus that of a, in the metric's unit.",
        **ends("gap", "It is paired by seed and item, and empty with one seed."),
        **VERDICT,
        "verdict": (
            "Whether b is `better` or `worse`, or where `better` is 0 `higher` or `lower`, or "
            "else `undecided`. It is corrected for the number of evaluations."
        ),
        **UNIT,
    },
)
CHANGES = Meanings(
    "evaluations_changes",
    "A row for each metric and each completed fine-tune of a pretrained model. Of a winner with "
    "`winner_seeds`, it has only those.",
    {
        **MEASURE,
        "line configuration seed winner": "As in the table `finetune`.",
        "gain": "By how much the run lowered the loss on its own held-out rows, in nats.",
        "change": "Its score minus that of the model that it started from.",
    },
)
TABLES = (
    VALUES,
    BEST,
    SEEDS,
    GAPS,
    CHANGES,
    audit_of("evaluations", "The entry of `evaluations`."),
)
