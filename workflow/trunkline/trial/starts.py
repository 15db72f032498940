"""The model that a run starts from, as a folder that Transformers loads.

TRL, a user's script and continued pretraining take their model that way. A stored run is exported
into the attempt's scratch space first, which also merges an adapter and adds the chat template that
it has learnt.
"""

from pathlib import Path

from trunkline.base.progress import say
from trunkline.base.startup import large_module, release_memory
from trunkline.data.fetch import fetched_model
from trunkline.spec.recipes import FolderSource, HubSource, RunSource
from trunkline.spec.training_jobs import FinetuneJob, PretrainJob, ScriptJob
from trunkline.store.store import Store


def start_folder(job: FinetuneJob | ScriptJob | PretrainJob, scratch: Path) -> Path | None:
    """Find or write the folder, unless the run starts from no weights that exist."""
    model, store = job.recipe.start, Store(job.store)
    if isinstance(model, HubSource):
        return fetched_model(job, model)
    if isinstance(model, FolderSource):
        return job.model_folder
    if not isinstance(model, RunSource):
        return None
    say(f"starting from {model.run[:12]}")
    export = large_module("trunkline.train.export").export_run
    export(
        store, store.read(model.run), scratch / "model", base=job.model_folder, one_document=True
    )
    release_memory()
    return scratch / "model"
