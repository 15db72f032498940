"""Supervised fine-tuning of a Transformers causal LM, on one rank or several.

`Finetuning` gives each rank its micro-batches, wraps the model in DDP or FSDP2, and runs the loop
of `loop.py` while it measures every step. Single runs (`finetune_run.py`) and the arms of a pair
(`trial/finetune_arm.py`) both train through it.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from trunkline.base.errors import InputError
from trunkline.data.rows import HELD_OUT, IGNORED, ChatRows, FullRows, LongRow
from trunkline.plan.tuning import Tuning, loss_chunk, micro_batches
from trunkline.spec.files import Folder
from trunkline.spec.recipes import FinetuneRecipe
from trunkline.spec.training_jobs import FinetuneJob
from trunkline.store.entries import read_json
from trunkline.store.steplog import Step, as_result, describe
from trunkline.store.store import Store
from trunkline.train.causal_lm import Scored, attention_kernel, load_model, summed_loss
from trunkline.train.device import (
    autocast,
    expect_many_shapes,
    free_bytes,
    power_watts,
    step_peak_mib,
    synchronize,
    to_device,
)
from trunkline.train.loop import AUX_LOSS, Batch, Trainer
from trunkline.train.optimizers.named import named_optimizer
from trunkline.train.parallel.tensors import whole
from trunkline.train.parallel.wrapping import leave_whole, replicated, reshard, sharder
from trunkline.train.pretrained import Origin
from trunkline.train.ranks import Ranks
from trunkline.train.sketch import sketch


class MeanOfMeans(Trainer):
    """Averages the micro-batches' mean losses: a common mistake, for a study to show."""

    def divisors(self, batches: Sequence[Batch]) -> list[int]:
        return [max(1, batch.count) * len(batches) * self.ranks.count for batch in batches]


