"""What a study's results say of the outside runs that it lists.

It gives each run's last figures and ranks none, since a log does not say whether two runs had the
same tokenizer and validation text.
"""

from collections.abc import Iterator

import pandas as pd

from trunkline.report.prose import Answer, Doubt, NextStep, Tables, count, escape, number, table

MOST_SHOWN = 20


def _opening(runs: pd.DataFrame) -> Iterator[str]:
    words = (
        f"**The study shows {count(len(runs), 'run')} from elsewhere, and ranks none.** Trunkline "
        "has not checked their settings, data or tokenizers, so they enter no fit or comparison."
    )
    losses = runs["val_loss"].dropna()
    if len(losses):
        ends = dict.fromkeys(f"{loss:.4f}" for loss in (losses.min(), losses.max()))
        words += (
            f" The last validation loss is {' to '.join(ends)}, in the {count(len(losses), 'run')} "
            "that logged one."
        )
    yield Answer(words)
    yield Doubt(
        "Two losses can be compared only if both runs had the same tokenizer and validation text, "
        "which a log does not say."
    )
    yield NextStep(
        "To compare the models, score each on the same text, in bits per byte: "
        "`trunkline evaluate MODEL held_out.jsonl`."
    )
    lacking = int(runs["tokens"].isna().sum())
    if lacking:
        yield NextStep(
            f"A sweep's table and figure leave out {count(lacking, 'run')} without both a "
            "validation loss and a count of tokens. If only the count is missing, give that entry "
            "of `imported` its `tokens_per_step`."
        )


def imported_section(tables: Tables) -> Iterator[str]:
    runs = tables("imported_runs")
    yield "## Imported runs"
    yield from _opening(runs)
    yield "These are the last figures in each run's log. Losses are in nats per token."
    yield table(
        ["run", "last step", "tokens", "mean of the last losses", "validation loss"],
        (
            [escape(row["run"]), *(number(row[key], ",.0f") for key in ("last_step", "tokens"))]
            + [number(row[key], ".4f") for key in ("tail_loss", "val_loss")]
            for row in runs.head(MOST_SHOWN).to_dict("records")
        ),
    )
    if len(runs) > MOST_SHOWN:
        yield f"`imported_runs.csv` has the other {len(runs) - MOST_SHOWN:,}."
