"""Tokenizers: a byte-level BPE trained on the corpus, or a pretrained one.

Either is made once and kept in the store for good, since identities name it by its specification.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from trunkline.base.errors import InputError, first_line
from trunkline.base.progress import say
from trunkline.data.documents import check_unchanged
from trunkline.inputs.hub import hub_failure
from trunkline.inputs.models import refuse_adapter
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import Folder
from trunkline.spec.recipes import FolderSource, HubSource, Pretrained, Recipe, TrainedTokenizer
from trunkline.store.entries import check_entry, new_entry, read_json, write_json
from trunkline.store.store import Store

EOS = "<|endoftext|>"


class Encoder:
    """A tokenizer from the store."""

    def __init__(self, folder: Path) -> None:
        check_entry(folder)
        self.folder = folder
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        # A document that spells out a special token is still only text.
        self.tokenizer.encode_special_tokens = True
        self.eos: int = read_json(folder, "meta.json")["eos"]
        self.vocab_size: int = self.tokenizer.get_vocab_size()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encoded]


def _stored(store: Store, spec: Recipe, make: Callable[[Path], int]) -> Encoder:
    """Open a stored tokenizer, and make it first if it is missing.

    `make` fills a folder, and returns the id of the end-of-text token.
    """
    path = store.tokenizer_path(spec.identity)
    with store.lock(spec.identity):
        if not path.is_dir():
            with new_entry(path) as folder:
                write_json(folder / "meta.json", {"recipe": spec.plain(), "eos": make(folder)})
    return Encoder(path)


def fetch_tokenizer(
    store: Store, spec: Pretrained, place: str, local: Folder | None = None
) -> Encoder:
    return _stored(store, spec, lambda folder: _fetch(spec, local, folder, place))


def saved_encoder(model: Path, entry: Path, place: str) -> Encoder:
    """Make an entry outside the store of the tokenizer that lies beside a model."""
    if not any(model.glob("tokenizer*")):
        raise InputError(f"{place}: the run that it starts from has saved no tokenizer")
    with new_entry(entry) as folder:
        eos = _fetch(FolderSource(sha256=""), Folder(path=model, files=[]), folder, place)
        write_json(folder / "meta.json", {"eos": eos})
    return Encoder(entry)


def ensure_tokenizer(job: DataJob, sample: Callable[[int], Iterable[str]]) -> Encoder:
    """Get the job's tokenizer. To train one, `sample` gives about so many bytes of text."""
    store, spec = Store(job.store), job.recipe.tokenizer
    assert spec
    if isinstance(spec, Pretrained):
        return fetch_tokenizer(store, spec, job.place, job.tokenizer_folder)

    def make(folder: Path) -> int:
        eos = _train(spec, sample(spec.sample_bytes), folder, job.place)
        check_unchanged(job.files)
        return eos

    return _stored(store, spec, make)


def _train(spec: TrainedTokenizer, texts: Iterable[str], folder: Path, place: str) -> int:
    say(f"training a tokenizer of {spec.vocab_size:,} tokens")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=spec.vocab_size,
        special_tokens=[EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    size = tokenizer.get_vocab_size()
    if size != spec.vocab_size:
        raise InputError(
            f"{place}: the corpus is too small for a vocabulary of {spec.vocab_size:,}: it gives "
            f'{size:,} tokens. Add text, or lower the tokenizer\'s "vocab_size".'
        )
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    return int(tokenizer.get_vocab()[EOS])


def located(spec: Pretrained, local: Folder | None) -> tuple[str, dict[str, Any]]:
    """Return the name and the options to give to Transformers' `from_pretrained`."""
    if isinstance(spec, HubSource):
        return spec.hub, {"revision": spec.revision, "trust_remote_code": False}
    assert local
    check_unchanged(local.files)
    refuse_adapter(local.path, "the model")
    return str(local.path), {"trust_remote_code": False}


def _fetch(spec: Pretrained, local: Folder | None, folder: Path, place: str) -> int:
    from transformers import AutoTokenizer

    name, options = located(spec, local)
    say(f"fetching the tokenizer of {name}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # A damaged file fails in whichever library reads it.
        action = f"fetch the tokenizer of {name}"
        if local:
            raise InputError(f"{place}: cannot {action}: {first_line(error)}") from None
        raise hub_failure(error, action, place) from None
    if tokenizer.eos_token_id is None:
        raise InputError(f"{place}: the tokenizer of {name} has no end-of-text token")
    tokenizer.save_pretrained(folder)
    check_unchanged(local.files if local else [])
    return int(tokenizer.eos_token_id)
