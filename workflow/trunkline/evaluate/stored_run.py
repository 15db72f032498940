"""A stored run's weights as a model again: for the built-in metrics, or for a user's function.

The recipe says how to load them: as our Llama, a user's module, a Transformers model, or a LoRA
adapter on its base. `scorable` gives the form that the metrics take, and `model` and `tokenizer`
what a function gets. `BaseModel` does the same for the model before training.
"""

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
from trunkline.spec.configs import unexpressed
from trunkline.spec.files import TOKENIZER
from trunkline.spec.parts import FreshModel, PretrainModel
from trunkline.spec.recipes import (
    RUN_RECIPES,
    FinetuneRecipe,
    FolderSource,
    HubSource,
    Pretrained,
    PretrainRecipe,
    TuningRecipe,
    run_recipe,
)
from trunkline.store.prepared import require_prepared
from trunkline.store.store import WEIGHTS_FILE, Record, Store
from trunkline.train.export import CONFIG, export_run, kept_weights, write_llama, write_tokenizer
from trunkline.train.models.chat_files import has_learnt_turns, with_a_template
from trunkline.train.models.llama import WithHead
from trunkline.train.objectives.auxiliary import with_auxiliary
from trunkline.train.user_code import plain_llama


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
        if record.recipe["kind"] not in RUN_RECIPES:
            kept_weights(store, record)
        self.recipe = run_recipe(record.recipe)
        self._tokenizer = self.recipe.tokenizer or tokenizer
        self._loaded = functools.cache(self._saved_model)

    @functools.cached_property
    def weights(self) -> Path:
        return kept_weights(self.store, self.record)

    @property
    def _context(self) -> int | None:
        """A sweep's context length. None for a fine-tune, which its model's config limits."""
        return self.recipe.model.context if isinstance(self.recipe, PretrainRecipe) else None

    @property
    def _has_its_own_tokenizer(self) -> bool:
        """Whether its tokenizer has all its own settings, as a fine-tune's pretrained one does."""
        if isinstance(self.recipe, PretrainRecipe):
            return self.recipe.keeps_its_tokenizer
        return isinstance(self._tokenizer, Pretrained)

    @property
    def _is_users_module(self) -> bool:
        return isinstance(self.recipe, PretrainRecipe) and "model" in self.recipe.functions

    @property
    def _is_our_llama(self) -> bool:
        return isinstance(self.recipe.model, PretrainModel)

    def _with_weights(self, model: nn.Module) -> Any:
        model.load_state_dict(load_file(self.weights / WEIGHTS_FILE))
        return model.to(self.device).eval()

    def _module(self) -> Any:
        """Build the model of a run that is no Transformers model, and give it the run's weights."""
        recipe = self.recipe
        assert isinstance(recipe, PretrainRecipe)
        if not recipe.model_functions:
            return self._with_weights(plain_llama(self.store, recipe))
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
        """Load the run's weights as a Transformers model, or return None if they are not one."""
        from trunkline.train import finetuned_weights as stored

        recipe = self.recipe
        if isinstance(recipe, FinetuneRecipe) and stored.holds_only_an_adapter(self.weights):
            origin = stored.adapter_origin(recipe, self.weights, self._base, self.place)
            return self._placed(stored.adapted_model(recipe, self.weights, origin))
        return self._from_folder(self.weights) if (self.weights / CONFIG).is_file() else None

    @functools.cached_property
    def _saved_tokenizer(self) -> Any:
        """The tokenizer that a user's trainer has saved beside its model, if it has."""
        is_handed_on = isinstance(self.recipe, TuningRecipe) and not self.recipe.tokenizer
        if not (is_handed_on or getattr(self.recipe, "trainer", None)):
            return None
        if not ((self.weights / CONFIG).is_file() and any(self.weights.glob("tokenizer*"))):
            return None
        from trunkline.evaluate.transformers_model import load_tokenizer

        return load_tokenizer(self.weights, f"{self.place}.trainer")

    def _coding(self) -> Coding | None:
        if self._saved_tokenizer is not None:
            return transformers_coding(self._saved_tokenizer, self.place)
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
            llama = self._module()
            return made(body=llama, head=llama.head)
        module = self._module()

        def logits(tokens: Tensor) -> Tensor:
            return with_auxiliary(module(tokens), module)[0]

        return made(body=logits, head=None)

    def _whole_model(self) -> Any:
        if self._loaded() is None:
            raise InputError(
                f'{self.place}.trainer: what it left in "weights" is no Transformers model. Write '
                'it with save_pretrained, or score it with a "function", which gets the folder.'
            )
        return self._loaded()

    def transformers_model(self, scratch: Path) -> Any:
        """Load a model that has the run's logits on any single document."""
        return self._as_transformers(scratch) if self._is_our_llama else self._whole_model()

    def scorable(self) -> TorchModel:
        """Load the model in the form that the built-in metrics score."""
        if self._is_our_llama or self._is_users_module:
            assert isinstance(self.recipe, PretrainRecipe)
            return self._of_our_trainer(self.recipe)
        model = self._whole_model()
        from trunkline.evaluate.transformers_model import as_scorable

        return as_scorable(model, self._coding(), self._context, self.recipe.precision, self.place)

    def model(self, scratch: Path) -> Any:
        """Load what a function gets: a Transformers model, the user's own, or else a folder."""
        if self._is_users_module:
            return self._module()
        if isinstance(self.recipe, PretrainRecipe) and unexpressed(self.recipe):
            return WithHead(self._module())
        if not self._is_our_llama:
            model = self._loaded()
            return self.weights if model is None else model
        return self._as_transformers(scratch)

    def _as_transformers(self, scratch: Path) -> Any:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            export_run(self.store, self.record, Path(folder), one_document=True)
            return self._from_folder(Path(folder))

    def tokenizer(self, scratch: Path | None = None) -> Any:
        """Load the run's tokenizer with the template that it has learnt, or None if not known."""
        tokenizer = self._tokenizer_as_stored(scratch)
        return with_a_template(tokenizer) if tokenizer and self._has_learnt_turns else tokenizer

    @property
    def _has_learnt_turns(self) -> bool:
        return self.recipe.kind != "script" and has_learnt_turns(self.store, self.record)

    def _tokenizer_as_stored(self, scratch: Path | None) -> Any:
        from trunkline.evaluate.transformers_model import load_tokenizer

        if self._saved_tokenizer is not None or self._tokenizer is None:
            return self._saved_tokenizer
        if self.recipe.kind == "script" and isinstance(self._tokenizer, FolderSource):
            from trunkline.train.finetuned_weights import base_folder

            # A script prepares its own rows, so the store has no copy.
            base = self._base and base_folder(self._tokenizer, self._base, self.place, TOKENIZER)
            return load_tokenizer(base.path, self.place) if base else None
        stored = stored_encoder(self.store, self._tokenizer, self.place).folder
        if self._has_its_own_tokenizer:
            return load_tokenizer(stored, self.place)
        context = self._context or self.record.recipe["max_length"]
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_tokenizer(stored, Path(folder), context)
            return load_tokenizer(Path(folder), self.place)


