"""GRPO in one process, against closed forms, Transformers' `generate` and TRL's `GRPOTrainer`."""

import datasets
import numpy as np
import peft
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.support.checkpoints import checkpoint
from tests.support.peers import as_transformers, sharpened
from tests.support.studies import grpo, oom, plan, with_problems
from trunkline.data.arithmetic import ALPHABET, encode, problems, reward
from trunkline.spec.parts import Arithmetic
from trunkline.train.models import lora
from trunkline.train.rl import pretrained_policy
from trunkline.train.rl.grpo import advantages, micro_batches
from trunkline.train.rl.policy import summed_objective


def awake(study):
    run = grpo(study)
    sharpened(run.policy.model)
    run.sync()
    return run


def test_answers_are_right_and_checked():
    for problem in problems(Arithmetic(largest=60), 50, seed=0, step=0):
        prompt, answer = ("".join(ALPHABET[token] for token in part) for part in problem)
        assert sum(map(int, prompt.removesuffix("=").split("+"))) == int(answer)
        assert reward(problem, encode(answer + " 7")) == 1
        assert reward(problem, encode(f"{int(answer) + 1:03}")) == 0


def test_greedy_output_matches_transformers_and_its_cache_is_in_the_pool():
    run = awake(oom({"response_length": 200, "cap_mib": 1}))
    engine = run.engine
    prompts = torch.tensor([problem.prompt for problem in problems(Arithmetic(), 9, 0, 0)])
    assert engine.slots < len(prompts)
    assert not engine.pool.any()
    peer = as_transformers(run.policy.model, engine.recipe.model, len(ALPHABET))
    expected = peer.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=200, do_sample=False
    )
    assert torch.equal(engine.generate(prompts, None), expected[:, prompts.shape[1] :])
    assert engine.pool.any()
    weights = sum(weight.nbytes for weight in engine.decoder.model.parameters())
    assert engine.pool.nbytes + weights == 2**20 // 2


def as_peft(run, folder):
    settings = run.recipe.lora
    config = peft.LoraConfig(
        r=settings.rank, lora_alpha=settings.alpha, target_modules=settings.targets
    )
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    peft.set_peft_model_state_dict(model, lora.adapter_weights(run.policy.model))
    return model


def move_adapters(run):
    generator = torch.Generator().manual_seed(0)
    for weight in run.trainer.weights.values():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)


@pytest.mark.parametrize(
    ("kind", "config"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {}), ("gpt2", {}), ("mistral", {"sliding_window": 9})],
)
def test_with_lora_padding_and_waves_greedy_output_matches_transformers(kind, config, monkeypatch):
    monkeypatch.setattr(pretrained_policy, "PREFILL_TOKENS", 150)
    folder = checkpoint("model", kind, **config)
    targets = {"targets": ["c_attn"]} if kind == "gpt2" else {}
    run = grpo(with_problems(folder, lora=targets, max_sequences=3, response_length=24))
    move_adapters(run)
    run.sync()
    prompts = {"input_ids": [prompt for prompt, _ in run.task.problems]}
    padded = AutoTokenizer.from_pretrained(folder, padding_side="left").pad(
        prompts, return_tensors="pt"
    )
    tokens, seen = padded["input_ids"], padded["attention_mask"].bool()
    assert not seen.all()
    # A token that some rows come to and others do not stands for the end.
    eos = int(run.engine.generate(tokens, None, seen)[0, 5])
    options = {"max_new_tokens": 24, "do_sample": False, "eos_token_id": eos, "pad_token_id": 402}
    expected = as_peft(run, folder).generate(**padded, **options)[:, tokens.shape[1] :]
    ours = run.engine.generate(tokens, None, seen, [eos])
    assert (ours[0, 6:] < 0).all()
    assert torch.equal(ours.masked_fill(ours < 0, 402)[:, : expected.shape[1]], expected)

    # The first layer's keys for the last wave lie at the start of the pool.
    cache = as_peft(run, folder)(tokens[-1:, seen[-1]], use_cache=True).past_key_values
    pooled = run.engine.pool[: 2 * int(np.prod(run.engine.slot))].view(2, *run.engine.slot)
    last = tokens.shape[1] - 1
    torch.testing.assert_close(
        pooled[1, :, last], cache.layers[0].keys[0, :, -1], atol=1e-4, rtol=0
    )


def test_samples_follow_the_softmax():
    run = awake(oom({"response_length": 1}))
    prompt, policy = torch.tensor([encode("1+2=")]), run.policy.model
    drawn = run.engine.generate(prompt.repeat(20_000, 1), torch.Generator().manual_seed(0))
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


