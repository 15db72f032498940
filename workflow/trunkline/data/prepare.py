"""The job that turns a corpus into tokens in the store."""

from trunkline.data.chat import write_chat
from trunkline.data.documents import check_unchanged
from trunkline.data.stream import write_stream
from trunkline.plan.jobs import DataJob
from trunkline.progress import say
from trunkline.store.entries import (
    DamagedEntryError,
    check_entry,
    new_entry,
    read_json,
    remove_entry,
    write_json,
)
from trunkline.store.store import Store


def prepare(job: DataJob) -> None:
    """The caller holds the data's lock."""
    path = Store(job.store).data_path(job.identity)
    try:
        check_entry(path)
    except DamagedEntryError:
        remove_entry(path)
        check_unchanged(job.files)
        with new_entry(path) as folder:
            counts = (write_stream if job.recipe.kind == "stream" else write_chat)(job, folder)
            sizes = {file.name: file.stat().st_size for file in folder.glob("*.bin")}
            meta = {"recipe": job.recipe.plain(), "bytes": sizes, **counts}
            write_json(folder / "meta.json", meta)
            check_unchanged(job.files)
    meta = read_json(path, "meta.json")
    job.check(meta)
    say(f"ready: {meta['train_tokens']:,} training tokens")