class BaseModel(StoredRun):
    """The model that a run starts from, read as that run's own would be."""

    _saved_tokenizer, _has_learnt_turns = None, False

    def _with_weights(self, model: nn.Module) -> Any:
        return model.to(self.device).eval()

    def _as_transformers(self, scratch: Path) -> Any:
        assert isinstance(self.recipe, PretrainRecipe)
        assert isinstance(self.recipe.model, PretrainModel)
        weights = plain_llama(self.store, self.recipe).state_dict()
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_llama(self.store, self.recipe, weights, Path(folder))
            return self._from_folder(Path(folder))

    def _saved_model(self) -> Any:
        from trunkline.train.finetuned_weights import base_folder
        from trunkline.train.pretrained import Origin

        model, folder = self.recipe.start, None
        if isinstance(model, FolderSource) and self._base:
            folder = base_folder(model, self._base, self.place)
        sizes = (0, 0)
        if isinstance(self.recipe, FinetuneRecipe) and isinstance(model, FreshModel):
            _, prepared = require_prepared(self.store, self.recipe.data.identity)
            sizes = (prepared["vocab_size"], self.recipe.max_length)
        fields = getattr(self.recipe.model, "config", {})
        # Unless they are our Llama's, a stored run's weights are as Transformers writes them.
        stored = map(self.store.weights_path, self.recipe.made_from)
        written = next((path for path in stored if (path / CONFIG).is_file()), None)
        origin = Origin(
            model, folder, self.place, self.recipe.seed, *sizes, self.store, written, fields
        )
        return self._placed(origin.open(getattr(self.recipe, "attention", "sdpa")))
