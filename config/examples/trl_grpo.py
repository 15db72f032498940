"""LoRA GRPO with TRL, as a command for Trunkline to cap and meter. See trl.yaml.

With --vllm, release is vLLM's sleep mode. That needs a GPU, and has not been run. Without it, TRL
samples with the trained model itself, so the only rollout memory is a static KV cache, which is
freed after each generation or kept.
"""

import argparse
import os
import random
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import StaticCache, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

SAMPLES, ROWS, RESPONSE_LENGTH = 4, 8, 16


def mark(phase: str) -> None:
    if name := os.environ.get("TRUNKLINE_PHASES"):
        with Path(name).open("a") as file:
            print(phase, file=file)
        # Trunkline looks for markers twenty times a second. Until it has seen this one, new memory
        # would count for the phase before.
        time.sleep(0.25)


class MarkedTrainer(GRPOTrainer):
    def _generate(self, *arguments: Any) -> Any:
        mark("rollout")
        samples = super()._generate(*arguments)
        mark("reference_logprob")
        return samples

    def compute_loss(self, *arguments: Any, **options: Any) -> Any:
        mark("actor_update")
        return super().compute_loss(*arguments, **options)


class Idle(TrainerCallback):
    def on_step_end(self, *_: Any, **__: Any) -> None:
        mark("idle")


def use_static_cache(model: Any, tokens: int, release: bool) -> None:
    usual, kept = model.generate, list[Any]()

    def generate(**inputs: Any) -> Any:
        cache = kept.pop() if kept else StaticCache(model.config, max_cache_len=tokens)
        cache.reset()
        kept.extend([] if release else [cache])
        return usual(**inputs, past_key_values=cache, use_cache=True)

    model.generate = generate


def sums(seed: int) -> Dataset:
    source = random.Random(seed)
    operands = [(source.randrange(10), source.randrange(10)) for _ in range(64)]
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
            for a, b in operands
        ]
    )


def has_the_answer(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    cases = zip(completions, answer, strict=True)
    return [float(right in turns[0]["content"].replace(".", " ").split()) for turns, right in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--vllm", action="store_true")
    for name in ("release", "full-length"):
        parser.add_argument(f"--{name}", type=lambda text: text == "true", default=False)
    for name, default in {"seed": 42, "steps": 2, "micro-batch": 4, "cache-tokens": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given, on_gpu = parser.parse_args(), torch.cuda.is_available()
    config = GRPOConfig(
        output_dir=str(Path(os.environ.get("TRUNKLINE_PHASES", "trl")).with_suffix(".output")),
        max_steps=given.steps,
        seed=given.seed,
        num_generations=SAMPLES,
        per_device_train_batch_size=given.micro_batch,
        gradient_accumulation_steps=ROWS // given.micro_batch,
        max_completion_length=RESPONSE_LENGTH,
        generation_kwargs={"min_tokens" if given.vllm else "min_new_tokens": RESPONSE_LENGTH}
        if given.full_length
        else None,
        learning_rate=3e-6,
        beta=0.001,
        use_vllm=given.vllm,
        vllm_mode="colocate",
        vllm_enable_sleep_mode=given.release,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = MarkedTrainer(
        given.model,
        has_the_answer,
        config,
        train_dataset=sums(given.seed),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[Idle()],
    )
    if not given.vllm:
        use_static_cache(trainer.model, given.cache_tokens, given.release)
    trainer.train()


if __name__ == "__main__":
    main()
