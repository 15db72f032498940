"""The best runs of an unfinished sweep of fine-tunes, for `trunkline status`."""

from collections.abc import Iterator

from trunkline.store.store import Named, Store
from trunkline.studies.finetune.runs import ranked_by, runs_and_winners


def leaders(store: Store, named: list[Named]) -> Iterator[str]:
    """For each line, the best single run so far."""
    runs, _ = runs_and_winners(store, named)
    measure = ranked_by(runs)
    for name, line in runs.dropna(subset=measure).groupby("line", sort=False):
        best = line.sort_values(measure, kind="stable").to_dict("records")[0]
        words = best["measure"] if measure == "score" else "validation loss"
        settings = f" with {best['configuration']}" if best["configuration"] else ""
        yield f"{name}: {words} {best[measure]:.4f}{settings}, the best of {len(line):,} run(s)"
