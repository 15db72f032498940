"""`trunkline rows`: a fine-tune's first rows as the model will see them, with targets marked.

It reads the prepared rows if the store has them. Otherwise it tokenizes only the first 1,000 into a
temporary folder, or with `--all` prepares all of them in the store.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from trunkline.base.errors import InputError
from trunkline.cli.options import (
    AsJson,
    ConfigFiles,
    Overrides,
    chosen_study,
    print_json,
    print_safely,
)
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.jobs import write_job
from trunkline.studies.planner import Plan, make_plan

ROWS_COUNTED = 1000
OPEN, CLOSE = "⟦", "⟧"


def _readings(plan: Plan) -> Iterator[tuple[DataJob, int]]:
    """List each set of rows that a fine-tune or a variant reads, with each limit on length."""
    seen = set()
    for section in plan.sections.values():
        for run in [*section.runs, *(run for run, _ in section.pending)]:
            for identity, max_length in run.job.rows_read:
                if (identity, max_length) not in seen:
                    seen.add((identity, max_length))
                    yield section.data[identity], max_length


@contextmanager
def _tokenized(plan: Plan, job: DataJob, most: int | None) -> Iterator[Path]:
    """Yield a folder with the prepared rows, or else with the first `most` of them."""
    from trunkline.data.chat import write_first_rows
    from trunkline.store.entries import new_entry, write_json
    from trunkline.store.prepared import prepared_meta, require_prepared, shard_path
    from trunkline.worker.runner import run_job

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        is_prepared = prepared_meta(plan.store, job.identity)
        if most and not is_prepared:
            plan.store.create()
            with new_entry(Path(scratch, "rows")) as folder:
                write_json(folder / "meta.json", write_first_rows(job, folder, most))
            yield Path(scratch, "rows")
            return
        if not is_prepared:
            write_job(path := Path(scratch, "job.json"), job)
            run_job(path)
        yield shard_path(require_prepared(plan.store, job.identity)[0], 0)


def _look(plan: Plan, job: DataJob, max_length: int, count: int, whole: bool) -> dict[str, Any]:
    from trunkline.data.rows import HELD_OUT, ChatRows, first_rows
    from trunkline.data.tokenizer import Encoder
    from trunkline.store.entries import read_json

    assert job.recipe.tokenizer
    with _tokenized(plan, job, None if whole else max(count, ROWS_COUNTED)) as folder:
        encoder = Encoder(plan.store.tokenizer_path(job.recipe.tokenizer.identity))
        rows, meta = ChatRows(folder, max_length, False, 0), read_json(folder, "meta.json")
        found: dict[str, Any] = {"data": job.place, "max_length": max_length, **rows.counts}
        if meta["rows"] > rows.counts["conversations"]:
            found["of_conversations"] = meta["rows"]
        found["validation"] = None
        if job.recipe.validates:
            found["validation"] = ChatRows(folder, max_length, False, 0, HELD_OUT).counts
        return found | {"first": first_rows(rows, encoder, count)}


def _count_words(counts: dict[str, Any]) -> str:
    return (
        "{conversations:,} rows, of which {cut:,} are cut, and {without_targets:,} have no target "
        "and are left out"
    ).format(**counts)


def _print(found: dict[str, Any]) -> None:
    for row in found["first"]:
        print(f"--- {row['place']}: {row['tokens']:,} tokens, {row['targets']:,} targets")
        parts = (OPEN + s["text"] + CLOSE if s["target"] else s["text"] for s in row["stretches"])
        print_safely("".join(parts))
    print(f"\n{found['data']}, at max_length {found['max_length']:,}:")
    if "of_conversations" in found:
        print(
            f"Of {found['of_conversations']:,} rows, only the first are counted. Add --all for all."
        )
    print(f"Training has {_count_words(found)}.")
    if found["validation"]:
        print(f"Validation has {_count_words(found['validation'])}.")
    if found.get("left_out"):
        print(f"{found['left_out']:,} more are left out, as their label or weight marks them bad.")
    print(f"Targets stand between {OPEN} and {CLOSE}.\n")


def rows(
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="The rows to show.")] = 3,
    whole: Annotated[
        bool, typer.Option("--all", help="Tokenize and count all rows, not only the first 1,000.")
    ] = False,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show a fine-tune's first rows as the model will see them, and count what is left out."""
    plan = make_plan(*chosen_study(configfile, config))
    plan.require_inputs()
    found = [_look(plan, job, length, count, whole) for job, length in _readings(plan)]
    if not found:
        raise InputError(f'{plan.origin}: only "finetune" and "variants" have rows to show')
    if as_json:
        print_json({"rows": found})
        return
    for each in found:
        _print(each)
