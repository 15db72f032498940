"""A plan that an allocation can be requested from."""

import gzip
import itertools
import json
import math
import random
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from tests.support.checkpoints import tokenizer
from tests.support.searches import RATES, bowl, search_of
from tests.support.studies import (
    CHAT,
    CORPUS,
    TEXTS,
    as_json,
    finetune,
    horizon,
    plan,
    train,
    trunkline,
    write,
)
from trunkline.base.cards import card_named
from trunkline.base.errors import InputError
from trunkline.data import supply
from trunkline.launch.resources import resources
from trunkline.launch.site import Site
from trunkline.launch.tasks import Tasks
from trunkline.plan.allocation import section_cost
from trunkline.plan.why import Comparison, reason_words
from trunkline.spec.combinations import model_sizes
from trunkline.store.rates import card_key, save_rate
from trunkline.sweep.policies import prune
from trunkline.sweep.prospects import most_pending

GIB = 2**30
GPT2 = {"layers": 12, "width": 768, "heads": 12, "ffn_width": 2048, "context": 1024}
SEVEN_B = {"layers": 32, "width": 4096, "heads": 32, "ffn_width": 11008, "context": 2048}
# The configs of Qwen2.5-7B, Qwen3-14B and Qwen3-30B-A3B.
QWEN_7B = {"vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944}
QWEN_7B |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
QWEN_14B = {"vocab_size": 151_936, "hidden_size": 5120, "intermediate_size": 17_408}
QWEN_14B |= {"num_hidden_layers": 40, "num_attention_heads": 40, "num_key_value_heads": 8}
QWEN_MOE = {"vocab_size": 151_936, "hidden_size": 2048, "moe_intermediate_size": 768}
QWEN_MOE |= {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN_MOE |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
UNTIED = {"tie_word_embeddings": False}


def large(**changes):
    keys = {"model": GPT2, "batch_size": 256, "precision": "bf16", "tokenizer": {"vocab_size": 257}}
    keys |= {"data": {"allow_repeats": True}, "horizons": {"tokens": ["100B"]}}
    return horizon(**keys | changes) | {"device": "cuda"}


def large_finetune(config, **changes):
    tokenizer().save_pretrained("m")
    Path("m/config.json").write_text(json.dumps(config | UNTIED | {"model_type": "qwen3"}))
    Path("m/model.safetensors").write_bytes(b"{}")
    keys = {"model": {"folder": "m"}, "data": {"files": str(CHAT)}, "precision": "bf16"}
    return {"finetune": keys | changes, "device": "cuda"}


def cost_of(study, section="horizon", **overrides):
    planned = plan(study, **overrides)
    return section_cost(planned.store, planned.sections[section])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("h100", ("H100", 80)),
        ("a100-40gb", ("A100", 40)),
        ("A100_80G", ("A100", 80)),
        ("NVIDIA A100-SXM4-40GB", ("A100", 40)),
        ("8xh100", ("H100", 80)),
        ("rtx4090", ("4090", 24)),
        ("NVIDIA L40S", ("L40S", 48)),
        ("NVIDIA L4", ("L4", 24)),
        ("a100_1g.10gb", None),
        ("gpu", None),
    ],
)
def test_a_card_is_known_by_the_names_that_people_give_it(name, expected):
    card = card_named(name)
    assert (card and (card.name, card.gib)) == expected


def test_hours_follow_the_cards_peak_and_say_that_they_are_a_guess():
    flops = 1e11 * (6 * 85_151_232 + 12 * 12 * 768 * 1024)
    for hardware, peak in (("h100", 989e12), ("a100", 312e12)):
        cost = cost_of(large(), hardware=hardware, mfu=0.4)
        assert cost["gpu_hours"] == pytest.approx(flops / (0.4 * peak) / 3600, rel=1e-3)
        assert cost["rate_sources"] == [f"a guess, at 40% of the {hardware.upper()}'s peak"]
        assert cost["hours_are_a_guess"]
        assert cost["longest_job_hours"] == cost["gpu_hours"]
    assert '"hardware" names no card' in cost_of(large())["rate_sources"][0]


