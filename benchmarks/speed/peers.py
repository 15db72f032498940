"""The groups of benchmarks that train: their contenders, and their ratios with targets."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from measuring import Contenders
from ratios import Ratio, Result, measure

from trunkline.base.cards import peak_flops
from trunkline.base.steering import PINNED_ALLOCATOR

# Where there is none, the GPU's groups are rehearsed on the CPU at a small size.
GPU = "cuda" if torch.cuda.is_available() else "rehearsal"
ON_THE_GPU = torch.cuda.get_device_name() if GPU == "cuda" else "no GPU"
HARNESS_BATCH_SIZES = (1, 8, 32)
PUBLISHED_TOKENS_IN_A_TURN = 10 * 131_072
PUBLISHED_FLOPS_FOR_A_TOKEN = 6 * 20_403_520 + 12 * 8 * 320 * 1024


def _measured(
    script: str, arguments: dict[str, str], ratios: list[Ratio], **variables: str
) -> list[Result]:
    with Contenders(script, arguments, **variables) as contenders:
        return measure(contenders.round, ratios)


def _measured_on_gpu(script: str, arguments: dict[str, str], ratios: list[Ratio]) -> list[Result]:
    """A GPU is steady and its time is dear, so rounds go on for half a minute at most."""
    with Contenders(script, arguments) as contenders:
        if GPU == "cuda":
            return measure(contenders.round, ratios, patience=30)
        figures = contenders.round()
    assert all(ratio.top in figures for ratio in ratios)
    print(f"There is no GPU, so {script} was only rehearsed, and gives no figures.")
    return []


def pretraining() -> list[Result]:
    arguments = {
        "ours": "published sync",
        "Trainer": "published transformers",
        "Trainer with malloc": "published transformers-malloc",
    }
    name = "pretraining tokens/s, over the Transformers Trainer"
    ratios = [
        Ratio(name, "Trainer s", "ours s", at_least=1.3),
        Ratio(f"{name} with our malloc settings", "Trainer with malloc s", "ours s", at_least=1.25),
    ]
    return _measured("pretraining.py", arguments, ratios)


def finetuning() -> list[Result]:
    ratios = [
        Ratio("fine-tuning tokens/s, over TRL", "trl s", "ours s", at_least=1),
        Ratio("fine-tuning peak memory, over TRL", "ours MiB", "trl MiB", at_most=1),
    ]
    return _measured("finetuning.py", {"ours": "ours", "trl": "trl"}, ratios)


def _head_ratios(peers: list[str], words: str = "") -> tuple[list[Ratio], list[Ratio]]:
    """Our head's speed over each peer's, and its memory."""
    speeds, memories = [], []
    for peer in peers:
        speed, memory = (1.5, 1 / 8) if peer == "plain" else (1, 1)
        name = f"over {peer}{words}"
        speeds.append(Ratio(f"loss head's speed, {name}", f"{peer} s", "ours s", at_least=speed))
        memories.append(
            Ratio(f"loss head's memory, {name}", "ours MiB", f"{peer} MiB", at_most=memory)
        )
    return speeds, memories


def loss_head() -> Iterator[Result]:
    peers = ["plain", "trl", "torch"]
    arguments = {name: f"{name} small cpu" for name in ("ours", "halved", *peers)}
    speeds, memories = _head_ratios(peers)
    words = "with half the chunk, over torch"
    speeds.append(Ratio(f"loss head's speed {words}", "torch s", "halved s", at_least=1))
    memories.append(Ratio(f"loss head's memory {words}", "halved MiB", "torch MiB", at_most=1))
    yield from _measured("loss_head.py", arguments, speeds)
    # What malloc happens to keep would blur a peak this small.
    yield from _measured("loss_head.py", arguments, memories, **PINNED_ALLOCATOR)


def decentralized() -> list[Result]:
    arguments = {"sync": "default sync", "awc8": "default awc8"}
    ratio = Ratio("awc8 tokens/s, over sync", "sync s", "awc8 s", at_least=0.87)
    return _measured("pretraining.py", arguments, [ratio], OMP_NUM_THREADS="1")


def scoring() -> Iterator[Result]:
    if not find_spec("lm_eval"):
        print("scoring is left out, until you run: pip install 'lm_eval[hf]'")
        return
    for metric in ("multiple_choice", "text"):
        peers = {f"harness{size}": f"{metric} harness {size}" for size in HARNESS_BATCH_SIZES}
        name = f"scoring {metric}, over lm-evaluation-harness with batches of"
        ratios = [
            Ratio(f"{name} {size}", f"harness{size} s", "ours s", at_least=1)
            for size in HARNESS_BATCH_SIZES
        ]
        yield from _measured("scoring.py", {"ours": f"{metric} ours"} | peers, ratios)
        ours, theirs = (
            json.loads(Path(f"{metric}-{n}.json").read_text()) for n in ("ours", "harness1")
        )
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        print(f"The log-likelihoods differ by at most {gap:.2g}.")


def gpu_pretraining() -> list[Result]:
    arguments = {"ours": f"{GPU} sync", "awc8": f"{GPU} awc8", "Trainer": f"{GPU} transformers"}
    name = f"the published recipe on {ON_THE_GPU}"
    ratios = [
        Ratio(f"{name}, over the compiled Trainer", "Trainer s", "ours s", at_least=1),
        Ratio(f"{name}, awc8 over sync", "ours s", "awc8 s", at_least=0.87),
    ]
    if GPU == "cuda":
        millions = PUBLISHED_TOKENS_IN_A_TURN / 1e6
        ratios += [
            Ratio(f"{name}, in million tokens/s", "ours /s", None, at_least=2.2, scale=millions),
            Ratio(f"{name}, peak GiB", "ours MiB", None, at_most=20, scale=1 / 1024),
            Ratio(f"{name}, the Trainer's peak GiB", "Trainer MiB", None, scale=1 / 1024),
        ]
    peak = peak_flops(ON_THE_GPU, "bf16")
    if peak:
        share = PUBLISHED_TOKENS_IN_A_TURN * PUBLISHED_FLOPS_FOR_A_TOKEN / peak
        ratios.append(Ratio(f"{name}, share of the card's peak", "ours /s", None, scale=share))
    return _measured_on_gpu("pretraining.py", arguments, ratios)


def gpu_loss_head() -> Iterator[Result]:
    peers, shapes, device = ["plain"], ["small"], "cpu"
    if GPU == "cuda":
        shapes, device = ["published", "qwen3"], "cuda"
        for package in ("liger_kernel", "cut_cross_entropy"):
            if find_spec(package):
                peers.append(package)
            else:
                print(f"left out, until you run: pip install {package}")
    for shape in shapes:
        arguments = {name: f"{name} {shape} {device}" for name in ("ours", *peers)}
        speeds, memories = _head_ratios(peers, f", {shape} shape, on {ON_THE_GPU}")
        yield from _measured_on_gpu("loss_head.py", arguments, speeds + memories)


def gpu_finetuning() -> list[Result]:
    arguments = {name: f"{name} {GPU}" for name in ("ours", "Trainer")}
    words = f"over the Trainer, on {ON_THE_GPU}"
    ratios = [
        Ratio(f"fine-tuning tokens/s, {words}", "Trainer s", "ours s", at_least=1),
        Ratio(f"fine-tuning peak memory, {words}", "ours MiB", "Trainer MiB", at_most=1),
    ]
    return _measured_on_gpu("gpu_finetuning.py", arguments, ratios)