@pytest.mark.parametrize("stale", [0.0, 0.3], ids=["on policy", "clipped"])
def test_loss_and_gradient_are_trls_on_the_same_samples(stale, record_property):
    folder = checkpoint("model", "qwen2")
    settings = {"lora": {}, "kl": 0.05, "actor_micro_batch": 3, "gradient_checkpointing": True}
    run = grpo(with_problems(folder, old_micro_batch=5, **settings))
    move_adapters(run)
    run.sync()
    samples, _ = run.rollout()
    generator, responses = torch.Generator().manual_seed(0), samples.targets
    responses[torch.arange(12) >= torch.randint(1, 11, (16, 1), generator=generator)] = -100
    scored = run.scored(samples, torch.rand(4, 4, generator=generator))
    seen, advantage, _, old = scored.extras
    old += stale * torch.randn(old.shape, generator=generator)
    ours = run.trainer.backward(list(micro_batches(scored, 3)))

    config = trl.GRPOConfig(
        "trl", beta=0.05, loss_type="dapo", use_cpu=True, bf16=False, report_to="none"
    )
    peer = trl.GRPOTrainer(
        model := as_peft(run, folder),
        lambda completions, **_: [0.0] * len(completions),
        config,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["unused"] * 8}),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )
    inputs = {"prompt_ids": samples.inputs[:, :-11], "prompt_mask": seen[:, :-11].long()}
    inputs |= {"completion_ids": responses.clamp(min=0), "completion_mask": (responses >= 0).long()}
    whole = [
        torch.cat([inputs[f"prompt_{k}"], inputs[f"completion_{k}"]], 1) for k in ("ids", "mask")
    ]
    with torch.no_grad():
        base = AutoModelForCausalLM.from_pretrained(folder)
        inputs["ref_per_token_logps"] = peer._get_per_token_logps_and_entropies(base, *whole, 12)[0]
    inputs |= {"advantages": advantage, "num_items_in_batch": (responses >= 0).sum()}
    theirs = peer._compute_loss(model, inputs | ({"old_per_token_logps": old} if stale else {}))
    theirs.backward()
    record_property("gap", abs(float(ours) - theirs.item()))
    assert float(ours) == pytest.approx(theirs.item(), abs=1e-5)
    for name, weight in run.trainer.weights.items():
        expected = model.base_model.model.get_parameter(name).grad
        assert expected.abs().max() > 1e-4
        torch.testing.assert_close(weight.grad, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("model", [{}, {"architecture": "qwen2"}], ids=["own", "transformers"])
def test_reward_rises(seed, model, record_property):
    easy = {"task": {"largest": 1}, "response_length": 1, "samples": 8, "actor_micro_batch": 64}
    run = grpo(oom(easy | {"model": model, "steps": 60, "cap_mib": 2}, seeds=[seed]))
    rewards = run.run(lambda phase: None)["rewards"]
    record_property("rewards", [sum(rewards[:3]) / 3, sum(rewards[-10:]) / 10])
    assert np.mean(rewards[-10:]) > np.mean(rewards[:3]) + 0.25


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_lora_on_a_checkpoint_learns_to_give_a_problems_answer(seed, record_property):
    adapters = {"targets": ["q_proj", "v_proj", "down_proj", "lm_head"]}
    settings = {"steps": 40, "samples": 16, "response_length": 8, "actor_micro_batch": 64}
    folder = checkpoint("model", tie_word_embeddings=False)
    study = with_problems(folder, lora=adapters, optimizer={"lr": 0.01}, cap_mib=8, **settings)
    study["oom"]["seeds"] = [seed]
    rewards = grpo(study).run(lambda phase: None)["rewards"]
    record_property("rewards", [sum(rewards[:3]) / 3, sum(rewards[-5:]) / 5])
    assert np.mean(rewards[-5:]) > np.mean(rewards[:3]) + 0.5


def test_a_response_also_ends_at_the_other_ids_of_the_generation_config():
    folder = checkpoint("model")
    assert "stop_tokens" not in plan(with_problems(folder)).runs[0].job.recipe.a.plain()
    # Half of the vocabulary, so that every response comes to one.
    ends = list(range(0, 400, 2))
    GenerationConfig(eos_token_id=ends).save_pretrained(folder)
    run = grpo(with_problems(folder))
    run.sync()
    samples, _ = run.rollout()
    for response in samples.targets.tolist():
        *words, last = (token for token in response if token >= 0)
        assert last in ends
        assert set(words).isdisjoint(ends)
