"""A fine-tune without a partner: it saves its state in shards, resumes, and keeps its weights."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import InputError, OutOfTimeError, warn
from trunkline.base.progress import say
from trunkline.spec.jobs import FinetuneJob
from trunkline.spec.recipes import HubSource
from trunkline.store import steplog
from trunkline.store.entries import (
    CHECKSUMS,
    DamagedEntryError,
    check_entry,
    new_entry,
    read_json,
    remove_entry,
    write_json,
)
from trunkline.store.states import RunStates
from trunkline.store.steplog import Step
from trunkline.store.store import Store
from trunkline.train import lora
from trunkline.train.adamw import local
from trunkline.train.finetune import Finetuning
from trunkline.train.loop import save_tensors
from trunkline.train.parallel import whole

# Saving a file takes two copies of it on the host.
FILE_BYTES = 2**30
STEPS = "steps.json"


def _in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    held: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > FILE_BYTES:
            yield held
            held = {}
        held[name] = tensor.cpu()
    yield held


class SingleRun:
    def __init__(self, run: Finetuning, job: FinetuneJob) -> None:
        self.run, self.job, self.ranks = run, job, run.ranks
        self.store = Store(job.store)
        self.states = RunStates(self.store, run.recipe)
        self.trainer = run.new_trainer(run.recipe.steps)
        self.steps: list[Step] = []
        # Replicas hold the same weights, so only the first saves them.
        self.owner = self.ranks.rank if run.recipe.parallel == "fsdp2" else 0

    def _shards(self) -> dict[str, Tensor]:
        """What training changes. Frozen weights come from the model's source again."""
        optimizer = self.trainer.optimizer
        weights = {f"model.{name}": local(w).detach() for name, w in optimizer.weights.items()}
        buffers = {f"buffer.{name}": value for name, value in self.trainer.model.named_buffers()}
        return weights | buffers | optimizer.moments

    def _generators(self) -> dict[str, Any]:
        device = self.run.device
        own = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
        return {"cpu": torch.default_generator, **own}

    @contextmanager
    def _together(self, entry: AbstractContextManager[Path]) -> Iterator[Path]:
        """The first rank opens an entry, all write into it, and it appears once they all have."""
        with ExitStack() as stack:
            name = str(stack.enter_context(entry)) if self.ranks.first else ""
            yield Path(self.ranks.from_first(name))
            self.ranks.wait()
        self.ranks.wait()

    def save(self) -> None:
        rank = self.ranks.rank
        with self._together(self.states.new(self.trainer.step)) as folder:
            shards = self._shards() if rank == self.owner else {}
            for number, tensors in enumerate(_in_files(shards.items()) if shards else ()):
                save_tensors(tensors, folder / f"shard-{rank}-{number}.safetensors")
            random = {name: source.get_state() for name, source in self._generators().items()}
            save_tensors(random, folder / f"random-{rank}.safetensors")
            if self.ranks.first:
                write_json(folder / STEPS, [vars(step) for step in self.steps])

    def _own_files(self, path: Path) -> list[str]:
        """Checked, each by the rank that reads it."""
        try:
            listed = json.loads((path / CHECKSUMS).read_text())
        except (OSError, ValueError):
            listed = ()
        names = [name for name in listed if name.startswith(f"shard-{self.owner}-")]
        check_entry(path, *names, f"random-{self.ranks.rank}.safetensors", STEPS)
        return names

    def resume(self) -> None:
        found = json.dumps([str(state.path) for state in self.states.usable()])
        for path in map(Path, json.loads(self.ranks.from_first(found))):
            try:
                names = self._own_files(path)
            except DamagedEntryError as error:
                warn(f"{error}. Going back to an earlier state.")
                names = []
            if not self.ranks.total(not names):
                self._load(path, names)
                return
            if self.ranks.first:
                remove_entry(path)

    def _load(self, path: Path, names: list[str]) -> None:
        self.trainer.optimizer.allocate()
        shards = self._shards()
        for name in names:
            for key, tensor in load_file(path / name).items():
                shards.pop(key).copy_(tensor)
        assert not shards, "a state holds every shard"
        random = load_file(path / f"random-{self.ranks.rank}.safetensors")
        for name, source in self._generators().items():
            source.set_state(random[name])
        self.steps = [Step(**step) for step in read_json(path, STEPS)]
        self.trainer.step = len(self.steps)
        say(f"continuing from step {self.trainer.step:,}")

    def train(self, folder: Path) -> None:
        saved_at = time.monotonic()
        for step in self.run.steps(self.trainer):
            self.steps.append(step)
            if self.ranks.first:
                steplog.append(folder, step)
            overdue = time.monotonic() - saved_at >= self.job.checkpoint_seconds
            stop, due = self.ranks.gathered([time_is_up(), overdue]).any(0).tolist()
            if (stop or due) and not step.diverged:
                self.save()
                saved_at = time.monotonic()
                if stop:
                    raise OutOfTimeError(
                        f"the job's time is nearly up: saved at step {step.step:,}"
                    )

    @torch.no_grad()
    def keep_weights(self) -> None:
        """As Transformers loads them, one gathered tensor at a time. LoRA is merged in."""
        model: Any = self.trainer.model
        source, first = self.run.recipe.model, self.ranks.first
        with self._together(new_entry(self.store.weights_path(self.job.identity))) as folder:
            places: dict[str, str] = {}
            size = 0
            named = (item for item in lora.merged(model, whole) if first)
            for number, tensors in enumerate(_in_files(named), 1):
                if tensors:
                    file = f"model-{number:05d}.safetensors"
                    save_tensors(tensors, folder / file, format="pt")
                    places |= dict.fromkeys(tensors, file)
                    size += sum(tensor.nbytes for tensor in tensors.values())
            adapter = lora.adapter_weights(model, whole)
            if not first:
                return
            index = {"metadata": {"total_size": size}, "weight_map": places}
            write_json(folder / "model.safetensors.index.json", index)
            model.config.dtype = torch.float32
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(folder)
            if adapter:
                base = source.hub if isinstance(source, HubSource) else None
                lora.save_config(model, base, folder / "adapter")
                save_tensors(adapter, folder / "adapter" / "adapter_model.safetensors", format="pt")
            self.run.origin.copy_generation_config(folder)


def run_single(run: Finetuning, job: FinetuneJob, folder: Path) -> dict[str, Any]:
    try:
        single = SingleRun(run, job)
        single.resume()
        start = single.trainer.step
        single.train(folder)
    except torch.OutOfMemoryError:
        raise InputError(
            f"{job.place}: this does not fit the GPU's memory. Lower batch_size and raise "
            'accumulation, or use "loss: chunked_nll", "lora", or more ranks of "parallel: fsdp2".'
        ) from None
    result = steplog.as_result(single.steps)
    if run.ranks.first:
        # An attempt that died before its result may have left weights, which need not be these.
        remove_entry(single.store.weights_path(job.identity))
    if result["status"] == "completed" and job.keep.weights != "none":
        single.keep_weights()
    sizes = {"rows": run.rows.counts, "sequences": len(run.rows)}
    return result | sizes | {"resumed_from": start or None}
