import numpy as np
import pytest
import torch

from peers import as_transformers, sharpened
from studies import oom, plan
from trunkline.data.arithmetic import ALPHABET, encode, problems, reward
from trunkline.spec.parts import Arithmetic
from trunkline.train.engine import Engine
from trunkline.train.grpo import advantages, grpo, summed_objective
from trunkline.train.llama import Llama

CPU = torch.device("cpu")


def recipe(seed=0, **base):
    return plan(oom(base, seeds=[seed])).runs[0].job.recipe.a


def awake_engine(**base):
    engine = Engine(settings := recipe(**base), CPU)
    engine.sync(policy := sharpened(Llama(settings.model, len(ALPHABET)).initialize(0)))
    return engine, policy


def test_answers_are_right_and_checked():
    for problem in problems(Arithmetic(largest=60), 50, seed=0, step=0):
        prompt, answer = ("".join(ALPHABET[token] for token in part) for part in problem)
        assert sum(map(int, prompt.removesuffix("=").split("+"))) == int(answer)
        assert reward(problem, encode(answer + " 7")) == 1
        assert reward(problem, encode(f"{int(answer) + 1:03}")) == 0


def test_greedy_output_matches_transformers_and_its_cache_is_in_the_pool():
    engine, policy = awake_engine(response_length=200, cap_mib=1)
    prompts = torch.tensor([problem.prompt for problem in problems(Arithmetic(), 9, 0, 0)])
    assert engine.slots < len(prompts)
    assert not engine.pool.any()
    peer = as_transformers(policy, engine.recipe.model, len(ALPHABET))
    expected = peer.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=200, do_sample=False
    )
    assert torch.equal(engine.generate(prompts, None), expected[:, prompts.shape[1] :])
    assert engine.pool.any()
    weights = sum(weight.nbytes for weight in engine.model.parameters())
    assert engine.pool.nbytes + weights == 2**20 // 2


def test_samples_follow_the_softmax():
    engine, policy = awake_engine(response_length=1)
    prompt = torch.tensor([encode("1+2=")])
    drawn = engine.generate(prompt.repeat(20_000, 1), torch.Generator().manual_seed(0))
    expected = policy.embed_tokens(policy(prompt))[0, -1].softmax(0)
    shares = drawn.flatten().bincount(minlength=len(ALPHABET)) / len(drawn)
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)


def test_advantages_and_the_objectives_gradient_have_their_closed_form():
    advantage = advantages(torch.tensor([[1.0, 0, 0, 0], [1, 1, 1, 1]])).flatten()
    assert advantage.tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5, 0, 0, 0, 0], abs=1e-5)
    policy, reference = -torch.rand(2, 8, 3, generator=torch.Generator().manual_seed(0))
    summed_objective(policy.requires_grad_(), reference, advantage, kl=0.1).backward()
    expected = 0.1 * (1 - (reference - policy).exp()) - advantage[:, None]
    torch.testing.assert_close(policy.grad, expected)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_reward_rises(seed):
    easy = {"task": {"largest": 1}, "response_length": 1, "samples": 8, "actor_micro_batch": 64}
    rewards = grpo(recipe(seed, steps=60, cap_mib=2, **easy), CPU, lambda phase: None)["rewards"]
    assert np.mean(rewards[-10:]) > np.mean(rewards[:3]) + 0.25
