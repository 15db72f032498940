"""The step that fetches from the Hub, so that no other one needs a network."""

import json
from pathlib import Path

from trunkline.base.errors import InfrastructureError, InputError, first_line
from trunkline.base.progress import say
from trunkline.data.tokenizer import fetch_tokenizer
from trunkline.spec.combinations import model_sizes
from trunkline.spec.jobs import FetchJob
from trunkline.store.rates import save_rate
from trunkline.store.store import Store

# No pickled weights, and none of the copies in other formats that a repository may hold.
MODEL_FILES = ["config.json", "generation_config.json", "model*.safetensors*"]


def fetch(job: FetchJob) -> None:
    """Fetch a tokenizer into the store, or a model into the Hub client's cache."""
    store, source = Store(job.store), job.source
    if not job.weights:
        fetch_tokenizer(store, source, job.place)
        return
    from huggingface_hub import snapshot_download

    say(f"fetching the weights of {source.hub}, unless they are here")
    try:
        folder = snapshot_download(source.hub, revision=source.revision, allow_patterns=MODEL_FILES)
    except Exception as error:  # The client's network errors share no class across its versions.
        cause = first_line(error)
        raise InfrastructureError(f"{job.place}: cannot fetch {source.hub}: {cause}") from None
    files = list(Path(folder).glob("model*.safetensors"))
    if not files:
        raise InputError(f"{job.place}: {source.hub} has no weights in the safetensors format")
    config = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    # A bound, for the jobs' memory: two bytes is the least that a weight takes.
    parameters = sum(file.stat().st_size for file in files) // 2
    save_rate(store, source.identity, model_sizes(config) | {"parameters": parameters})
