"""The model of a pretraining run, whichever it is: our Llama, one of Transformers', or a user's.

A `Network` is all that the run needs of it: a forward pass, the head that the chunked loss goes
around, and how its weights are written. Transformers is imported only for its own models, which are
loaded and written as a fine-tune's are.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.base.errors import InputError
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import TransformersModel
from trunkline.spec.training_jobs import PretrainJob
from trunkline.store.store import WEIGHTS_FILE
from trunkline.train import user_code
from trunkline.train.loop import Batch
from trunkline.train.models.experts import follow_autocast
from trunkline.train.models.llama import Llama
from trunkline.train.objectives.auxiliary import Output
from trunkline.train.parallel.tensors import save_tensors, whole
from trunkline.train.ranks import Ranks

# Gets each layer once it has its weights, and may shard it.
Keep = Callable[[nn.Module], object]


class Network:
    """A user's whole model, which gives logits."""

    forward: Callable[[Any, Tensor], Any] = staticmethod(nn.Module.__call__)

    def __init__(self, job: PretrainJob, device: torch.device, ranks: Ranks, keep: Keep) -> None:
        self.job, self.ranks = job, ranks
        self.model: Any = self._build(device, keep)
        follow_autocast(self.model)
        built, planned = sum(w.numel() for w in self.model.parameters()), job.recipe.parameters
        # A checkpoint can hold a head of its own where its config says that it is tied.
        if built != planned and not job.recipe.start:
            remedy = f'Give it "parameters: {built}".'
            raise InputError(
                f"{job.place}: the model has {built:,} parameters, and the recipe says "
                f"{planned:,}. {remedy if 'model' in job.recipe.functions else 'Plan it again.'}"
            )

    def _build(self, device: torch.device, keep: Keep) -> nn.Module:
        return user_code.make_model(self.job).to(device)

    def unpacked(self, output: Any, batch: Batch) -> Output:
        return user_code.logits_of(self.job, self.model, output, batch)

    def head(self, model: Any) -> Any:
        """Give the layer that turns the output into logits, or None if it is the logits."""
        return None

    def check(self) -> None:
        """Refuse a model whose loss would mean nothing."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights to store. Under FSDP2, all ranks have to go through them."""
        return ((name, whole(weight)) for name, weight in self.model.state_dict().items())

    def write(self, weights: dict[str, Tensor], folder: Path) -> None:
        save_tensors(weights, folder / WEIGHTS_FILE)


class OurLlama(Network):
    forward = staticmethod(Llama.states)

    def _build(self, device: torch.device, keep: Keep) -> nn.Module:
        self.model = model = user_code.make_llama(self.job)
        model.recomputes = self.job.recipe.gradient_checkpointing
        if self.job.recipe.parallel == "ddp":
            model.to(device)
        self.check()
        for layer in model.train().layers:
            keep(layer.to(device))
        return model.to(device)

    def unpacked(self, output: Any, batch: Batch) -> Output:
        return output[0], output[1]

    def head(self, model: Any) -> Any:
        return model.head

    def check(self) -> None:
        if self.job.recipe.model_functions:
            user_code.check_parts(self.job, self.model)


class OfTransformers(Network):
    def _build(self, device: torch.device, keep: Keep) -> nn.Module:
        from trunkline.train.causal_lm import head_fault, outputs
        from trunkline.train.pretrained import Loading, Origin

        job, recipe, ranks = self.job, self.job.recipe, self.ranks
        assert isinstance(recipe.model, TransformersModel)
        folder = None if job.start_folder else job.folder
        fields: dict[str, Any] = {"exported": job.start_folder, "fields": recipe.model.config}
        self.origin = Origin(recipe.start, folder, job.place, recipe.seed, **fields)
        loading = Loading(self.origin, self.origin.config(), "sdpa", ranks)
        # Where the logits are more than the head's output, the plain loss gives the same numbers.
        has_a_fault = ranks.total(bool(loading.source and head_fault(loading.source)))
        self._as_states = as_states = recipe.loss == "chunked_nll" and not has_a_fault
        self.forward = lambda model, tokens: outputs(
            model, as_states, input_ids=tokens, use_cache=False
        )
        if recipe.gradient_checkpointing:
            loading.add_checkpointing()
        return loading.finish(device, keep)

    def unpacked(self, output: Any, batch: Batch) -> Output:
        return output[0], output[1]

    def head(self, model: Any) -> Any:
        return model.get_output_embeddings() if self._as_states else None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        from trunkline.train.models.lora import merged

        return merged(self.model)

    def write(self, weights: dict[str, Tensor], folder: Path) -> None:
        from trunkline.train.finetuned_weights import write_model

        write_model(weights.items(), self.model, self.origin, folder)


def network_of(job: PretrainJob, device: torch.device, ranks: Ranks, keep: Keep) -> Network:
    kinds = {PretrainModel: OurLlama, TransformersModel: OfTransformers}
    return kinds.get(type(job.recipe.model), Network)(job, device, ranks, keep)
