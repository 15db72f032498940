"""Our training against TRL's `SFTTrainer`, on the same model and batches."""

import datasets
import peft
import pytest
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import checkpoint
from tests.support.studies import finetune, from_folder, opened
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
