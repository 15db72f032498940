"""Loading a Transformers causal LM, with no full copy on any rank that keeps only shards.

Every rank builds the model without weights. The first alone opens the checkpoint, which stays
mapped from its files in its own type. Then layer by layer the weights get their type, go to all
ranks and are handed to `keep`, which may shard them.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedModel,
    logging,
)
from transformers.utils import cached_file

from trunkline.base.errors import InfrastructureError, InputError, TrunklineError, first_line
from trunkline.data.documents import check_unchanged
from trunkline.data.tokenizer import located
from trunkline.spec.combinations import dropouts
from trunkline.spec.configs import fresh_config, llama_config
from trunkline.spec.files import Folder
from trunkline.spec.parts import FreshModel, Lora, PretrainModel
from trunkline.spec.recipes import Pretrained, PretrainRecipe, RunSource
from trunkline.store.entries import check_entry
from trunkline.store.store import WEIGHTS_FILE, Store
from trunkline.train import grouped_keys
from trunkline.train.models import lora as adapters
from trunkline.train.models.as_transformers import transformers_weights
from trunkline.train.ranks import Ranks

HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Origin:
    """Where a model's first weights come from."""

    model: FreshModel | Pretrained | RunSource | None
    folder: Folder | None
    place: str
    # For random weights.
    seed: int = 0
    vocab_size: int = 0
    positions: int = 0
    # For those of a sweep's run.
    store: Store | None = None
    # For those of any other run: where that has been exported.
    exported: Path | None = None
    # Fields of its config. Without a `model` they are all that it has, and its weights are random.
    fields: Mapping[str, Any] = field(default_factory=dict)

    def _stored_run(self) -> tuple[PretrainRecipe, Path]:
        assert isinstance(self.model, RunSource) and self.store
        recipe = PretrainRecipe.model_validate(self.store.read(self.model.run).recipe)
        return recipe, self.store.weights_path(self.model.run)

    def _open_stored_run(self, options: dict[str, Any]) -> PreTrainedModel:
        recipe, folder = self._stored_run()
        assert isinstance(recipe.model, PretrainModel)
        check_entry(folder)
        weights = transformers_weights(recipe.model, load_file(folder / WEIGHTS_FILE))
        weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
        model = AutoModelForCausalLM.from_config(self.config(), **options)
        model.load_state_dict(weights)
        return model.eval()

    @property
    def pretrained(self) -> bool:
        """Whether it is read from files that Transformers has written."""
        return isinstance(self.model, Pretrained) or bool(self.exported)

    @contextmanager
    def _reading(self) -> Iterator[tuple[str, dict[str, Any]]]:
        name, options = str(self.exported), dict[str, Any](trust_remote_code=False)
        if isinstance(self.model, Pretrained):
            name, options = located(self.model, self.folder)
        try:
            yield name, options
        except TrunklineError:
            raise
        except Exception as error:  # A damaged file fails in whichever library reads it.
            given = isinstance(error, ValueError) or self.folder
            if isinstance(error, MemoryError) or "allocate memory" in str(error):
                raise
            kind = InputError if given else InfrastructureError
            raise kind(f"{self.place}: cannot load {name}: {first_line(error)}") from None

    def config(self) -> Any:
        model = self.model
        if model is None:
            return AutoConfig.for_model(**copy.deepcopy(dict(self.fields)))
        if isinstance(model, FreshModel):
            return AutoConfig.for_model(**fresh_config(model, self.vocab_size, self.positions))
        if not self.pretrained:
            return AutoConfig.for_model(**llama_config(self._stored_run()[0], eos=None))
        with self._reading() as (name, options):
            config = AutoConfig.from_pretrained(name, **options)
            return AutoConfig.for_model(**config.to_dict() | self.fields) if self.fields else config

    def _files(self) -> Path:
        with self._reading() as (name, options):
            return Path(cached_file(name, "config.json", revision=options.get("revision"))).parent

    def copy_generation_config(self, folder: Path) -> None:
        if not self.pretrained:
            return
        path = self._files() / "generation_config.json"
        if path.exists():
            (folder / path.name).write_bytes(path.read_bytes())

    def open(self, attention: str) -> PreTrainedModel:
        """Load the model with its first weights on the host, with eager or usual attention."""
        attention = attention if attention == "eager" else usual_attention(self.config())
        options = {"dtype": torch.float32, "attn_implementation": attention}
        if isinstance(self.model, RunSource) and not self.exported:
            return self._open_stored_run(options)
        if not self.pretrained:
            torch.manual_seed(self.seed)
            return AutoModelForCausalLM.from_config(self.config(), **options).eval()
        logging.disable_progress_bar()
        folder = self._files()
        with self._reading() as (name, options):
            options |= {"use_safetensors": True, "attn_implementation": attention}
            options |= {"config": self.config()} if self.fields else {}
            model, report = AutoModelForCausalLM.from_pretrained(
                name, dtype=_stored_type(folder), output_loading_info=True, **options
            )
        missing = report["missing_keys"]
        if missing:
            raise InputError(
                f"{self.place}: {name} has no weights for {min(missing)}, so it is no whole "
                "causal language model"
            )
        return model


