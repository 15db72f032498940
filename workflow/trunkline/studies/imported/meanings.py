"""What the columns of the imported runs' tables mean."""

from trunkline.report.meanings import Meanings, audit_of

RUNS = Meanings(
    "imported_runs",
    "A row for each [run that was trained elsewhere](logs.md#in-a-study). Its losses are as its "
    "log has them, which is usually in nats per token.",
    {
        "name": "The entry of `imported`.",
        "run": "The entry's name, followed by the run's own if the entry has several runs.",
        "attempts": "The number of attempts. A new one begins where the log's step goes back.",
        "last_step": "The last step in the log.",
        "losses": "The number of training losses in the log.",
        "tail_loss": (
            "The mean of the last training losses: ten or a hundredth of them, whichever is more, "
            "and at most half."
        ),
        "val_loss": "The last validation loss.",
        "tokens": "The tokens trained up to that loss, from the log or from `tokens_per_step`.",
    },
)
CURVES = Meanings(
    "imported_curves",
    "A row for each point that the figure draws. A long curve keeps only the lowest and the "
    "highest point of each stretch, and `trunkline import` gives all points.",
    {
        "run": RUNS.columns["run"],
        "attempt": "The attempt, counted from 1.",
        "metric": "The name of the training or validation loss.",
        "step": "The step.",
        "value": "The logged value. It is empty if it was not finite.",
    },
)
TABLES = (RUNS, CURVES, audit_of("imported", "The run, with `(imported)` after its name."))
