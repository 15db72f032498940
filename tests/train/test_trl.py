"""DPO, KTO and GRPO, against plain scripts that call TRL's trainers."""

import subprocess
from pathlib import Path

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file

from tests.support.post_training import OPTIONS, REWARD, ROWS, jsonl, objective
from tests.support.starts import SOCKETS, until
from tests.support.studies import (
    as_json,
    command,
    identities,
    job_file,
    plan,
    prepared,
    report,
    train,
)
from trunkline.base import deadline
from trunkline.base.errors import InputError, OutOfTimeError
from trunkline.data.problem_rows import matches
from trunkline.store.states import saved_states
from trunkline.train.export import export_run
from trunkline.worker.runner import run_job

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def plain_trl(name, lora=None, **fields):
    """Train as TRL's documentation does, and return the trainer."""
    settings = {"output_dir": "plain", "max_steps": 4, "per_device_train_batch_size": 4}
    settings |= {"learning_rate": 0.003, "logging_steps": 1, "bf16": False, "use_cpu": True}
    settings |= {"save_strategy": "no", "gradient_checkpointing": False}
    config = getattr(trl, f"{name.upper()}Config")(**settings | OPTIONS[name] | fields)
    given = {"peft_config": lora, "train_dataset": Dataset.from_list(ROWS[name])}
    if name == "grpo":
        exec(REWARD, names := {})
        given["reward_funcs"] = names["letters"]
    transformers.set_seed(config.seed)
    trainer = getattr(trl, f"{name.upper()}Trainer")("base", args=config, **given)
    trainer.train()
    return trainer


def assert_same_logs(result, trainer):
    theirs = trainer.state.log_history[:-1]
    assert result["losses"] == pytest.approx([step["loss"] for step in theirs], abs=1e-6)
    assert result["lrs"] == [step["learning_rate"] for step in theirs]
    assert len(set(result["grad_norms"])) == len(theirs)
    kept = theirs[0].keys() - {"loss", "grad_norm", "learning_rate", "epoch", "step", "num_tokens"}
    assert kept == result["logged"].keys()
    for name in kept - {"step_time"}:
        assert result["logged"][name] == pytest.approx([s.get(name) for s in theirs], abs=1e-4)


def exported(study, record):
    export_run(plan(study).store, record, Path("out"))
    return transformers.AutoModelForCausalLM.from_pretrained("out").state_dict()


@pytest.mark.parametrize("name", ["dpo", "kto", "grpo"])
def test_an_objective_has_the_logs_and_the_weights_of_a_plain_script(name):
    schedule = {"kind": "cosine", "warmup_percent": 25}
    study = objective(name, schedule=schedule, accumulation=2, batch_size=2)
    (record,) = train(study)
    fields = {"lr_scheduler_type": "cosine", "warmup_steps": 1, "gradient_accumulation_steps": 2}
    trainer = plain_trl(name, per_device_train_batch_size=2, **fields)
    assert_same_logs(record.result, trainer)
    torch.testing.assert_close(exported(study, record), trainer.model.state_dict())
    assert record.recipe["trl"]["libraries"] == {"trl": trl.__version__}
    assert min(record.result["step_tokens"]) > 20


def test_lora_and_epochs_are_those_of_a_plain_script():
    study = objective(
        "dpo", lora={"rank": 2, "targets": ["q_proj", "v_proj"]}, steps=None, epochs=2
    )
    (record,) = train(study)
    lora = LoraConfig(
        r=2, lora_alpha=32, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    )
    trainer = plain_trl("dpo", lora, max_steps=-1, num_train_epochs=2)
    assert_same_logs(record.result, trainer)
    assert plan(study).runs[0].job.last_step == len(record.result["losses"]) == 6
    torch.testing.assert_close(
        exported(study, record), trainer.model.merge_and_unload().state_dict()
    )


def weights_of(planned):
    folder = planned.store.weights_path(planned.runs[0].identity)
    return load_file(folder / "model-00001.safetensors")


