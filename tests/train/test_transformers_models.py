"""Transformers' models in a sweep, against Transformers' own loss and torch's counter."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import processors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.inputs.test_hub import GPT2, need
from tests.support.checkpoints import checkpoint, tokenizer
from tests.support.post_training import jsonl, questions
from tests.support.studies import (
    CHAT,
    CORPUS,
    OUTSIDE,
    TEXTS,
    as_json,
    finetune,
    from_folder,
    horizon,
    opened,
    outcome,
    plan,
    prepared,
    report,
    tables,
    train,
    trunkline,
)
from tests.train.test_export import STUDY, streams, transformers_loss
from trunkline.base.errors import InputError
from trunkline.plan.architecture import architecture_of
from trunkline.studies.horizon.findings import sweep_tables
from trunkline.train.export import export_run
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
BALANCED = {"router_aux_loss_coef": 0.5}
MODELS = {
    "llama": {},
    "qwen3_moe": EXPERTS | BALANCED,
    "mistral": {"sliding_window": 5},
    # Short convolutions and attention in turn.
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}
SHORT = {"horizons": {"tokens": [640, 1280]}, "evaluation_tokens": 256}
load = transformers.AutoModelForCausalLM.from_pretrained


def fresh(name, config=None, **changes):
    model = {"architecture": name, "layers": 2, "width": 16, "config": config or MODELS[name]}
    return horizon(**{"model": model, **SHORT} | changes)


def continued(start, **changes):
    study = horizon(**SHORT | changes)
    del study["horizon"]["tokenizer"]
    study["horizon"]["model"] = {"context": 16, **start}
    return study


def opened_sweep(study):
    return Pretraining(prepared(study).runs[0].job, torch.device("cpu"), Ranks())


@pytest.mark.parametrize("loss", ["chunked_nll", "nll"])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradient_are_those_of_transformers_labels(name, loss):
    run = opened_sweep(fresh(name, loss=loss))
    (batch,) = run.batches(1)
    reported = run.trainer.backward([batch])
    peer = transformers.AutoModelForCausalLM.from_config(run.model.config)
    peer.load_state_dict(run.model.state_dict())
    theirs = peer(batch.inputs, labels=batch.targets, shift_labels=batch.targets.contiguous())
    theirs.loss.backward()
    added = run.auxiliary.take()
    assert (added is not None) == (name == "qwen3_moe")
    torch.testing.assert_close(reported + (added or 0), theirs.loss)
    plain = torch.nn.functional.cross_entropy(theirs.logits.transpose(1, 2), batch.targets)
    torch.testing.assert_close(reported, plain)
    gradients = [{key: w.grad for key, w in m.named_parameters()} for m in (run.model, peer)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", MODELS)
def test_it_chains_bit_for_bit_and_exports(name):
    study = fresh(name, evaluation_tokens=None)
    _, chained = train(study)
    (alone,) = train(fresh(name, evaluation_tokens=None, horizons={"tokens": 1280}), store="other")
    assert chained.result["start_tokens"] > alone.result["start_tokens"] == 0
    assert outcome(chained) == outcome(alone, "other")
    export_run(plan(study).store, chained, Path("out"))
    loss, _ = transformers_loss("out", streams(plan(study))[1].tolist(), 16)
    assert loss == pytest.approx(chained.result["loss"], abs=1e-5)
    prompt = transformers.AutoTokenizer.from_pretrained("out")("The", return_tensors="pt")
    assert load("out").generate(**prompt, max_new_tokens=3, min_new_tokens=3).shape[1] > 3


@pytest.mark.parametrize("name", MODELS)
def test_its_flops_are_those_of_torchs_counter(name):
    study = fresh(name, model={"architecture": name, "layers": 2, "width": 32, "ffn_width": 64})
    study["horizon"]["model"]["config"] = MODELS[name]
    recipe = plan(study).runs[0].job.recipe
    config = transformers.AutoConfig.for_model(**recipe.model.config)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    peer, tokens = transformers.AutoModelForCausalLM.from_config(config, **eager), torch.arange(64)
    with FlopCounterMode(display=False) as counter:
        peer(tokens.view(4, 16), use_cache=False)
    # A backward pass is twice the forward one. The counter knows nothing of a mask.
    hidden = 12 * 2 * 32 * (16 - 5) if name == "mistral" else 0
    model = architecture_of(recipe)
    assert model.charged_flops == pytest.approx(
        3 * counter.get_total_flops() / 64 - hidden, rel=0.01
    )
    assert model.parameters == peer.num_parameters()
    idle = 2 * 2 * 3 * 32 * 16 if name == "qwen3_moe" else 0
    assert model.active_parameters == model.parameters - idle


def test_transformers_llama_gets_the_tokens_of_ours_and_a_mixture_nearly_those():
    sparse = {"architecture": "qwen3_moe", "config": EXPERTS | {"moe_intermediate_size": 8}}
    entries = {"ours": {}, "theirs": {"architecture": "llama"}, "sparse": sparse}
    study = horizon(architectures=entries, horizons={"flops": 3e7}, evaluation_tokens=64)
    made = report(study, "horizon")
    runs = made["horizon_runs"].set_index("architecture")
    assert (
        runs["tokens"]["ours"]
        == runs["tokens"]["theirs"]
        == pytest.approx(runs["tokens"]["sparse"], rel=0.06)
    )
    assert list(runs["params"] - runs["active_params"]) == [0, 0, 2 * 3 * 8 * 8]
    logged = made["horizon_metrics"]
    assert (set(logged["architecture"]), set(logged["metric"])) == ({"sparse"}, {"aux_loss"})
    # Balanced experts give the number that each token takes, times the coefficient.
    assert logged["value"].mean() == pytest.approx(0.002, rel=0.3)
    assert "sparse" in made["text"]


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, operator, _, given=(), named=None):
        if operator.overloadpacket.__name__ in ("mm", "_grouped_mm", "grouped_mm_fallback"):
            self.types.add(given[1].dtype)
        return operator(*given, **named or {})


def mixture(folder="m", **settings):
    return checkpoint(folder, "qwen3_moe", **EXPERTS | {"head_dim": 8} | settings)


def test_experts_are_multiplied_at_the_studys_precision():
    sweep = opened_sweep(fresh("qwen3_moe", precision="bf16"))
    tuning = opened(finetune(**from_folder(mixture(), precision="bf16")))
    assert tuning.recipe.trains_experts
    for trainer, run in ((sweep.trainer, sweep), (tuning.new_trainer(1), tuning)):
        with Products() as seen:
            trainer.update(run.batches(1))
        assert seen.types == {torch.bfloat16}
        assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}


def test_muon_takes_each_expert_as_a_matrix_and_chains():
    study = fresh("qwen3_moe", optimizer={"function": "muon", "clip": 1e9})
    run = opened_sweep(study)
    stack = run.model.model.layers[0].mlp.experts.down_proj
    alone = [torch.nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    run.trainer.backward(run.batches(1))
    for matrix, gradient in zip(alone, stack.grad, strict=True):
        matrix.grad = gradient.clone()
    torch.optim.Muon(alone, 0.01, 0.1, adjust_lr_fn="match_rms_adamw").step()
    run.trainer.descend(1.0)
    torch.testing.assert_close(stack.detach(), torch.stack(alone))
    _, chained = train(study)
    study["horizon"]["horizons"] = {"tokens": 1280}
    assert outcome(chained) == outcome(*train(study, store="other"), "other")


@pytest.mark.parametrize("loss", ["chunked_nll", "nll"])
def test_a_fine_tune_balances_its_experts_as_transformers_does_and_logs_that(loss):
    folder = mixture(output_router_logits=True, **BALANCED)
    study = finetune(**from_folder(folder, loss=loss, max_length=512, steps=2))
    run, peer = opened(study), load(folder)
    trainer, (batch,) = run.new_trainer(1), run.batches(1)
    reported = trainer.backward([batch])
    lengths = torch.tensor(run.rows.lengths(0, 4))
    assert run.recipe.trains_experts and lengths.min() < lengths.max()
    real = torch.arange(batch.inputs.shape[1]) < lengths[:, None]
    theirs = peer(batch.inputs, real.long(), labels=batch.targets, shift_labels=batch.targets)
    theirs.loss.backward()
    gradients = [{key: w.grad for key, w in m.named_parameters()} for m in (trainer.model, peer)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=0.01)
    (record,) = train(study)
    first = record.result["losses"][0], record.result["logged"]["aux_loss"][0]
    assert first == pytest.approx([float(reported), 0.5 * theirs.aux_loss.item()], rel=0.01)
    assert not plan(finetune(**from_folder(mixture("plain")))).runs[0].job.recipe.trains_experts


def test_lora_on_stacked_experts_is_refused_and_on_a_tied_head_unties_the_export():
    shared = checkpoint("m", "qwen2_moe", **EXPERTS, shared_expert_intermediate_size=8)
    with pytest.raises(InputError, match=r"lora\.targets reach the experts"):
        train(finetune(**from_folder(shared, lora={"targets": ["gate_proj", "up_proj"]})))
    study = finetune(**from_folder(checkpoint("tied"), lora={"targets": ["q_proj", "lm_head"]}))
    (record,) = train(study)
    export_run(plan(study).store, record, Path("out"))
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"] is False
    model = load("out")
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)


def test_a_pretrained_model_is_continued_with_replay_and_its_start_is_scored():
    checkpoint("base", "gpt2", resid_pdrop=0.1)
    jsonl("sums.jsonl", [{"text": f"{n} and {n} are {2 * n}."} for n in range(900)])
    corpora = {"old": {"files": str(CORPUS)}, "new": {"files": "sums.jsonl"}}
    mixes = {"plain": {"weights": {"new": 1}}, "replay": {"weights": {"new": 3, "old": 1}}}
    keys = {"corpora": corpora, "mixes": mixes, "seeds": [1, 2, 3], "choose_by": "new"}
    study = continued({"folder": "base"}, **keys, baseline="plain")
    del study["horizon"]["data"]
    jsonl("held.jsonl", [{"text": text} for text in TEXTS[:3]])
    study["evaluations"] = {"new": {"corpus": "new"}, "old": {"files": "held.jsonl"}}
    first = opened_sweep(study)
    torch.testing.assert_close(first.model.state_dict(), load("base").state_dict())
    made = report(study, "evaluations")
    best = made["evaluations_best"].query("metric == 'loss' and evaluation == 'new'")
    assert list(best["line"].unique()) == ["start", "sync, plain", "sync, replay"]
    assert (best["mean"][1:] < best["mean"].iloc[0] - 0.5).all()
    for mix in mixes:
        assert f'**{mix} is better than start** in bits per byte on "new"' in made["text"]
    last = train(study)[-1]
    study["horizon"] |= {
        "horizons": {"tokens": 1280},
        "seeds": [3],
        "mixes": {"replay": mixes["replay"]},
    }
    del study["horizon"]["baseline"]
    assert outcome(last) == outcome(*train(study, store="other"), "other")
    export_run(plan(study).store, last, Path("out"))
    own, given = (transformers.AutoTokenizer.from_pretrained(name) for name in ("out", "base"))
    assert (own.chat_template, own.get_vocab()) == (given.chat_template, given.get_vocab())
    assert trunkline("bundle", "b.zip", *STUDY).returncode == 0
    with zipfile.ZipFile("b.zip") as archive:
        assert not any(name.endswith("model.safetensors") for name in archive.namelist())


@pytest.mark.long
@pytest.mark.parametrize("weights", [{"new": 1}, {"new": 3, "old": 1}], ids=["plain", "replay"])
def test_distilgpt2_continued_on_gsm8k_has_transformers_gradient_chains_and_exports(weights):
    problems = OUTSIDE / "gsm8k/train_2000.jsonl"
    if not problems.exists():
        pytest.skip("the outside data is absent")
    need(GPT2)
    rows = map(json.loads, problems.read_text().splitlines()[:100])
    jsonl("new.jsonl", [{"text": f"{row['question']}\n{row['answer']}"} for row in rows])
    files = {"new": "new.jsonl", "old": str(CORPUS)}
    keys = {"corpora": {name: {"files": files[name]} for name in weights}, "grid": {"lr": 1e-4}}
    study = continued({"hub": GPT2}, **keys, mixes={"mix": {"weights": weights}})
    del study["horizon"]["data"]
    run, peer = opened_sweep(study), load(GPT2).eval()
    run.model.eval()
    (batch,) = run.batches(1)
    theirs = peer(batch.inputs, labels=batch.targets, shift_labels=batch.targets.contiguous()).loss
    theirs.backward()
    torch.testing.assert_close(run.trainer.backward([batch]), theirs)
    exact = load(GPT2).eval().double()
    torch.nn.functional.cross_entropy(exact(batch.inputs).logits.mT, batch.targets).backward()

    def error(model):
        pairs = zip(model.parameters(), exact.parameters(), strict=True)
        return max((own.grad - true.grad).norm() / true.grad.norm() for own, true in pairs)

    assert error(run.model) < 2 * error(peer) < 1e-2
    _, chained = train(study)
    export_run(plan(study).store, chained, Path("out"))
    (stored,) = Path("results/store/weights", chained.identity).glob("*.safetensors")
    exported = load("out").state_dict()
    torch.testing.assert_close(load_file(stored), {key: exported[key] for key in load_file(stored)})
    assert not torch.equal(exported["lm_head.weight"], peer.lm_head.weight)
    study["horizon"]["horizons"] = {"tokens": 1280}
    assert outcome(chained) == outcome(*train(study, store="other"), "other")


def test_a_models_documents_open_as_its_tokenizer_has_them_and_its_config_can_change():
    folder, own = checkpoint("base", attention_dropout=0.5), tokenizer()
    own.add_special_tokens({"bos_token": "<s>"})
    own.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", None, [("<s>", own.bos_token_id)]
    )
    own.save_pretrained(folder)
    study = continued({"folder": "base", "config": {"attention_dropout": 0}})
    assert opened_sweep(study).model.config.attention_dropout == 0
    tokens = streams(plan(study))[0].tolist()
    after_an_end = {
        tokens[at + 1] for at in range(len(tokens) - 1) if tokens[at] == own.eos_token_id
    }
    assert after_an_end == {tokens[0]} == {own.bos_token_id}


def test_stages_of_pretraining_carry_lines_and_seeds_and_go_on_to_a_fine_tune():
    first = horizon(optimizers={"adamw": {}, "muon": {}}, seeds=[1, 2], baseline="adamw", **SHORT)
    first["horizon"]["model"] |= {"document_mask": True, "context": 96}
    first["horizon"] |= {"batch_size": 1, "horizons": {"tokens": 960}}
    more = continued({"stage": "horizon", "context": 96}, batch_size=1, horizons={"tokens": 960})
    more["horizon"]["grid"] = {"lr": [1e-30]}
    tune = {
        "model": {"stage": "more", "winner": "muon"},
        "steps": 1,
        "max_length": 96,
        "seeds": [2],
    }
    study = first | {"stages": {"more": more}, "finetune": tune | {"data": {"files": str(CHAT)}}}
    study["evaluations"] = {"held": {"files": str(CORPUS), "limit": 2}, "said": questions(limit=1)}
    assert any('without the "document_mask"' in words for words in plan(study).warnings())
    runs = tables(study, "stages.more.horizon")["horizon_runs"]
    assert list(zip(runs["parent_line"], runs["seed"], strict=True)) == [
        *(("adamw", 1), ("adamw", 2), ("muon", 1), ("muon", 2))
    ]
    (gap,) = sweep_tables(runs)["horizon_comparison"].to_dict("records")
    assert (gap["a"], gap["b"], gap["seeds"]) == ("sync, adamw", "sync, muon", 2)
    scores = tables(study, "stages")["stages"].query("metric == 'loss'").set_index("stage")
    assert list(scores.loc["more", "from_line"]) == ["adamw", "muon"]
    assert list(scores.loc["more", "mean"]) == pytest.approx(
        list(scores.loc["horizon", "mean"]), abs=1e-4
    )
    store, (tuned,) = plan(study).store, plan(study).parts["finetune"].runs
    (parent,) = tuned.job.recipe.made_from
    (origin,) = (run.job.recipe.made_from[0] for run in plan(study).runs if run.identity == parent)
    as_json("forget", origin, *STUDY)
    assert not (store.has(parent) or store.has(tuned.identity))


def test_a_fine_tune_starts_from_the_winner_of_transformers_model_and_scores_it():
    tune = {"model": {"winner": "sync"}, "data": {"files": str(CHAT)}, "steps": 1, "max_length": 96}
    study = fresh("llama", horizons={"tokens": 960}, batch_size=1) | {"finetune": tune}
    study["horizon"]["model"]["context"] = 96
    study["evaluations"] = {"held": {"files": str(CORPUS), "limit": 2}}
    best = tables(study, "evaluations")["evaluations_best"].query("metric == 'loss'")
    means = best.set_index("line")["mean"]
    assert means["base"] == pytest.approx(means["sync"], abs=1e-6) != means["finetune"]


@pytest.mark.parametrize(
    "study", [horizon, lambda **keys: fresh("llama", **keys)], ids=["ours", "theirs"]
)
def test_fsdp2_and_checkpointing_give_the_loss_of_one_plain_rank(study):
    keys = {"evaluation_tokens": 192, "horizons": {"tokens": [640, 1280]}}
    plain = train(study(**keys))
    recomputed = train(study(**keys, gradient_checkpointing=True))
    assert [r.result["loss"] for r in recomputed] == [r.result["loss"] for r in plain]
    keys |= {"ranks": 2, "parallel": "fsdp2", "gradient_checkpointing": True}
    sharded = train(study(**keys))
    assert [r.result["loss"] for r in sharded] == pytest.approx(
        [r.result["loss"] for r in plain], abs=2e-5
    )
    assert sharded[1].result["start_tokens"] > 0
    folders = (Path("results/store/weights", runs[1].identity) for runs in (plain, sharded))
    torch.testing.assert_close(
        *(load_file(next(f.glob("*.safetensors"))) for f in folders), atol=2e-4, rtol=0
    )
    alone = train(study(**keys | {"horizons": {"tokens": 1280}}), store="other")
    assert outcome(sharded[1]) == outcome(*alone, "other")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (
            {"architecture": "qwen3-moe"},
            'no causal architecture "qwen3-moe". Did you mean "qwen3_moe"',
        ),
        ({"architecture": "qwen3_moe", "config": {"num_expert": 2}}, 'Did you mean "num_experts"'),
        ({"architecture": "llama", "config": {"hidden_size": 4}}, 'so leave "width" out'),
        ({"architecture": "llama", "config": {"vocab_size": 4}}, 'cannot change "vocab_size"'),
        ({"architecture": "llama", "heads": None}, 'the key "heads" is missing'),
        ({"architecture": "mamba"}, "mamba has no such size"),
        ({"architecture": "llama", "window": 4}, 'takes no "window"'),
        ({"architecture": "llama", "parametrization": "mup"}, 'takes no "parametrization"'),
        ({"architecture": "llama", "mlp": "lab:Own"}, '"mlp" cannot be used with'),
        ({"config": {"num_experts": 2}}, '"config" needs an "architecture"'),
        ({"architecture": "llama", "revision": "main"}, '"revision" needs "hub"'),
    ],
)
def test_a_model_that_would_not_be_as_written_is_refused(model, cause):
    with pytest.raises(InputError, match=f"horizon.model.*{cause}"):
        plan(horizon(model=model))


@pytest.mark.parametrize(
    ("start", "keys", "cause"),
    [
        ({"width": 8}, {}, 'a pretrained model takes no "width"'),
        ({"context": 513}, {}, "context 513 is over the model's 512"),
        ({"config": {"intermediate_size": 8}}, {}, "cannot change the shapes"),
        ({}, {"tokenizer": {"vocab_size": 300}}, "brings its own tokenizer"),
        ({}, {"methods": "awc2"}, "awc2 needs our own model"),
        (
            {},
            {"ranks": 2, "parallel": "fsdp2", "optimizers": {"muon": {}}},
            "cannot be used with muon",
        ),
        ({}, {"models": {"a": {}, "b": {"folder": "other"}}}, "not known to share a tokenizer"),
    ],
)
def test_a_start_that_cannot_be_continued_as_written_is_refused(start, keys, cause):
    checkpoint("base"), checkpoint("other", template=None)
    study = continued({"folder": "base", **start})
    study["horizon"] |= keys
    with pytest.raises(InputError, match=cause):
        plan(study)
