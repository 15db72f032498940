"""A study's pretrained models: what identifies them, and what their configs say."""

import json
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.files import Digests, described
from trunkline.inputs.hub import Pins, hub_config
from trunkline.spec.base import digest
from trunkline.spec.jobs import Folder
from trunkline.spec.load import short_path
from trunkline.spec.recipes import FolderSource, HubSource, Pretrained
from trunkline.spec.sources import FolderName, HubName

WEIGHTS = ("config.json", "model*.safetensors", "model.safetensors.index.json")
TOKENIZER = (
    *("tokenizer*", "*.model", "vocab*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*"),
)


class Models:
    def __init__(self, pins: Pins, digests: Digests) -> None:
        self._pins, self._digests = pins, digests
        self._found: dict[HubName | FolderName, tuple[Pretrained, Pretrained]] = {}
        self._configs: dict[Pretrained, dict[str, Any]] = {}
        # Where each model or tokenizer that is known by its content lies.
        self.folders: dict[str, Folder] = {}

    def resolve(self, name: HubName | FolderName, place: str) -> tuple[Pretrained, Pretrained]:
        """The model and its tokenizer."""
        if name not in self._found:
            self._found[name] = self._resolve(name, place)
        return self._found[name]

    def _resolve(self, name: HubName | FolderName, place: str) -> tuple[Pretrained, Pretrained]:
        text = name.hub if isinstance(name, HubName) else name.folder
        folder = Path(text).expanduser().absolute()
        if isinstance(name, HubName):
            # Transformers itself takes a folder of that name in preference to the Hub.
            if not folder.is_dir():
                source = self._pins.pin(name.hub, name.revision, place)
                return source, source
            if name.revision:
                raise InputError(f'{place}: "{text}" is a folder here, which has no "revision"')
        if not folder.is_dir():
            raise InputError(f'{place}: "{text}" is no folder (looked for {folder})')
        for pattern, what in (
            ("config.json", "config.json"),
            ("model*.safetensors", "weights in the safetensors format"),
            ("tokenizer*", "tokenizer"),
        ):
            if not any(folder.glob(pattern)):
                raise InputError(f'{place}: "{text}" has no {what}. Use save_pretrained.')
        model = self._source(folder, WEIGHTS)
        self._configs[model] = _read_config(folder / "config.json")
        return model, self._source(folder, TOKENIZER)

    def _source(self, folder: Path, patterns: tuple[str, ...]) -> FolderSource:
        paths = sorted({path for name in patterns for path in folder.glob(name) if path.is_file()})
        files = [described(path, "text", self._digests) for path in paths]
        source = FolderSource(sha256=digest([[file.path.name, file.sha256] for file in files]))
        self.folders.setdefault(source.identity, Folder(path=folder, files=files))
        return source

    def config(self, model: object) -> dict[str, Any]:
        """A model's config, which is empty for random weights and if the Hub cannot be reached."""
        if isinstance(model, HubSource) and model not in self._configs:
            path = hub_config(model)
            self._configs[model] = _read_config(path) if path else {}
        return self._configs[model] if isinstance(model, Pretrained) else {}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
        if isinstance(config, dict):
            return config
        cause = "expected one object"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InputError(f"{short_path(path)}: not a model's config: {cause}")