def test_a_measurement_takes_the_place_of_the_guess():
    planned = plan(study := large(models={"small": {"layers": 2}, "large": {}}))
    rate = {"tokens_per_second": 1e6, "evaluation_seconds": 36, "memory_mb": 1, "source": "timed"}
    save_rate(planned.store, planned.runs[0].job.rate_key, rate)
    save_rate(planned.store, card_key("cuda"), {"name": "NVIDIA H200"})
    cost = cost_of(study)
    small, other = cost["lines"]
    assert small["gpu_hours"] == pytest.approx(1e11 / 1e6 / 3600 + 0.01, rel=1e-4)
    assert (small["hours_are_a_guess"], other["hours_are_a_guess"]) == (False, True)
    assert cost["rate_sources"] == ["a guess, at 33% of the H200's peak", "timed"]


def test_a_budget_that_is_refused_on_a_guess_says_so():
    study = large(horizons={"tokens": ["1B", "2B", "4B"]}, budget={"gpu_hours": 0.1})
    with pytest.raises(InputError, match=r"That is a guess, at 33% of the H100's peak.*\"mfu\""):
        plan(study, hardware="h100")


def test_the_lines_add_up_to_the_section():
    study = large(models={"small": {"layers": 2}, "large": {}}, seeds=[1, 2])
    cost = as_json("plan", "--configfile", write(study))["horizon"]
    small, other = cost["lines"]
    assert (other["params"], other["runs"]) == (85_151_232, 2)
    assert "small" in small["name"]
    assert small["tokens"] + other["tokens"] == cost["tokens_to_train"]
    assert small["gpu_hours"] + other["gpu_hours"] == pytest.approx(cost["gpu_hours"])
    assert 0 < small["gpu_memory_bytes"] < 80 * GIB > other["gpu_memory_bytes"]
    assert min(cost["prepare_cpu_hours"], cost["validation_hours"], cost["disk_bytes"]) > 0


def test_a_model_that_cannot_fit_the_card_is_refused_and_one_that_may_not_is_named():
    done = trunkline("plan", "--configfile", write(large(model=SEVEN_B) | {"hardware": "h100"}))
    assert done.returncode == 2
    assert 'GiB on each card, and "h100" has 80' in done.stderr
    assert "6,477,324,288" in done.stdout
    unnamed = plan(large(model=SEVEN_B))
    unnamed.refuse_misfits()
    assert "the A100 that is assumed has 80" in next(unnamed.warnings())
    assert not list(plan(large(model=SEVEN_B), hardware="b200").warnings())


@pytest.mark.parametrize(
    ("config", "parameters", "active"),
    [(QWEN_7B, 7.62e9, 7.62e9), (QWEN_14B, 14.77e9, 14.77e9), (QWEN_MOE, 30.5e9, 3.3e9)],
)
def test_a_config_gives_the_published_count_of_parameters(config, parameters, active):
    sizes = model_sizes(config | UNTIED)
    assert sizes["parameters"] == pytest.approx(parameters, rel=0.005)
    assert sizes["active_parameters"] == pytest.approx(active, rel=0.02)


def test_a_7b_lora_fits_a_24_gb_card_and_the_full_fine_tune_is_refused():
    study = large_finetune(QWEN_7B, lora={}) | {"hardware": "rtx4090"}
    (line,) = cost_of(study, "finetune")["lines"]
    assert 2 * 7.6e9 < line["gpu_memory_bytes"] < 23 * GIB
    assert not list(plan(study).warnings())
    with pytest.raises(InputError, match=r'"m" needs at least 1\d\d GiB .* "lora"'):
        plan(large_finetune(QWEN_7B), hardware="rtx4090").refuse_misfits()


