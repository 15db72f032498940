"""GRPO: sample groups, check rewards, take reference log-probs, update, sync the engine."""

import copy
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trunkline.data.arithmetic import ALPHABET, problems, reward
from trunkline.progress import Progress
from trunkline.spec.recipes import GrpoRecipe
from trunkline.train.device import autocast
from trunkline.train.engine import Engine
from trunkline.train.llama import Llama
from trunkline.train.loop import Batch, Trainer, finite

ADVANTAGE_EPS = 1e-6


def advantages(rewards: Tensor) -> Tensor:
    """[prompts, samples]: each reward against the others of its group."""
    return (rewards - rewards.mean(1, keepdim=True)) / (
        rewards.std(1, keepdim=True) + ADVANTAGE_EPS
    )


def log_probs(model: Llama, inputs: Tensor, responses: Tensor) -> Tensor:
    """[rows, response length]. `inputs` is each prompt with all but the last response token."""
    logits = model.embed_tokens(model(inputs)[:, -responses.shape[1] :]).float()
    return logits.log_softmax(-1).gather(-1, responses[..., None]).squeeze(-1)


def summed_objective(policy: Tensor, reference: Tensor, advantage: Tensor, kl: float) -> Tensor:
    """Each batch is used for one update, so the ratio is one and its clip never acts."""
    ratio = (policy - policy.detach()).exp()
    gap = reference - policy
    return (kl * (gap.exp() - gap - 1) - ratio * advantage[:, None]).sum()


def weights_digest(model: Llama) -> str:
    digest = hashlib.sha256()
    for weight in model.state_dict().values():
        digest.update(weight.cpu().numpy().data)
    return digest.hexdigest()


def grpo(recipe: GrpoRecipe, device: torch.device, enter: Callable[[str], None]) -> dict[str, Any]:
    """Train, and call `enter` with the name of each phase as it begins."""
    enter("initializing")
    policy = Llama(recipe.model, len(ALPHABET)).initialize(recipe.seed).to(device)
    reference = copy.deepcopy(policy).requires_grad_(False)

    def summed_loss(batch: Batch) -> Tensor:
        current = log_probs(policy, batch.inputs, batch.targets)
        return summed_objective(current, batch.extras[0], batch.extras[1], recipe.kl)

    trainer = Trainer(policy, summed_loss, recipe.optimizer, recipe.precision, recipe.steps)
    generator = torch.Generator(device).manual_seed(recipe.seed)
    engine = Engine(recipe, device)
    engine.sync(policy)
    if recipe.release:
        engine.release()
    progress, mean_rewards = Progress("step", recipe.steps), []
    while trainer.step < recipe.steps and not trainer.diverged_at():
        enter("rollout")
        if engine.pool is None:
            engine.sync(policy)
        inputs, responses, rewards = _rollout(recipe, engine, generator, trainer.step)
        mean_rewards.append(float(rewards.mean()))
        if recipe.release:
            engine.release()

        enter("reference_logprob")
        size = recipe.reference_micro_batch
        with torch.no_grad(), autocast(device, recipe.precision):
            parts = zip(inputs.split(size), responses.split(size), strict=True)
            anchors = torch.cat([log_probs(reference, *part) for part in parts])

        enter("actor_update")
        columns = (inputs, responses, anchors, advantages(rewards).flatten())
        micro = zip(*(column.split(recipe.actor_micro_batch) for column in columns), strict=True)
        trainer.update([Batch(x, y, y.numel(), tuple(extras)) for x, y, *extras in micro])

        enter("weight_sync")
        engine.sync(policy)

        enter("idle")
        progress.report(trainer.step, f"reward {mean_rewards[-1]:.3f}")
    return {
        "status": "diverged" if trainer.diverged_at() else "completed",
        "rewards": mean_rewards,
        "grad_norms": finite(trainer.history[:, 1].tolist()),
        "weights_sha256": weights_digest(policy),
    }


def _rollout(
    recipe: GrpoRecipe, engine: Engine, generator: torch.Generator, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    posed = problems(recipe.task, recipe.prompts, recipe.seed, step)
    asked = [problem for problem in posed for _ in range(recipe.samples)]
    prompts = torch.tensor([problem.prompt for problem in asked], device=engine.device)
    responses = engine.generate(prompts, generator)
    scores = [reward(*case) for case in zip(asked, responses.tolist(), strict=True)]
    rewards = torch.tensor(scores, device=engine.device).view(recipe.prompts, recipe.samples)
    return torch.cat([prompts, responses[:, :-1]], 1), responses, rewards
