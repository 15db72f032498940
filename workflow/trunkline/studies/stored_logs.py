"""What a stored run has logged, in the form of any other tool's log."""

from collections.abc import Collection, Iterator, Sequence

import pandas as pd

from trunkline.analysis.columns import by_line, compared_columns, settings_label, tuned_columns
from trunkline.importing.logs.runs import LoggedRun
from trunkline.report.findings import result_run
from trunkline.report.looks import Look, joined
from trunkline.report.prose import if_there
from trunkline.store.store import Record, Store
from trunkline.studies.finetune.tables import tuned_in, with_labels
from trunkline.studies.horizon.audit import history_run
from trunkline.studies.horizon.figures import palette_of
from trunkline.tables.folder import TableFolder

# A stored run is named by so many digits of its identity.
NAMED = 12


def stored_runs(store: Store, record: Record) -> Iterator[LoggedRun]:
    """Yield the log of a sweep's run, of a fine-tune, or of each arm of a pair."""
    name, kind = record.identity[:NAMED], record.recipe["kind"]
    if kind == "pretrain":
        yield history_run(name, store, record.identity)
    elif kind in ("finetune", "script"):
        yield result_run(name, record.result)
    elif kind == "pair":
        yield from (result_run(f"{name}, arm {arm}", record.result[arm]) for arm in "ab")


def _described(runs: pd.DataFrame, settings: list[str], shown: Collection[str]) -> dict[str, str]:
    """Name the shown runs of a table by their lines, and by the settings that tell them apart."""
    rows = runs[runs["identity"].str[:NAMED].isin(shown)].drop_duplicates("identity")
    parts = [part for part in compared_columns(runs) if runs[part].nunique() > 1]
    apart = [name for name in settings if rows[name].nunique(dropna=False) > 1 or len(rows) == 1]
    names = (
        (
            row["identity"],
            joined(dict.fromkeys(row[part] for part in parts)),
            settings_label(row, apart),
        )
        for row in rows.to_dict("records")
    )
    return {key[:NAMED]: ", ".join(filter(None, words)) or key[:NAMED] for key, *words in names}


def as_in_the_study(runs: Sequence[LoggedRun], tables: TableFolder) -> dict[str, Look]:
    """Rename stored runs after their rows in a study's tables, and give them its colours."""
    looks: dict[str, Look] = {}
    for name, settings in (("horizon_runs", ["horizon"]), ("finetune", [])):
        table = if_there(tables, name)
        if table is None:
            continue
        is_sweep = name == "horizon_runs"
        table = (
            table
            if is_sweep
            else with_labels(table).drop(columns=["model", "tokenizer"], errors="ignore")
        )
        tuned = tuned_columns(table) if is_sweep else tuned_in(table)
        names = _described(
            table,
            [*settings, *filter(table.__contains__, tuned), "seed"],
            [run.name for run in runs],
        )
        palette = palette_of(table)
        of_lines = {
            key[:NAMED]: palette.shaded(n) for n, rows in by_line(table) for key in rows["identity"]
        }
        for run in (run for run in runs if run.name in names and names[run.name] not in looks):
            look, run.name = of_lines[run.name], names[run.name]
            alike = sum(other.colour == look.colour for other in looks.values())
            looks[run.name] = look.restyled(alike) if alike else look
    return looks
