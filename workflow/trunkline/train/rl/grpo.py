"""GRPO: sample groups, check rewards, take reference log-probs, update, sync the engine.

`Grpo.run` announces each of these phases, so that an OOM trial can meter it. The recipe's `release`
says whether the rollout engine frees its memory after sampling. `Offload` can move the weights and
the optimizer's state off the device between the phases that need them.
"""

import ctypes
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor, UntypedStorage

from trunkline.base.progress import Progress
from trunkline.data.arithmetic import Sums
from trunkline.data.problems import WordProblems
from trunkline.live import points
from trunkline.train.device import autocast, expect_many_shapes
from trunkline.train.loop import Batch, finite
from trunkline.train.rl.engine import Engine
from trunkline.train.rl.policy import Policy


def _bytes(storage: UntypedStorage) -> Any:
    """View a storage's memory through ctypes, since one that NumPy has viewed cannot be resized."""
    return (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


class Offload:
    """Moves tensors off the device between the phases that need them.

    A GPU's tensors are copied to the host. On a CPU, a temporary file stands in for the host.
    Only their storage is emptied, so whoever holds a tensor, FSDP2 included, finds it whole
    afterwards.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], enabled: bool) -> None:
        self.tensors, self.enabled = tensors, enabled
        # Each storage with its size, and for a GPU's its copy on the host.
        self._parked: list[tuple[UntypedStorage, int, UntypedStorage | None]] = []
        self._file: Any = None

    def park(self) -> None:
        if not self.enabled:
            return
        for tensor in self.tensors():
            storage = tensor.untyped_storage()
            size = storage.nbytes()
            if not size:
                continue
            copy = None
            if tensor.is_cuda:
                copy = torch.empty(size, dtype=torch.uint8, pin_memory=True).untyped_storage()
                copy.copy_(storage)
            else:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(_bytes(storage))
            self._parked.append((storage, size, copy))
            storage.resize_(0)

    def fetch(self) -> None:
        if self._file:
            self._file.seek(0)
        for storage, size, copy in self._parked:
            storage.resize_(size)
            if copy is None:
                self._file.readinto(_bytes(storage))
            else:
                storage.copy_(copy)
        if self._file:
            self._file.close()
        self._parked, self._file = [], None

    @contextmanager
    def on_device(self) -> Iterator[None]:
        self.fetch()
        yield
        self.park()


ADVANTAGE_EPS = 1e-6
# The offset between the ranks' seeds. It is small, since a CPU's generator reads only 32 bits.
RANK_STRIDE = 1_000_003
Task = Sums | WordProblems

SHOWN = ("step", "reward", "response_length", "loss", "grad_norm")


class GrpoResult(TypedDict):
    """How training ended, and a value for each step."""

    status: str
    rewards: list[float]
    response_lengths: list[float]
    losses: list[float | None]
    grad_norms: list[float | None]


def advantages(rewards: Tensor) -> Tensor:
    """Standardize each reward within its prompt's group: [prompts, samples]."""
    return (rewards - rewards.mean(1, keepdim=True)) / (
        rewards.std(1, keepdim=True) + ADVANTAGE_EPS
    )


def micro_batches(whole: Batch, size: int) -> Iterator[Batch]:
    columns = (whole.inputs, whole.targets, *whole.extras)
    for inputs, targets, *extras in zip(*(part.split(size) for part in columns), strict=True):
        yield Batch(inputs, targets, int((targets >= 0).sum()), tuple(extras))


class Grpo:
    """GRPO on a task.

    With several ranks, each has an engine and its share of the prompts. All make the same calls.
    A `rehearsal` is a small step before memory is measured, whose engine has the least cache.
    """

    def __init__(self, policy: Policy, task: Task, rehearsal: bool = False) -> None:
        self.policy, self.task, self.trainer = policy, task, policy.trainer
        self.recipe = recipe = policy.recipe
        self.device, self.ranks = self.trainer.device, self.trainer.ranks
        expect_many_shapes()
        seed = recipe.seed + RANK_STRIDE * self.ranks.rank
        self.generator = torch.Generator(self.device).manual_seed(seed)
        self.engine = Engine(recipe, self.device, policy.decoder(), task.prompt_length, rehearsal)
        self.weights = Offload(policy.held, recipe.param_offload)
        optimizer = self.trainer.optimizer
        self.moments = Offload(lambda: optimizer.state().values(), recipe.optimizer_offload)

    def sync(self) -> None:
        with self.weights.on_device(), torch.no_grad():
            self.engine.sync(self.policy.weights())

    def rollout(self) -> tuple[Batch, Tensor]:
        """Sample this rank's responses, and return them with rewards as [prompts, samples]."""
        recipe, task = self.recipe, self.task
        posed = task.posed(recipe.prompts, recipe.seed, self.trainer.step)
        share = posed[self.ranks.rank :: self.ranks.count]
        asked = [problem for problem in share for _ in range(recipe.samples)]
        width = task.prompt_length if recipe.full_length else max(len(p) for p, _ in asked)
        padded = [[-1] * (width - len(prompt)) + prompt for prompt, _ in asked]
        prompts = torch.tensor(padded, device=self.device)
        stop = [] if recipe.full_length or task.eos is None else [task.eos, *recipe.stop_tokens]
        responses = self.engine.generate(prompts.clamp(min=0), self.generator, prompts >= 0, stop)
        scores = [
            task.reward(answer, [token for token in response if token >= 0])
            for (_, answer), response in zip(asked, responses.tolist(), strict=True)
        ]
        # What pads a response comes after all that has a loss, so it needs no mask.
        inputs = torch.cat([prompts, responses[:, :-1].clamp(min=0)], 1)
        is_seen = inputs >= 0
        samples = Batch(inputs.clamp(min=0), responses, 0, extras=(is_seen,))
        return samples, torch.tensor(scores, device=self.device).view(len(share), recipe.samples)

    @torch.no_grad()
    def log_probs(self, samples: Batch, size: int, reference: bool) -> Tensor:
        with autocast(self.device, self.recipe.precision):
            parts = micro_batches(samples, size)
            return torch.cat([self.policy.log_probs(part, reference) for part in parts])

    def scored(self, samples: Batch, rewards: Tensor) -> Batch:
        """Add to the samples what an update needs: their advantages and log-probs."""
        recipe = self.recipe
        with self.weights.on_device():
            found = [self.log_probs(samples, recipe.reference_micro_batch, reference=True)]
            if recipe.old_micro_batch:
                found.append(self.log_probs(samples, recipe.old_micro_batch, reference=False))
        return replace(samples, extras=(*samples.extras, advantages(rewards).flatten(), *found))

    def update(self, scored: Batch) -> None:
        with self.weights.on_device(), self.moments.on_device():
            self.trainer.update(list(micro_batches(scored, self.recipe.actor_micro_batch)))

    def run(self, enter: Callable[[str], None], folder: Path | None = None) -> GrpoResult:
        """Train, and call `enter` with the name of each later phase as it begins.

        With a `folder`, each step's figures are logged there for the dashboards.
        """
        recipe, trainer, engine = self.recipe, self.trainer, self.engine
        self.sync()
        if recipe.release:
            engine.release()
        progress, means = Progress("step", recipe.steps), []
        while trainer.step < recipe.steps and not trainer.diverged_at():
            enter("rollout")
            # A released engine has no weights.
            if engine.pool is None:
                self.sync()
            samples, rewards = self.rollout()
            length = int((samples.targets >= 0).sum()) / rewards.numel()
            means.append(self.ranks.gathered([float(rewards.mean()), length]).mean(0).tolist())
            if recipe.release:
                engine.release()
            enter("reference_logprob")
            scored = self.scored(samples, rewards)
            enter("actor_update")
            self.update(scored)
            enter("weight_sync")
            self.sync()
            enter("idle")
            progress.report(trainer.step, f"reward {means[-1][0]:.3f}")
            if folder:
                figures = [trainer.step, *means[-1], *trainer.history[-1].tolist()]
                points.append(folder, [dict(zip(SHOWN, figures, strict=True))])
        losses, norms = trainer.history.T.tolist()
        return {
            "status": "diverged" if trainer.diverged_at() else "completed",
            "rewards": [reward for reward, _ in means],
            "response_lengths": [length for _, length in means],
            "losses": finite(losses),
            "grad_norms": finite(norms),
        }

    @torch.no_grad()
    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        self.weights.fetch()
        for _, weight in self.policy.weights():
            digest.update(weight.cpu().numpy().data)
        return digest.hexdigest()
