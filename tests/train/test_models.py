"""Pretrained models, and the combinations that are refused."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import checkpoint
from tests.support.studies import finetune, from_folder, identities, opened, plan, train, variants
from trunkline.base.errors import InputError
from trunkline.train import causal_lm
from trunkline.train.causal_lm import Scored, summed_loss
from trunkline.train.loop import Batch


@pytest.mark.parametrize(
    ("change", "device", "message"),
    [
        ({"ulysses": 2}, "cpu", "so ranks must be a multiple of it"),
        ({"ulysses": 4, "ranks": 4}, "cpu", "it must divide the model's 2"),
        ({"ulysses": 2, "ranks": 2, "max_length": 95}, "cpu", "must divide max_length 95"),
        ({"ulysses": 2, "ranks": 2, "attention": "eager"}, "cpu", "ulysses cannot wrap"),
        ({"reshard": False}, "cpu", 'needs "parallel: fsdp2"'),
        ({"attention": "flash_attention_2"}, "cpu", "flash_attention_2 needs a GPU"),
        ({"attention": "flash"}, "cuda", 'needs "precision: bf16"'),
        ({"attention": "flash", "precision": "bf16", "packing": True}, "cuda", "takes no mask"),
        ({"lora": {"targets": "lm_head"}}, "cpu", "arm b: the chunked loss goes around the head"),
        ({"model": {"architecture": "gpt2"}, "lora": {}}, "cpu", 'gpt2 has no "k_proj"'),
        ({"python": "no/python"}, "cpu", '"no/python" is no program'),
        ({"python": "/bin/false"}, "cpu", "does not run as Python"),
        ({"libraries": "no-such-library"}, "cpu", "-m pip install no-such-library"),
        ({"env": {"A=B": 1}}, "cpu", '"A=B" cannot be an environment variable'),
        ({"model": {"folder": "none"}, "tokenizer": None}, "cpu", '"none" is no folder'),
    ],
)
def test_an_impossible_combination_is_refused_at_planning(change, device, message):
    with pytest.raises(InputError, match=rf"study.yaml: variants.changes.x.*{re.escape(message)}"):
        plan(variants(changes={"x": change}) | {"device": device})


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({}, {"ulysses": 3, "ranks": 3}, "it must divide the model's 4"),
        ({}, {"max_length": 513}, "max_length 513 is over the model's 512"),
        ({"final_logit_softcapping": 30}, {}, "its config sets final_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, {}, "this model is quantized"),
    ],
)
def test_a_models_config_is_consulted_at_planning(config, change, message):
    path = checkpoint("model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(InputError, match=message):
        plan(variants(from_folder("model", **change)))


@pytest.mark.parametrize("kind", ["mamba", "bloom"])
def test_a_model_that_ignores_positions_trains_but_is_not_packed(kind):
    settings = from_folder(checkpoint("model", kind), attention="eager", steps=2, max_length=32)
    plain, chunked = (
        opened(finetune(**settings, loss=loss)).train()["losses"] for loss in ("nll", "chunked_nll")
    )
    assert chunked == pytest.approx(plain, abs=1e-5)
    with pytest.raises(InputError, match="it lets packed documents see each other"):
        opened(finetune(**settings, packing=True)).new_trainer(1)


def test_a_model_that_mixes_positions_outside_attention_is_refused_ulysses():
    from transformers import AutoModelForCausalLM

    from trunkline.train.causal_lm import check_ulysses

    folder = checkpoint("model", "lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(InputError, match="its positions meet in more than plain attention"):
        check_ulysses(AutoModelForCausalLM.from_pretrained(folder), "")


def test_a_misspelt_lora_target_is_refused_beside_a_good_one():
    settings = from_folder(checkpoint("model"), lora={"targets": ["q_proj", "vproj"]})
    with pytest.raises(InputError, match=r'no linear layer "vproj".*v_proj'):
        opened(finetune(**settings)).new_trainer(1)


def test_a_folder_is_known_by_its_content_and_watched_until_it_is_loaded():
    folder = checkpoint("model")
    shutil.copytree(folder, "moved")
    Path("moved/README.md").write_text("No part of the model.")
    first = identities(finetune(**from_folder(folder)))
    assert identities(finetune(model={"hub": "moved"}, tokenizer=None)) == first
    run = opened(finetune(**from_folder(folder)))
    weights = load_file(file := folder / "model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items()}
    del weights["model.norm.weight"]
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(
        InputError, match=r"model\.safetensors: changed since the study was planned"
    ):
        run.new_trainer(1)
    assert identities(finetune(**from_folder(folder))) != first
    with pytest.raises(InputError, match=r"has no weights for model\.norm\.weight"):
        opened(finetune(**from_folder(folder))).new_trainer(1)


def test_weights_are_exact_where_the_config_names_a_narrower_type():
    path = checkpoint("model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    loaded = opened(finetune(**from_folder("model"))).new_trainer(1).model.state_dict()
    assert all(torch.equal(loaded[k], v) for k, v in load_file("model/model.safetensors").items())


def test_the_attention_setting_chooses_the_kernel():
    def kernels(attention):
        run = opened(finetune(attention=attention))
        with torch.profiler.profile() as profile:
            run.new_trainer(1).backward(run.batches(1))
        return " ".join(event.name for event in profile.events())

    assert "flash_attention_for_cpu_backward" in kernels("flash")
    assert "flash" not in kernels("math")


def test_packed_rows_in_one_row_as_flash_attn_takes_them_give_the_same_loss():
    run = opened(finetune(packing=True, max_length=256))
    scored = Scored(run.new_trainer(1).model, run.recipe, run.hits)
    (batch,) = run.batches(1)
    flat = run.recipe.model_copy(update={"attention": "flash_attention_2"})
    torch.testing.assert_close(*(summed_loss(scored, r, None, batch) for r in (run.recipe, flat)))


def test_a_whole_step_without_targets_is_a_zero_and_a_warning(capsys):
    run = opened(finetune())
    (batch,), trainer = run.batches(1), run.new_trainer(1)
    trainer.update([Batch(batch.inputs, torch.full_like(batch.targets, -100), 0, batch.extras)])
    assert trainer.history.tolist() == [[0, 0]]
    assert "step 1 has no targets" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_model_without_sdpa_trains_under_the_default_attention_as_transformers_has_it(kind):
    folder = checkpoint(kind, kind, num_local_experts=4, num_experts_per_tok=2)
    run = opened(finetune(**from_folder(folder)))
    (batch,) = run.batches(1)
    logits = AutoModelForCausalLM.from_pretrained(folder)(batch.inputs).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
    assert float(run.new_trainer(1).backward([batch])) == pytest.approx(expected.item(), rel=1e-5)
    with pytest.raises(InputError, match=f'{kind} cannot use .*"attention: math".* Leave that out'):
        opened(finetune(**from_folder(folder, attention="math"))).new_trainer(1)


def test_flash_attention_2_is_refused_without_its_package_and_fetches_nothing(monkeypatch):
    monkeypatch.setattr(causal_lm, "is_flash_attn_2_available", lambda: False)
    run = opened(finetune())
    on_a_gpu = {"attention": "flash_attention_2", "device": "cuda", "precision": "bf16"}
    run.recipe = run.recipe.model_copy(update=on_a_gpu)
    with pytest.raises(InputError, match="needs the flash-attn package"):
        run.new_trainer(1)


def test_a_sharded_lora_with_its_base_in_bf16_has_the_losses_of_a_pairs_arm_in_fp32():
    keys = {"precision": "bf16", "lora": {}, "ranks": 2, "parallel": "fsdp2", "steps": 2}
    keys = from_folder(checkpoint("base", dtype=torch.bfloat16), **keys, max_length=32)
    (single,), (pair,) = train(finetune(**keys, seed=0)), train(variants(keys, seeds=[0]))
    assert single.result["losses"] == pair.result["a"]["losses"]
