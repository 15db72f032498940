"""A stored run's weights as a model again: for the built-in metrics, or for a user's function."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from trunkline.base.errors import InputError
from trunkline.evaluate.codings import stored_coding, stored_encoder, transformers_coding
from trunkline.evaluate.likelihood import TorchModel
from trunkline.evaluate.scores import Coding
from trunkline.spec.parts import FreshModel, PretrainModel
from trunkline.spec.recipes import (
    FinetuneRecipe,
    FolderSource,
    HubSource,
    Pretrained,
    PretrainRecipe,
)
from trunkline.store.prepared import require_prepared
from trunkline.store.store import WEIGHTS_FILE, Record, Store
from trunkline.train.export import CONFIG, export_run, kept_weights, write_llama, write_tokenizer
from trunkline.train.llama import Llama


class StoredRun:
    """One run of a sweep or one fine-tune. Transformers is imported only where it is needed.

    `tokenizer` is the study's for a run on token files, and `build` makes a user's own model.
    `base` is the folder of the model that a fine-tune started from, if the study names one.
    """

    def __init__(
        self,
        store: Store,
        record: Record,
        device: torch.device,
        place: str,
        tokenizer: HubSource | None = None,
        build: Callable[[], nn.Module] | None = None,
        base: Path | None = None,
    ) -> None:
        self.store, self.record, self.device, self.place = store, record, device, place
        self._build, self._base = build, base
        kind = PretrainRecipe if record.recipe["kind"] == "pretrain" else FinetuneRecipe
        self.recipe: PretrainRecipe | FinetuneRecipe = kind.model_validate(record.recipe)
        self._tokenizer = self.recipe.data.tokenizer or tokenizer

    @functools.cached_property
    def weights(self) -> Path:
        return kept_weights(self.store, self.record)

    @property
    def _context(self) -> int | None:
        """None for a fine-tune, which reads as much as its model's config allows."""
        return self.recipe.model.context if isinstance(self.recipe, PretrainRecipe) else None

    @property
    def _has_its_own_tokenizer(self) -> bool:
        """Whether its tokenizer has all its own settings, as a fine-tune's pretrained one does."""
        return isinstance(self.recipe, FinetuneRecipe) and isinstance(self._tokenizer, Pretrained)

    @property
    def _is_users_module(self) -> bool:
        return isinstance(self.recipe, PretrainRecipe) and "model" in self.recipe.functions

    def _with_weights(self, model: nn.Module) -> Any:
        model.load_state_dict(load_file(self.weights / WEIGHTS_FILE))
        return model.to(self.device).eval()

    def _users_module(self) -> Any:
        if self._build is None:
            raise InputError(
                f"{self.place}: only your own code builds this run's model, so list the "
                'evaluation under "evaluations" in its study'
            )
        return self._with_weights(self._build())

    def _from_folder(self, folder: Path) -> Any:
        from trunkline.evaluate.transformers_model import load_model

        return load_model(folder, self.device, self.recipe.precision, self.place)

    def _placed(self, model: Any) -> Any:
        from trunkline.evaluate.transformers_model import placed

        return placed(model, self.device, self.recipe.precision)

    def _saved_model(self) -> Any:
        """The Transformers model that its weights make, or None if they make none."""
        from trunkline.train import finetuned_weights as stored

        recipe = self.recipe
        if isinstance(recipe, FinetuneRecipe) and stored.holds_only_an_adapter(self.weights):
            origin = stored.adapter_origin(recipe, self.weights, self._base, self.place)
            return self._placed(stored.adapted_model(recipe, self.weights, origin))
        return self._from_folder(self.weights) if (self.weights / CONFIG).is_file() else None

    def _coding(self) -> Coding | None:
        if self._tokenizer is None:
            return None
        if self._has_its_own_tokenizer:
            return transformers_coding(self.tokenizer(), self.place)
        return stored_coding(self.store, self._tokenizer, self.place)

    def _of_our_trainer(self, recipe: PretrainRecipe) -> TorchModel:
        made = functools.partial(
            TorchModel,
            vocab_size=recipe.vocab_size,
            context=recipe.model.context,
            tokenizer=self._coding(),
            device=self.device,
            precision=recipe.precision,
        )
        if isinstance(recipe.model, PretrainModel):
            llama = self._with_weights(Llama(recipe.model, recipe.vocab_size))
            return made(body=llama, head=llama.head)
        module = self._users_module()

        def logits(tokens: Tensor) -> Tensor:
            output = module(tokens)
            return getattr(output, "logits", output)

        return made(body=logits, head=None)

    def scorable(self) -> TorchModel:
        """The model that the built-in metrics score."""
        if isinstance(self.recipe, PretrainRecipe) and not self.recipe.trainer:
            return self._of_our_trainer(self.recipe)
        model = self._saved_model()
        if model is None:
            raise InputError(
                f'{self.place}.trainer: what it left in "weights" is no Transformers model. Write '
                'it with save_pretrained, or score it with a "function", which gets the folder.'
            )
        from trunkline.evaluate.transformers_model import as_scorable

        return as_scorable(model, self._coding(), self._context, self.recipe.precision, self.place)

    def model(self, scratch: Path) -> Any:
        """What a function gets: a Transformers model, the user's own, or else its folder."""
        if self._is_users_module:
            return self._users_module()
        if not isinstance(self.recipe.model, PretrainModel):
            model = self._saved_model()
            return self.weights if model is None else model
        return self._as_transformers(scratch)

    def _as_transformers(self, scratch: Path) -> Any:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            export_run(self.store, self.record, Path(folder))
            return self._from_folder(Path(folder))

    def tokenizer(self, scratch: Path | None = None) -> Any:
        """The run's tokenizer as Transformers loads it, or None if that is not known."""
        from trunkline.evaluate.transformers_model import load_tokenizer

        if self._tokenizer is None:
            return None
        stored = stored_encoder(self.store, self._tokenizer, self.place).folder
        if self._has_its_own_tokenizer:
            return load_tokenizer(stored, self.place)
        context = self._context or self.record.recipe["max_length"]
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_tokenizer(stored, Path(folder), context)
            return load_tokenizer(Path(folder), self.place)


class BaseModel(StoredRun):
    """The model that a run starts from, read as that run's own would be."""

    def _with_weights(self, model: nn.Module) -> Any:
        return model.to(self.device).eval()

    def _as_transformers(self, scratch: Path) -> Any:
        assert isinstance(self.recipe, PretrainRecipe)
        assert isinstance(self.recipe.model, PretrainModel)
        weights = Llama(self.recipe.model, self.recipe.vocab_size).state_dict()
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_llama(self.store, self.recipe, weights, Path(folder))
            return self._from_folder(Path(folder))

    def _saved_model(self) -> Any:
        from trunkline.train.finetuned_weights import base_folder
        from trunkline.train.pretrained import Origin

        assert isinstance(self.recipe, FinetuneRecipe)
        model, folder = self.recipe.model, None
        if isinstance(model, FolderSource) and self._base:
            folder = base_folder(model, self._base, self.place)
        sizes = (0, 0)
        if isinstance(model, FreshModel):
            _, prepared = require_prepared(self.store, self.recipe.data.identity)
            sizes = (prepared["vocab_size"], self.recipe.max_length)
        origin = Origin(model, folder, self.place, self.recipe.seed, *sizes, self.store)
        return self._placed(origin.open(self.recipe.attention))
