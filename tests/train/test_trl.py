"""Our training against TRL's `SFTTrainer`, on the same model and batches."""

import datasets
import peft
import pytest
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import checkpoint
from tests.support.studies import CHAT, finetune, from_folder, opened, train
from trunkline.train import lora

STEPS, BATCH, LR = 12, 2, 0.01


@pytest.mark.parametrize(
    ("loss", "adapters", "accumulation"),
    [("nll", None, 1), ("chunked_nll", None, 1), ("nll", None, 2), ("chunked_nll", {}, 2)],
)
def test_loss_gradient_norm_rate_and_accuracy_follow_trls(
    loss, adapters, accumulation, record_property
):
    folder = checkpoint("model", "qwen3")
    settings = {"steps": STEPS, "batch_size": BATCH, "accumulation": accumulation, "lora": adapters}
    run = opened(finetune(**from_folder(folder, loss=loss, optimizer={"lr": LR}, **settings)))
    trainer = run.new_trainer(STEPS)
    model = AutoModelForCausalLM.from_pretrained(folder)
    if adapters is not None:
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=run.recipe.lora.targets)
        model = peft.get_peft_model(model, config)
        peft.set_peft_model_state_dict(model, lora.adapter_weights(trainer.model))
    ours = list(run.steps(trainer))

    spans = (run.rows._row_at(at)[0] for at in range(STEPS * BATCH * accumulation))
    rows = [
        {"input_ids": run.rows.tokens[s].tolist(), "completion_mask": run.rows.mask[s].tolist()}
        for s in spans
    ]
    arguments = trl.SFTConfig(
        output_dir="trl",
        loss_type=loss,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=accumulation,
        learning_rate=LR,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    tokenizer, data = AutoTokenizer.from_pretrained(folder), datasets.Dataset.from_list(rows)
    peer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    peer.train()
    theirs = peer.state.log_history[:STEPS]

    def column(name):
        return [float(step[name]) for step in theirs]

    record_property(
        "loss_gap", max(abs(s.loss - x) for s, x in zip(ours, column("loss"), strict=True))
    )
    assert [step.loss for step in ours] == pytest.approx(column("loss"), abs=1e-4)
    assert [step.grad_norm for step in ours] == pytest.approx(column("grad_norm"), rel=1e-3)
    assert [step.lr for step in ours] == pytest.approx(column("learning_rate"))
    assert sum(step.tokens for step in ours) == column("num_tokens")[-1]
    assert ours[-1].loss < ours[0].loss - 0.05
    # TRL takes the mean of its micro-batches' accuracies, and we count over the whole step.
    if accumulation == 1:
        accuracies = [step.token_accuracy for step in ours]
        assert accuracies == pytest.approx(column("mean_token_accuracy"), abs=1e-6)
        assert len(set(accuracies)) > 3


@pytest.mark.parametrize(("kind", "accumulation"), [("cosine", 1), ("linear", 2)])
def test_with_epochs_and_a_warm_up_both_losses_follow_trls(kind, accumulation, record_property):
    folder = checkpoint("model", "qwen3")
    settings = {"epochs": 2, "steps": None, "batch_size": 4, "accumulation": accumulation}
    settings |= {"schedule": {"kind": kind, "warmup_percent": 25}, "validations": 2}
    data = {"files": str(CHAT), "max_rows": 24, "validation_fraction": 0.25}
    study = finetune(**from_folder(folder, data=data, optimizer={"lr": 0.003}, **settings))
    run, (record,) = opened(study), train(study)

    def dataset(rows, first=0):
        spans = (rows._row_at(first + at)[0] for at in range(len(rows)))
        return [
            {"input_ids": rows.tokens[s].tolist(), "completion_mask": rows.mask[s].tolist()}
            for s in spans
        ]

    class OurOrder(trl.SFTTrainer):
        def _get_train_sampler(self, *_):
            return Epochs()

    class Epochs:
        """Each pass gives the next of our epochs, which stand in the data set one after another."""

        passes = 0

        def __len__(self):
            return len(run.rows)

        def __iter__(self):
            Epochs.passes += 1
            return iter(range((Epochs.passes - 1) * len(self), Epochs.passes * len(self)))

    arguments = trl.SFTConfig(
        output_dir="trl",
        num_train_epochs=2,
        lr_scheduler_type=kind,
        warmup_steps=0.25,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=64,
        gradient_accumulation_steps=accumulation,
        learning_rate=0.003,
        completion_only_loss=True,
        eval_strategy="epoch",
        eval_on_start=True,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    peer = OurOrder(
        AutoModelForCausalLM.from_pretrained(folder),
        arguments,
        train_dataset=datasets.Dataset.from_list(
            dataset(run.rows) + dataset(run.rows, run.rows.period)
        ),
        eval_dataset=datasets.Dataset.from_list(dataset(run.held_out)),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )
    peer.train()

    def column(name):
        return [float(entry[name]) for entry in peer.state.log_history if name in entry]

    ours = record.result["losses"] + record.result["validation"]["losses"]
    theirs = column("loss") + column("eval_loss")
    record_property("loss_gap", max(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert record.result["lrs"] == pytest.approx(column("learning_rate"))
    assert column("eval_loss")[-1] < column("eval_loss")[0] - 0.05
