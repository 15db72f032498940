"""What the columns of a fine-tune's tables mean."""

from trunkline.report.meanings import ANY_NAME, Meanings, audit_of, ends, some
from trunkline.studies.finetune.grid import KEYS, column_of
from trunkline.studies.finetune.spec import FinetuneRun
from trunkline.studies.horizon.meanings import DECISION, MEASURE

# The keys of a run that hold keys of their own, and whose columns keep that prefix.
MAPPINGS = ("data", "model", "tokenizer", "schedule", "env")
TUNED = Meanings(
    "Settings of a fine-tune",
    "These columns give a configuration. The tables always have `lr` and `lora_rank`, and each "
    "other key that the grid has. [The study file](../config/README.md#finetune) explains them.",
    {
        "lr": "The peak learning rate.",
        "lora_rank": "The rank of the LoRA adapters. Without LoRA it is empty.",
        "planned_steps": "The key `steps`.",
        "loss_function": "The key `loss`.",
        " ".join(name for name in KEYS if name not in ("lr", "lora_rank")): (
            "That key of `optimizer`, `lora` or `schedule`."
        ),
        " ".join(key for key in FinetuneRun.model_fields if column_of(key) == key): (
            "The key of that name. A mapping is written out in words."
        ),
        " ".join(f"{key}_{ANY_NAME}" for key in MAPPINGS): (
            "A key within that mapping, such as `model_width` for `model.width`."
        ),
    },
)
ROWS = {
    "rows": "The number of conversations or texts in the training data.",
    "rows_cut": "How many of those were cut at `max_length`.",
    "rows_without_targets": "How many were left out, because no token to learn from remained.",
}
RUNS = Meanings(
    "finetune",
    "A row for each configuration and seed. Losses are in nats per target token.",
    {
        "identity": "The hash of the run's recipe, which names it in the store.",
        "base": "The model that the run started from.",
        "seed": "The seed, which sets the order of the rows and what is random in the model.",
        "status": "`completed`, `diverged`, or `stopped` by pruning.",
        "steps": "The number of steps that it trained.",
        "tokens": "The tokens that it trained on, without padding.",
        "passes": "How many times it read its rows.",
        "first_loss": "The training loss of the first step.",
        "final_loss": "The mean training loss over the last tenth of the steps.",
        "tokens_per_second": "The training speed, without the first two steps.",
        "peak_mib": "The highest `memory_mib` of any step, in MiB.",
        **ROWS,
        "rows_left_out": "How many further rows were left out, as marked bad answers.",
        "val_loss": "The loss on the held-out rows at `best_step`.",
        "best_step": "The step with the lowest validation loss, whose weights the run keeps.",
        "final_val_loss": "The loss on the held-out rows at the last validation.",
        "base_val_loss": "The loss on the held-out rows before training.",
        "validation_rows": "The number of held-out rows. It is empty if none are held out.",
        "validation_rows_trained": "How many of those ask what a training row asks.",
        **MEASURE,
        "line": (
            "The group that the run is ranked in. Runs that validate on different tokens are in "
            "different groups. With one group it is empty."
        ),
        "configuration": "The tuned settings in words, as in `lr=0.001 lora_rank=16`.",
        "tuned": "The columns in which the configurations differ, with spaces between them.",
        "winner": "Whether the run's configuration wins its group, or is the only one.",
    },
    (TUNED,),
)
BEST = Meanings(
    "finetune_best",
    "A row for the winner of each group. It has the lowest mean `val_loss`, or under `choose_by` "
    "the lowest mean `score`, among the configurations that completed with every seed.",
    {
        **some(RUNS.columns, ["line", "configuration"]),
        "identity": "The identity of the winner's run with its first seed.",
        "seeds": "The number of its seeds.",
        "val_loss": "Its mean loss on the held-out rows, in nats per target token.",
        **ends("val_loss", "It is over the seeds, and empty with one."),
        "base_val_loss": "The mean of that loss before training.",
        "measure": MEASURE["measure"],
        "score": "Only under `choose_by`: its mean value of `measure`, in that metric's unit.",
        **ends("score"),
        "configs": "The number of configurations that were tried in the group.",
        "at_grid_edge": "Whether it has the lowest or highest value tried of a tuned number.",
        "edge_settings": "The names of those settings, with spaces between them.",
        "runner_up": "The configuration that came second.",
        "lead": "The runner-up's loss or score minus the winner's, averaged over the seeds.",
        **ends("lead", "It is paired by seed, and empty with one."),
    },
    (TUNED,),
)
STEP = {
    "step": "The step, counted from 1.",
    "loss": "The step's training loss, in nats per target token.",
    "grad_norm": "The norm of the gradient, before it is clipped.",
    "seconds": "The time that the step took, in seconds.",
    "lr": "The step's learning rate.",
    "tokens": "The step's tokens without padding, summed over the ranks.",
    "token_accuracy": "The share of the targets that no other token was likelier than.",
    "tokens_per_second": "The step's tokens over its seconds.",
    "memory_mib": (
        "The peak memory of the rank that used most, in MiB. For a fine-tune on a CPU, it is the "
        "process's peak so far."
    ),
    "power_watts": "The summed power of the GPUs, in watts. It is empty unless NVML reports it.",
}
STEPS = Meanings(
    "finetune_steps",
    "A row for each run and step.",
    {
        **STEP,
        "val_loss": "The loss on the held-out rows, after those steps that are validated.",
        "identity": "The identity of the run.",
    },
)
DECISIONS = Meanings(
    "finetune_decisions",
    "A row for each choice that [pruning](finetuning.md) made about a configuration.",
    {
        "line": RUNS.columns["line"],
        "percent": "How far the runs had come, in percent of their steps.",
        **DECISION,
    },
    (TUNED,),
)
TABLES = (RUNS, BEST, STEPS, DECISIONS, audit_of("finetune", "The run that the finding is about."))