def assert_as_if_unbroken(study):
    (resumed,), (unbroken,) = train(study), train(study, store="other")
    assert resumed.result["resumed_from"] and not unbroken.result["resumed_from"]
    for key in ("losses", "grad_norms", "step_tokens", "validation"):
        assert resumed.result.get(key) == unbroken.result.get(key)
    ours, theirs = weights_of(plan(study)), weights_of(plan(study, store="other"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert not saved_states(plan(study).store, resumed.identity)


def test_a_killed_dpo_run_resumes_to_the_same_weights(cold):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 2}
    data = {"files": "dpo.jsonl", "validation_fraction": 0.2}
    study = objective("dpo", steps=40, options=options, data=data) | {"checkpoint_seconds": 1e-3}
    planned = prepared(study)
    job = planned.runs[0].job
    with subprocess.Popen(command("run", job_file(job)), stdout=subprocess.DEVNULL) as process:
        until(lambda: any(state.step > 3 for state in saved_states(planned.store, job.identity)))
        process.kill()
    until(lambda: not planned.store.is_locked(job.identity))
    assert not planned.store.has(job.identity)
    assert_as_if_unbroken(study)


def test_grpo_stops_between_its_batches_of_samples_when_time_is_up_and_goes_on(monkeypatch):
    study = objective("grpo", steps=6, options=OPTIONS["grpo"] | {"num_iterations": 2})
    job = prepared(study).runs[0].job
    with monkeypatch.context() as patch:
        patch.setenv(deadline.VARIABLE, "0")
        with pytest.raises(OutOfTimeError, match="saved at step 2"):
            run_job(job_file(job))
    assert_as_if_unbroken(study)


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_two_ranks_train_one_model(name):
    reward = {"reward": "exact_match"} if name == "grpo" else {}
    study = objective(name, ranks=2, batch_size=2, **reward) | {"checkpoint_seconds": 1e-3}
    (record,) = train(study)
    assert len(record.result["losses"]) == 4
    if name == "dpo":
        (alone,) = train(objective(name))
        assert record.result["losses"] == pytest.approx(alone.result["losses"], abs=1e-5)
        assert record.result["step_tokens"] == alone.result["step_tokens"]


def test_a_grid_tunes_an_option_and_its_losses_are_not_ranked_against_each_other():
    data = {"files": "dpo.jsonl", "validation_fraction": 0.25}
    study = objective("dpo", options=None, data=data, grid={"beta": [0.1, 0.5]}, validations=2)
    del study["finetune"]["options"]
    assert "have losses that mean different things" in " ".join(plan(study).warnings())
    made = report(study, "finetune")
    runs, steps = made["finetune"], made["finetune_steps"]
    assert list(runs["line"]) == ["option_beta=0.1", "option_beta=0.5"]
    assert list(runs["base_val_loss"]) == pytest.approx([0.693147] * 2, abs=1e-5)
    assert (list(runs["best_step"]), set(runs["trained_by"])) == ([4, 4], {"dpo"})
    assert steps["logged_rewards/accuracies"].notna().all()
    assert made["finetune_comparison"].empty and "DPO on base" in made["text"]
    study["finetune"]["grid"] = {"options": {"beta": [0.1, 0.5]}}
    assert identities(study) == list(runs["identity"])


def test_the_audit_judges_a_policy_by_its_reward():
    made = report(
        objective("grpo", reward="exact_match", options=OPTIONS["grpo"] | {"beta": 0}), "finetune"
    )
    assert "no_signal" in set(made["finetune_audit"]["check"])
    assert not {"absurd_loss", "no_learning"} & set(made["finetune_audit"]["check"])
    assert "took its training reward from 0.0000 to 0.0000" in made["text"]


def test_a_reward_is_watched_and_gets_text_for_prompts_that_are_text(monkeypatch):
    rows = [{"question": f"Say {n}.", "level": n} for n in range(4)]
    study = objective("grpo", data={"files": jsonl("plain.jsonl", rows)}, steps=1)
    Path("lab.py").write_text(
        "def letters(prompts, completions, level, **kwargs):\n"
        "    assert prompts == [f'Say {n}.' for n in level]\n"
        "    return [float(open('worth' + '.txt').read()) + 0 * len(c + '') for c in completions]\n"
    )
    Path("worth.txt").write_text("2")
    with monkeypatch.context() as cold, pytest.raises(InputError, match=r'reads "worth\.txt", wh'):
        cold.setenv(SOCKETS, "")
        train(study)
    study["finetune"]["sources"] = "worth.txt"
    (record,) = train(study)
    assert record.result["logged"]["reward"] == [2.0]
    Path("worth.txt").write_text("3")
    assert identities(study) != [record.identity]


def test_each_seed_of_kto_has_its_own_order_and_the_first_that_of_the_file():
    first, second = train(objective("kto", seeds=[1, 2]))
    assert first.result["step_tokens"] != second.result["step_tokens"]
    assert identities(objective("kto", seed=1)) == [first.identity]


@pytest.mark.parametrize(
    "form",
    [
        {"prompt": "a", "chosen": "B", "rejected": "X"},
        {"question": "a", "chosen": "B", "rejected": "X"},
        {
            name: [{"role": "user", "content": "a"}, {"role": "assistant", "content": text}]
            for name, text in (("chosen", "B"), ("rejected", "X"), ("messages", "B"))
        },
    ],
)
def test_the_usual_forms_of_a_pair_give_the_same_rows(form):
    named = {"prompt_field": "question"} if "question" in form else {}
    plan(objective("dpo", data={"files": jsonl("one.jsonl", [form]), **named}))
    (shown,) = as_json("rows", "--configfile", "study.yaml")["rows"]
    texts = ["".join(part["text"] for part in row["stretches"]) for row in shown["first"]]
    assert texts == [f"user\na<|end|>assistant\n{answer}<|end|>" for answer in "BX"]


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("dpo", {"question": "a", "chosen": "B", "rejected": "X"}, '"chosen" answers no "prompt"'),
        ("dpo", {"prompt": None, "chosen": "B", "rejected": "X"}, '"chosen" answers no "prompt"'),
        ("grpo", {"prompt": None, "answer": "B"}, '"prompt" is null'),
    ],
)
def test_a_row_without_its_prompt_is_refused_for_that(name, row, cause):
    with pytest.raises(InputError, match=f"one.jsonl: line 1: {cause}"):
        plan(objective(name, data={"files": jsonl("one.jsonl", [row])}))


