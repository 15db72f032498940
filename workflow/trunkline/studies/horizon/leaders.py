"""The best runs of an unfinished sweep, for `trunkline status`."""

from collections.abc import Iterator

from trunkline.store.store import Named, Store
from trunkline.studies.horizon.analysis.winners import tuning_runs
from trunkline.studies.horizon.columns import (
    by_line,
    line_label,
    loss_words,
    ranked,
    settings_label,
    varied_columns,
)
from trunkline.studies.horizon.tables import runs_table


def leaders(store: Store, named: list[Named]) -> Iterator[str]:
    """For each line, the best single run at the longest horizon that it has reached."""
    runs = tuning_runs(ranked(runs_table(named, store)))
    settings = ["lr", *varied_columns(runs)]
    for names, line in by_line(runs.dropna(subset="loss")):
        stage = line[line["horizon"] == line["horizon"].max()]
        best = stage.sort_values("loss", kind="stable").to_dict("records")[0]
        yield (
            f"{line_label(names)}: {loss_words(runs)} {best['loss']:.4f} after "
            f"{best['tokens']:,} tokens with {settings_label(best, settings)}, "
            f"the best of {len(stage):,} run(s) of that length"
        )
