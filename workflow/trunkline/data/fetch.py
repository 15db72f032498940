"""The step that fetches from the Hub, so that no other one needs a network.

A tokenizer goes into the store, and a model's weights into the Hub client's cache. A user's code
loads models by name, so `pinned_cache` gives it an offline cache in which each name leads to the
pinned commit.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.progress import say
from trunkline.data.tokenizer import fetch_tokenizer
from trunkline.inputs.hub import hub_failure
from trunkline.spec.combinations import model_sizes
from trunkline.spec.data_jobs import FetchJob
from trunkline.spec.jobs import Job
from trunkline.spec.recipes import HubSource
from trunkline.store.rates import save_rate
from trunkline.store.store import Store

# No pickled weights, and none of the copies in other formats that a repository may hold.
MODEL_FILES = ["config.json", "generation_config.json", "model*.safetensors*"]
# A user's command may also want the tokenizer, the templates and the model's own code.
COMMAND_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.safetensors"]
OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "consolidated*"]


def _download(job: FetchJob, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    name, revision = job.source.hub, job.source.revision
    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=OTHER_FORMATS
        )
    except Exception as error:  # The client's network errors share no class across its versions.
        raise hub_failure(error, f"fetch {name}", job.place) from None
    return Path(folder)


def fetch(job: FetchJob) -> None:
    """Fetch a tokenizer into the store, or a model into the Hub client's cache."""
    store, source = Store(job.store), job.source
    if not job.weights:
        fetch_tokenizer(store, source, job.place)
        return
    say(f"fetching the weights of {source.hub}, unless they are here")
    folder = _download(job, COMMAND_FILES if job.whole else MODEL_FILES)
    if job.whole:
        if not any(folder.rglob("*.safetensors")):
            _download(job, ["*.bin"])
        return
    files = list(folder.glob("model*.safetensors"))
    if not files:
        raise InputError(f"{job.place}: {source.hub} has no weights in the safetensors format")
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    # A bound, for the jobs' memory: two bytes is the least that a weight takes.
    parameters = sum(file.stat().st_size for file in files) // 2
    save_rate(store, source.identity, model_sizes(config) | {"parameters": parameters})


def fetched_model(job: Job, source: HubSource) -> Path:
    """Find the folder of a model that has been fetched for a job."""
    fetching = FetchJob.of(job, source, weights=True)
    return _download(fetching, COMMAND_FILES if fetching.whole else MODEL_FILES)


def fetch_models(job: Job) -> None:
    for model in job.hub_models:
        fetch(FetchJob.of(job, model, weights=True))


def pinned_cache(models: Sequence[HubSource], folder: Path) -> dict[str, str]:
    """Make a Hub cache of these models at their pinned commits, and return its variables.

    `folder` gets links into the real cache, and its `main` is the pinned commit. It has the real
    cache's datasets, and no other model.
    """
    if not models:
        return {}
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE).absolute()
    for model in models:
        name = f"models--{model.hub.replace('/', '--')}"
        (folder / name / "refs").mkdir(parents=True)
        for reference in {"main", *(path.name for path in (cache / name).glob("refs/*"))}:
            (folder / name / "refs" / reference).write_text(model.revision)
        for part in (cache / name).iterdir():
            if part.name != "refs":
                (folder / name / part.name).symlink_to(part)
    for dataset in cache.glob("datasets--*"):
        (folder / dataset.name).symlink_to(dataset)
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}