def test_a_field_that_has_a_key_of_ours_is_that_key_and_the_usual_rate_is_trls():
    study = objective("dpo")
    del study["finetune"]["optimizer"]
    assert plan(study).runs[0].job.recipe.optimizer.lr == trl.DPOConfig.learning_rate
    study["finetune"]["options"] = {"beta": 0.3, "learning_rate": "3e-3"}
    assert identities(study) == identities(objective("dpo"))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dpo", {"options": {"betta": 1}}, 'has no field "betta". Did you mean "beta"'),
        ("dpo", {"options": {"beta": "high"}}, '"beta" takes a value of the type float'),
        ("grpo", {"options": {"num_generations": 3}}, "must be divisible by num_generations"),
        ("dpo", {"options": {"learning_rate": 1}}, '"options.learning_rate" or "optimizer.lr"'),
        ("dpo", {"options": {"seed": 1}}, 'Trunkline itself sets "seed"'),
        ("grpo", {"options": {"use_vllm": True}}, "this needs vllm"),
        ("dpo", {"packing": True}, 'cannot take this "packing"'),
        ("dpo", {"prune": "race"}, 'prune: the runs of "objective: dpo" cannot be stopped'),
        ("dpo", {"reward": "exact_match"}, '"reward" is for "objective: grpo"'),
        ("grpo", {"reward": None}, 'needs a "reward"'),
        ("grpo", {"data": {"files": "grpo.jsonl", "validation_fraction": 0.5}}, "no loss to val"),
        ("kto", {"batch_size": 1}, '"batch_size" of 2 or more'),
        ("dpo", {"objective": "sft"}, '"options" are for'),
        ("kto", {"objective": "dpo"}, 'kto.jsonl: line 1: no field "chosen"'),
        ("grpo", {"objective": "kto", "reward": None, "options": None}, 'no field "label"'),
    ],
)
def test_what_cannot_be_trained_is_refused_while_planning(name, changes, cause):
    study = objective(name, **changes)
    study["finetune"] = {
        key: value for key, value in study["finetune"].items() if value is not None
    }
    with pytest.raises(InputError, match=cause):
        plan(study)


def test_the_built_in_reward_takes_a_text_or_a_final_answer():
    assert matches(" pear\n", "pear") and matches("So it is 1,000.", "Add them.\n#### 1000")
    assert not (matches("pears", "pear") or matches("", "pear") or matches("17", "7"))