class Finetuning:
    """A fine-tuning recipe on its data. With several ranks, all make the same calls."""

    def __init__(
        self,
        recipe: FinetuneRecipe,
        data: Path,
        device: torch.device,
        place: str,
        ranks: Ranks | None = None,
        folder: Folder | None = None,
        store: Store | None = None,
        job: FinetuneJob | None = None,
    ) -> None:
        """Set up a run. Without a `job` it is a pair's arm, and follows its recipe exactly."""
        self.recipe, self.device, self.place, self.data = recipe, device, place, data
        self.ranks = ranks or Ranks()
        expect_many_shapes()
        self.vocab_size = read_json(data, "meta.json")["vocab_size"]
        sizes = (self.vocab_size, recipe.max_length)
        exported = job.start_folder if job else None
        self.origin = Origin(recipe.model, folder, place, recipe.seed, *sizes, store, exported)
        self.in_a_pair, self.tuning = job is None, Tuning(recipe.batch_size, recipe.loss_chunk)
        if job:
            chunk = loss_chunk(job, self.vocab_size, free_bytes(device, self.ranks))
            self.tuning = Tuning(next(micro_batches(job)), chunk)
        self.hits = torch.zeros((), dtype=torch.int64, device=device)
        # Under FSDP2, frees the whole weights that a forward pass without a backward one leaves.
        self._reshard: Callable[[], None] = lambda: None
        # The ranks that share rows are neighbours, and so on one node.
        self.replica, self.slice = divmod(self.ranks.rank, recipe.ulysses)
        self.group = distributed.new_subgroups(recipe.ulysses)[0] if recipe.ulysses > 1 else None

    def _rows(self, part: str, seed: int) -> ChatRows:
        recipe = self.recipe
        rows = ChatRows(self.data, recipe.max_length, recipe.packing, seed, part)
        if not rows:
            which = "conversation that validates" if part else "conversation"
            raise InputError(
                f"{self.place}: no {which} has an assistant's token within max_length "
                f"{recipe.max_length}"
            )
        if part or recipe.epochs:
            rows.in_whole_steps(recipe.step_rows)
        return rows

    @functools.cached_property
    def rows(self) -> ChatRows:
        return self._rows("", self.recipe.seed)

    @functools.cached_property
    def held_out(self) -> ChatRows:
        return self._rows(HELD_OUT, seed=0)

    @functools.cached_property
    def planned_steps(self) -> int:
        return self.recipe.steps_over(len(self.rows))

    def longest_row(self, step: int) -> LongRow:
        return self.rows.longest((step - 1) * self.recipe.step_rows, self.recipe.step_rows)

    def batch(self, rows: ChatRows | FullRows, position: int, size: int) -> Batch:
        """Put this rank's slice of `size` rows on the device.

        Targets are shifted before a row is sliced, so that none is lost at a slice's end.
        """
        arrays, ways = rows.take(position, size, self.recipe.ulysses), self.recipe.ulysses
        inputs, targets, positions = (
            torch.from_numpy(a).chunk(ways, 1)[self.slice] for a in arrays
        )
        count = int((targets != IGNORED).sum())
        tensors = [inputs, targets, positions, torch.from_numpy(arrays.positions)]
        inputs, targets, *extras = (
            to_device(tensor.contiguous(), self.device) for tensor in tensors
        )
        return Batch(inputs, targets, count, tuple(extras))

    def _positions(self, step: int, replica: int) -> range:
        recipe = self.recipe
        first = (step - 1) * recipe.step_rows + replica * recipe.batch_size
        return range(first, step * recipe.step_rows, recipe.replicas * recipe.batch_size)

    def batches(self, step: int, rows: ChatRows | None = None) -> list[Batch]:
        """Make this rank's micro-batches for a step.

        At an epoch's end, those for which no rank has a row are left out.
        """
        rows, size, micro = rows or self.rows, self.recipe.batch_size, self.tuning.micro_batch
        places = zip(self._positions(step, self.replica), self._positions(step, 0), strict=True)
        return [
            self.batch(rows, own + offset, min(micro, size - offset))
            for own, first in places
            for offset in range(0, size, micro)
            if any(rows.lengths(first + offset, 1))
        ]

    @torch.no_grad()
    def validation_loss(self, trainer: Trainer) -> float:
        """Compute the mean loss over all held-out targets, without dropout."""
        recipe, totals = self.recipe, torch.zeros(2, dtype=torch.float64, device=self.device)
        trainer.model.eval()
        for step in range(1, self.held_out.period // recipe.step_rows + 1):
            for batch in self.batches(step, self.held_out):
                with attention_kernel(recipe), autocast(self.device, recipe.precision):
                    totals[0] += trainer.summed_loss(batch)
                totals[1] += batch.count
        trainer.model.train()
        self._reshard()
        self.ranks.sum_(totals)
        return float(totals[0] / totals[1])

    def largest_step(self) -> int:
        """Find the step with the micro-batch that needs the most memory."""

        def size(step: int) -> tuple[int, int]:
            places = (at for n in range(self.recipe.replicas) for at in self._positions(step, n))
            targets = (self.rows.take(at, self.recipe.batch_size).targets for at in places)
            return max((rows.size, int((rows != IGNORED).sum())) for rows in targets)

        return max(range(1, self.planned_steps + 1), key=size)

    def new_trainer(self, steps: int) -> Trainer:
        recipe, ranks = self.recipe, self.ranks
        sharded = recipe.parallel == "fsdp2"
        shard = sharder(self.device, ranks, recipe.precision) if sharded else leave_whole

        def keep(layer: nn.Module) -> None:
            shard(layer, recipe.reshard)

        model = load_model(recipe, self.origin, self.device, ranks, keep, self.in_a_pair)
        in_use = recipe.model_copy(update={"loss_chunk": self.tuning.loss_chunk})
        scored = Scored(model, in_use, self.hits)
        wrapper: nn.Module = scored
        if sharded:
            # Backward begins at the head, so resharding it would only add a gather.
            shard(wrapper, False)
            self._reshard = functools.partial(reshard, wrapper)
        elif ranks.count > 1:
            wrapper = replicated(wrapper)
        # For dropout.
        torch.manual_seed(recipe.seed + ranks.rank)
        loss = functools.partial(summed_loss, wrapper, recipe, self.group)
        optimizer = named_optimizer(recipe.optimizer, model, self.vocab_size, self.place)
        kind = Trainer if recipe.mean_over == "tokens" else MeanOfMeans
        trainer = kind(
            model, loss, optimizer, recipe.optimizer.clip, recipe.precision, steps, ranks
        )
        trainer.auxiliary = scored.auxiliary
        trainer.around_passes = functools.partial(attention_kernel, recipe)
        if isinstance(wrapper, nn.parallel.DistributedDataParallel):
            trainer.accumulating = wrapper.no_sync
        return trainer

    def first_gradient(self) -> list[float]:
        """Sketch the first step's gradient. Only the first rank gets the sketch.

        Comparing weights would not do: Adam hides a gradient of the wrong scale.
        """
        trainer = self.new_trainer(1)
        trainer.backward(self.batches(1))
        # Every rank takes part in gathering each one.
        gradients = map(whole, trainer.gradients())
        return sketch(gradient for gradient in gradients if self.ranks.first)

    def steps(self, trainer: Trainer, peak: Callable[[], float] | None = None) -> Iterator[Step]:
        """Train to the end, or to the step that diverges. Only the step itself is on the clock."""
        recipe, latest, targets = self.recipe, Step(), 0
        peak = peak or functools.partial(step_peak_mib, self.device)

        def batches(step: int) -> list[Batch]:
            nonlocal targets
            found = self.batches(step)
            targets = sum(batch.count for batch in found)
            return found

        def factor(step: int) -> float:
            return recipe.schedule.factor(step, self.planned_steps)

        def detail() -> str:
            return describe(latest)

        self.hits.zero_()
        began = time.perf_counter()
        for step in trainer.run(batches, factor, detail, check_every=math.inf):
            synchronize(self.device)
            seconds = time.perf_counter() - began
            of_this_rank = [peak(), int(self.hits), targets, power_watts(self.device)]
            memory, hits, counts, watts = self.ranks.gathered(of_this_rank).T
            loss, norm = trainer.history[-1].tolist()
            tokens = sum(self.rows.lengths((step - 1) * recipe.step_rows, recipe.step_rows))
            latest = Step.of(
                step=step,
                loss=loss,
                grad_norm=norm,
                lr=recipe.optimizer.lr * factor(step),
                tokens=tokens,
                token_accuracy=float(hits.sum() / counts.sum()) if counts.any() else math.nan,
                seconds=seconds,
                tokens_per_second=tokens / seconds,
                memory_mib=float(memory.max()),
                power_watts=float(watts.sum()),
                aux_loss=float(trainer.histories.get(AUX_LOSS, [math.nan])[-1]),
            )
            yield latest
            if latest.diverged:
                return
            self.hits.zero_()
            began = time.perf_counter()

    def train(self) -> dict[str, Any]:
        steps = list(self.steps(self.new_trainer(self.planned_steps)))
        return as_result(steps) | {"rows": self.rows.counts}
