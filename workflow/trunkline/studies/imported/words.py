"""What a study's results say of the outside runs that it lists."""

from collections.abc import Iterator

from trunkline.report.prose import Tables, count, escape, number, table

MOST_SHOWN = 20


def imported_section(tables: Tables) -> Iterator[str]:
    runs = tables("imported_runs")
    yield "## Imported runs"
    yield (
        f"The study lists {count(len(runs), 'run')} from elsewhere. Trunkline has not checked "
        "their recipes, data or tokenizers, so they enter no winner, fit or comparison."
    )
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
    lacking = int(runs["tokens"].isna().sum())
    if lacking:
        yield (
            f"- A sweep's table and figure leave out {count(lacking, 'run')} without both a "
            "validation loss and a count of tokens, which `tokens_per_step` can supply."
        )
    yield (
        "- These losses are in nats per token. They rank two runs, here or beside a sweep, only if "
        "both had the same tokenizer and validation text, which a log does not say. "
        "`trunkline evaluate` compares their models in bits per byte."
    )