def test_a_14b_fine_tune_asks_slurm_for_its_best_weights_and_for_one_scoring_process():
    def asked(evaluations=None, **data):
        keys = {"ranks": 4, "parallel": "fsdp2", "data": {"files": str(CHAT), **data}}
        planned = plan(large_finetune(QWEN_14B, **keys) | {"evaluations": evaluations})
        (task,) = (t for t in Tasks(planned, Site()).by_identity.values() if t.purpose == "train")
        return resources(task, planned, Site(), 1, False)["mem_mb"]

    weights_mb = 4 * 14.77e9 / 2**20
    assert asked(validation_fraction=0.2) - asked() == pytest.approx(weights_mb, rel=0.01)
    assert asked({"prose": {"builtin": "python-prose", "limit": 4}}) < 2.2 * weights_mb


def write_corpus(suffix, texts):
    path, lines = (
        Path(f"corpus{suffix}"),
        "\n".join(json.dumps({"text": t}) for t in texts).encode(),
    )
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, compression="zstd")
    else:
        pack = {".jsonl": bytes, ".jsonl.gz": gzip.compress, ".jsonl.zst": zstandard.compress}
        path.write_bytes(pack[suffix](lines))
    return str(path)


@pytest.mark.parametrize("sample_bytes", [supply.SAMPLE_BYTES, 500_000], ids=["whole", "sampled"])
@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet"])
def test_a_corpus_that_is_too_small_is_refused_in_any_format(monkeypatch, suffix, sample_bytes):
    monkeypatch.setattr(supply, "SAMPLE_BYTES", sample_bytes)
    draw, words = random.Random(0), " ".join(TEXTS).split()
    texts = [" ".join(draw.choices(words, k=200)) for _ in range(2000)]
    size, data = len("".join(texts).encode()), {"files": write_corpus(suffix, texts)}

    def planned(tokens):
        return plan(horizon(data=data, horizons={"tokens": tokens}, tokenizer={"vocab_size": 257}))

    assert not list(planned(size // 2).warnings())
    assert "likely too small" in next(planned(size * 3 // 2).warnings())
    with pytest.raises(InputError, match=r"horizon.data: the corpus is too small"):
        planned(3 * size)


def test_a_dataset_in_a_folder_that_is_too_small_is_refused():
    Path("d").mkdir()
    Path(write_corpus(".parquet", TEXTS)).rename("d/train.parquet")
    with pytest.raises(InputError, match="the corpus is too small"):
        plan(horizon(data={"hub": "d", "files": None}, horizons={"tokens": "61B"}))


def trained_tokens(stages):
    """What runs cost that are asked for in these stages, each from the forks of those before."""
    forks, tokens = set(), 0
    for config, seed, length in (
        run for stage in stages for run in sorted(stage, key=lambda r: r[2])
    ):
        start = max((h for c, s, h in forks if (c, s) == (config, seed) and h <= length), default=0)
        tokens += 1000 * length - 900 * start
        forks.add((config, seed, length))
    return tokens


@pytest.mark.parametrize(
    ("policy", "extend"),
    [*itertools.product(["none", "race", "model"], [(), ("lr",)]), ("lr_ceiling", ())],
)
@pytest.mark.parametrize("seed", range(4))
def test_the_bound_holds_at_every_stage_whatever_diverges(policy, extend, seed):
    draw = random.Random(seed)
    loss, share = bowl(RATES[0] * 2 ** draw.uniform(-4, 9)), [0, 0.1, 0.4, 0.7][seed]
    whole = search_of(loss, {"lr": RATES[:4], "beta2": [0.9, 0.99]}, extend=extend)
    stored, stages, bounds = {}, [], []
    while True:
        search = replace(whole, outcome=stored.get, asked={}, decisions=[], winners={})
        prune([search], policy, winner_seeds=[9])
        stages.append([run for run in search.asked if run not in stored])
        pending = most_pending(search, policy, winner_seeds=1)
        legs = (p.runs * (1000 * p.horizon - 900 * (p.continuing or 0)) for p in pending)
        runs = len(search.asked) + sum(p.runs for p in pending)
        bounds.append((runs, trained_tokens(stages) + sum(legs)))
        if search.decided:
            break
        stored |= {
            run: math.nan if draw.random() < share else whole.outcome(run) for run in stages[-1]
        }
    assert min(runs for runs, _ in bounds) == len(search.asked)
    assert min(tokens for _, tokens in bounds) == trained_tokens(stages)


@pytest.mark.parametrize("policy", ["none", "race"])
def test_a_sweep_that_leaves_its_grid_keeps_within_the_plan(policy):
    keys = {"grid": {"lr": [0.0005, 0.001]}, "horizons": [0.15, 0.25], "evaluation_tokens": 200}
    cost = cost_of(study := horizon(**keys, extend=["lr"], prune=policy))
    records = train(study)
    assert 4 < len(records) <= cost["runs"]
    assert (
        sum(r.result["tokens"] - r.result["start_tokens"] for r in records)
        <= cost["tokens_to_train"]
    )
    assert 4 <= cost["expected"]["runs"] < cost["runs"]
    assert "expected" not in cost_of(study)


def test_the_expected_cost_of_the_published_sweep_is_near_what_its_rule_took():
    grids = {"sync": None, "awc8": {"grid": {"lr": [0.002, 0.003, 0.004, 0.006, 0.008, 0.01]}}}
    grid = {"lr": [0.002, 0.003, 0.004, 0.006, 0.008], "beta1": [0.9, 0.95]}
    keys = {"grid": grid | {"beta2": [0.9, 0.98, 0.999]}, "methods": grids, "seeds": [42, 43, 44]}
    cost = cost_of(large(**keys, horizons=[20, 40, 80, 120, 160], prune="lr_ceiling"))
    assert (cost["runs"], cost["upper_bound"]) == (990, True)
    assert cost["expected"]["runs"] == pytest.approx(594, rel=0.25)


def test_a_pruned_fine_tune_is_expected_to_cost_less_than_its_bound():
    study = finetune(data={"validation_fraction": 0.2}, steps=8, prune="race")
    study["finetune"]["grid"] = {"optimizer.lr": [*RATES, 1e-4, 1e-5]}
    cost = cost_of(study, "finetune")
    whole = 8 * 4 * 96
    assert cost["tokens_to_train"] == 8 * whole
    assert 2 * whole < cost["expected"]["tokens_to_train"] <= 5 * whole


def reasons(study):
    planned = plan(study)
    stored = Comparison(planned.store, planned.context.known.listings)
    words = [reason_words(stored.reason(run)) for run in planned.runs if not run.cached]
    return [each.partition(", ")[2] or each for each in words]


def test_why_names_the_key_or_the_file_that_makes_a_run_new():
    Path("a.jsonl").write_text(CORPUS.read_text())
    Path("b.txt").write_text("some more text")
    Path("lab.py").write_text(
        "import torch, helper\ndef sgd(m, lr): return torch.optim.SGD(m.parameters(), lr)"
    )
    Path("helper.py").write_text("x = 1")

    def study(**changes):
        keys = {"data": {"files": ["a.jsonl", "*.txt"]}, "optimizer": {"function": "lab:sgd"}}
        return horizon(**keys | {"horizons": [0.15], "evaluation_tokens": 50} | changes)

    assert reasons(study()) == ["no run of its kind is stored"]
    train(study())
    plan(study()).context.known.save()
    assert reasons(study(grid={"lr": [0.01, 0.02]})) == ["optimizer.lr: 0.01 -> 0.02"]
    assert reasons(study(seeds=[7], batch_size=2)) == ["batch_size: 4 -> 2; seed: 42 -> 7"]
    assert reasons(study(model={"ffn_width": 24}))[0].startswith("model.ffn_width: 16 -> 24")
    Path("helper.py").write_text("x = 2")
    assert reasons(study()) == ["optimizer.function: helper.py changed"]
    Path("helper.py").write_text("x = 1")
    Path("b.txt").write_text("other text")
    Path("c.txt").write_text("new text")
    assert reasons(study()) == ["data.files: b.txt changed, c.txt is new"]
    (reason,) = as_json("plan", "--why", "--configfile", write(study()))["horizon"]["why"]
    assert reason["differences"][0]["files"] == {"b.txt": "changed", "c.txt": "is new"}
