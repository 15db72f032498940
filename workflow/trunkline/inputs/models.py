"""A study's pretrained models: what identifies them, and what their configs say.

A model on the Hub is known by its pinned commit. One in a folder is known by two digests, of its
weights and of its tokenizer. Planning reads sizes, stop tokens and chat templates straight from a
model's small files, without Transformers.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trunkline.base.errors import AbsentError, InputError
from trunkline.base.folders import typed_path
from trunkline.inputs.files import Digests, described
from trunkline.inputs.hub import CONFIG, Pins, hub_file
from trunkline.inputs.known import Known, key_of
from trunkline.spec.base import digest
from trunkline.spec.files import GENERATION_CONFIG, TOKENIZER, WEIGHTS, Folder
from trunkline.spec.load import short_path
from trunkline.spec.recipes import FolderSource, HubSource, Pretrained, RunSource
from trunkline.spec.sources import FolderName, HubName

TEMPLATES = ("tokenizer_config.json", "chat_template.jinja")


class Models:
    def __init__(self, pins: Pins, digests: Digests, known: Known) -> None:
        self._pins, self._digests, self._known = pins, digests, known
        self._found: dict[HubName | FolderName, tuple[Pretrained, Pretrained]] = {}
        self._configs: dict[Pretrained | RunSource, dict[str, Any]] = {}
        self._templates: dict[Pretrained, str] = {}
        # Where each model or tokenizer that is known by its content lies.
        self.folders: dict[str, Folder] = {}

    def resolve(self, name: HubName | FolderName, place: str) -> tuple[Pretrained, Pretrained]:
        """Identify the model and the tokenizer that a study's name stands for."""
        if name not in self._found:
            self._found[name] = self._resolve(name, place)
        return self._found[name]

    def _resolve(self, name: HubName | FolderName, place: str) -> tuple[Pretrained, Pretrained]:
        text = name.hub if isinstance(name, HubName) else name.folder
        folder = typed_path(text).absolute()
        key = key_of("model", text)
        if isinstance(name, HubName):
            # Transformers itself takes a folder of that name in preference to the Hub.
            if not (folder.is_dir() or self._known.was_a_folder(key)):
                source = self._pins.pin(name.hub, name.revision, place)
                return source, source
            if name.revision:
                raise InputError(f'{place}: "{text}" is a folder here, which has no "revision"')
        sums, _ = self._known.of_files(key, lambda: (self._sums(folder, text, place), None))
        return FolderSource(sha256=sums[0]), FolderSource(sha256=sums[1])

    def _sums(self, folder: Path, text: str, place: str) -> list[str]:
        """Check a model's folder, and compute the digests of its weights and its tokenizer."""
        if not folder.is_dir():
            raise AbsentError(f'{place}: "{text}" is no folder (looked for {folder})')
        for pattern, what in (
            ("config.json", "config.json"),
            ("model*.safetensors", "weights in the safetensors format"),
            ("tokenizer*", "tokenizer"),
        ):
            if not any(folder.glob(pattern)):
                raise InputError(f'{place}: "{text}" has no {what}. Use save_pretrained.')
        refuse_adapter(folder, place)
        _read_config(folder / CONFIG)
        return [self._source(folder, patterns).sha256 for patterns in (WEIGHTS, TOKENIZER)]

    def _source(self, folder: Path, patterns: tuple[str, ...]) -> FolderSource:
        source, place = folder_source(folder, patterns, self._digests)
        self.folders.setdefault(source.identity, place)
        self._known.list_files(source.sha256, place.files)
        return source

    def add_run(self, run: RunSource, config: dict[str, Any]) -> None:
        self._configs[run] = config

    def config(self, model: object) -> dict[str, Any]:
        """Read a model's config. It is empty for random weights, or with no Hub in reach."""
        if isinstance(model, Pretrained) and model not in self._configs:
            key = key_of("config", model.identity)
            self._configs[model] = self._known.lasting(key, lambda: self._json(model, CONFIG))
        return self._configs[model] if isinstance(model, Pretrained | RunSource) else {}

    def _file(self, source: Pretrained, name: str) -> Path | None:
        if isinstance(source, HubSource):
            return hub_file(source, name)
        folder = self.folders.get(source.identity)
        return folder.path / name if folder and (folder.path / name).is_file() else None

    def _json(self, source: Pretrained, name: str) -> dict[str, Any]:
        path = self._file(source, name)
        return _read_config(path) if path else {}

    def stop_tokens(self, model: object) -> list[int]:
        """List the ids that end a turn in a model's generation config, unless only EOS does."""
        if not isinstance(model, Pretrained):
            return []
        key = key_of("generation", model.identity)
        if isinstance(model, HubSource):
            config = self._known.lasting(key, lambda: self._json(model, GENERATION_CONFIG))
        else:
            # A folder's digest leaves this file out, so its note can only stand in.
            config = self._known.of_files(key, lambda: self._generation(model))[0]
        ids = _ids(config.get("eos_token_id"))
        is_only_eos = len(ids) == 1 and ids == _ids(self.config(model).get("eos_token_id"))
        return [] if is_only_eos else ids

    def _generation(self, model: FolderSource) -> tuple[dict[str, Any], None]:
        if model.identity not in self.folders:
            raise AbsentError(f"the model's {GENERATION_CONFIG} is not here")
        return self._json(model, GENERATION_CONFIG), None

    def template(self, tokenizer: Pretrained, stored: Path) -> str:
        """Read the files that may hold a chat template. `stored` is the tokenizer's entry."""
        if tokenizer not in self._templates:
            paths: Iterable[Path | None] = (stored / name for name in TEMPLATES)
            if not stored.is_dir():
                paths = (self._file(tokenizer, name) for name in TEMPLATES)
            found = (path for path in paths if path and path.is_file())
            self._templates[tokenizer] = "".join(
                path.read_text("utf-8", "replace") for path in found
            )
        return self._templates[tokenizer]


def folder_source(
    folder: Path, patterns: tuple[str, ...], digests: Digests
) -> tuple[FolderSource, Folder]:
    """Identify a folder's matching files by one digest, and say where they lie."""
    paths = sorted({path for name in patterns for path in folder.glob(name) if path.is_file()})
    files = [described(path, "text", digests) for path in paths]
    source = FolderSource(sha256=digest([[file.path.name, file.sha256] for file in files]))
    return source, Folder(path=folder, files=files)


def refuse_adapter(folder: Path, place: str) -> None:
    """Refuse an adapter beside a model: Transformers would load it, and no identity has it."""
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f'{place}: "{short_path(folder)}" holds an adapter (adapter_config.json) beside its '
            "model. Move the adapter out, or merge it and save the result to a folder of its own."
        )


def _ids(given: Any) -> list[int]:
    listed = given if isinstance(given, list) else [given]
    return sorted({item for item in listed if isinstance(item, int)})


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
        if isinstance(config, dict):
            return config
        cause = "expected one object"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InputError(f"{short_path(path)}: not a model's config: {cause}")