def _stored_type(folder: Path) -> torch.dtype:
    """Find a type that holds a checkpoint's weights exactly. Its config can be wrong."""
    kinds = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    kinds &= {*HALF_TYPES, "F32", "F64"}
    return HALF_TYPES.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32


def without_dropout(config: Any) -> Any:
    for name in dropouts(config.get_text_config().to_dict()):
        setattr(config.get_text_config(), name, 0.0)
    return config


def usual_attention(config: Any) -> str:
    """Choose `sdpa`, or `eager` for a model whose attention torch's kernels cannot compute."""
    kind = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return "sdpa" if getattr(kind, "_supports_sdpa", True) else "eager"


def skeleton(config: Any, attention: str, place: str) -> PreTrainedModel:
    """Build a model without weights. Its buffers are real, as only its code can make them."""

    def emptied(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(emptied)
    try:
        options = {"dtype": torch.float32, "attn_implementation": attention}
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)
    except (ValueError, ImportError) as error:
        raise InputError(
            f'{place}: cannot build this model with "attention: {attention}": {first_line(error)}'
        ) from None
    finally:
        hook.remove()


def layers(model: PreTrainedModel) -> list[nn.Module]:
    """Find the decoder's layers, as the list of modules that has the most weights."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(
        max(lists, key=lambda found: sum(w.numel() for w in found.parameters()), default=[])
    )


def is_tied(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


class Loading:
    """A model on its way from a checkpoint to the ranks. All ranks make the same calls."""

    def __init__(self, origin: Origin, config: Any, attention: str, ranks: Ranks) -> None:
        self.origin, self.ranks = origin, ranks
        attention = usual_attention(config) if attention == "sdpa" else attention
        self.model = skeleton(config, attention, origin.place)
        # The checkpoint as a model, for the caller to try out. Only the first rank has it.
        self.source = origin.open(attention) if ranks.first else None
        # The weights, by their ids, that are to be held in bf16.
        self._narrow: set[int] = set()
        self._values: dict[int, Tensor] = {}
        # A checkpoint can hold two different matrices where its config says one.
        if ranks.total(self.source is not None and not is_tied(self.source)):
            self.untie_head()
        saved = self.source.state_dict() if self.source else {}
        for name, weight in self.model.state_dict(keep_vars=True).items():
            if saved:
                self._values[id(weight)] = saved[name]
            if not weight.is_meta:
                ranks.broadcast_(weight.copy_(saved[name]) if saved else weight)

    def untie_head(self) -> None:
        head = self.model.get_output_embeddings()
        if is_tied(self.model):
            value = self._values.get(id(head.weight))
            head.weight = nn.Parameter(torch.empty_like(head.weight))
            if value is not None:
                self._values[id(head.weight)] = value
        for config in (self.model.config, self.model.config.get_text_config()):
            config.tie_word_embeddings = False

    def add_lora(self, lora: Lora) -> None:
        adapters.inject(self.model, lora, self.origin.place)

    def narrow_frozen_weights(self, are_gathered_narrow: bool) -> None:
        """Hold frozen weights in bf16 wherever a run at that precision gets the same numbers."""
        stored = {weight.dtype for weight in self.source.parameters()} if self.source else ()
        is_exact = bool(self.ranks.total(stored == {torch.bfloat16}))
        self._narrow = adapters.narrowed(self.model, is_exact, are_gathered_narrow)

    def add_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise InputError(
                f'{self.origin.place}: this model needs "gradient_checkpointing: false"'
            )
        self.model.activation_checkpointing_enable()

    def finish(self, device: torch.device, keep: Callable[[nn.Module], object]) -> PreTrainedModel:
        """Put the weights on the device. `keep` gets each layer before the next is filled."""
        self.source = None
        grouped_keys.wrap_attention()
        torch.manual_seed(self.origin.seed)
        for layer in layers(self.model):
            self._fill(layer, device)
            keep(layer)
        self._fill(self.model, device)
        self._values.clear()
        check_unchanged(self.origin.folder.files if self.origin.folder else [])
        return self.model.train()

    def _fill(self, part: nn.Module, device: torch.device) -> None:
        # One new weight for each old one, so that what was tied stays tied.
        made: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
        empty = [m for m in part.modules() if any(w.is_meta for w in m.parameters())]
        for module in part.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
            for name, old in module.named_parameters(recurse=False, remove_duplicate=False):
                if not old.is_meta:
                    continue
                if id(old) not in made:
                    dtype = torch.bfloat16 if id(old) in self._narrow else old.dtype
                    tensor = torch.empty_like(old, device=device, dtype=dtype)
                    self._narrow.discard(id(old))
                    value = self._values.pop(id(old), None)
                    if value is not None:
                        tensor.copy_(value)
                    self.ranks.broadcast_(tensor)
                    made[id(old)] = old, nn.Parameter(tensor, old.requires_grad)
                setattr(module, name, made[id(old)][1])
        adapters.initialize(empty)
