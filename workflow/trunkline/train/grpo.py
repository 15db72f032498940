"""GRPO: sample groups, check rewards, take reference log-probs, update, sync the engine."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from trunkline.base.progress import Progress
from trunkline.data.arithmetic import Sums
from trunkline.data.problems import WordProblems
from trunkline.live import points
from trunkline.train.device import autocast, expect_many_shapes
from trunkline.train.engine import Engine
from trunkline.train.loop import Batch, finite
from trunkline.train.offload import Offload
from trunkline.train.policy import Policy

ADVANTAGE_EPS = 1e-6
# Between the ranks' seeds, of which a CPU's generator reads only 32 bits.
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
    """[prompts, samples]: each reward against the others of its group."""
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
        """This rank's samples, and their rewards as [prompts, samples]."""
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
        samples = Batch(inputs.clamp(min=0), responses, 0, (inputs >= 0,))
        return samples, torch.tensor(scores, device=self.device).view(len(share), recipe.samples)

    @torch.no_grad()
    def log_probs(self, samples: Batch, size: int, reference: bool) -> Tensor:
        with autocast(self.device, self.recipe.precision):
            parts = micro_batches(samples, size)
            return torch.cat([self.policy.log_probs(part, reference) for part in parts])

    def scored(self, samples: Batch, rewards: Tensor) -> Batch:
        """The samples with all that an update needs: their advantages and log-probs."""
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

        With a `folder`, each step's figures are handed over there.
        """
        recipe, trainer, engine = self.recipe, self.trainer, self.engine
        self.sync()
        if recipe.release:
            engine.release()
        progress, means = Progress("step", recipe.steps), []
        while trainer.step < recipe.steps and not trainer.diverged_at():
            enter("rollout")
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
