"""What the columns of a fine-tune's tables mean."""

from trunkline.report.meanings import (
    ANY_NAME,
    DECISION,
    FRESH,
    GAP,
    MEASURE,
    OF_A_RUN,
    Meanings,
    audit_of,
    ends,
    some,
)
from trunkline.studies.finetune.spec import COLUMNS, SHORT_NAMES, FinetuneRun

# The keys of a run that hold keys of their own, and whose columns keep that prefix.
MAPPINGS = ("data", "model", "tokenizer", "schedule", "env", "trainer")
TUNED = Meanings(
    "Settings of a fine-tune",
    "These columns give a configuration. The tables always have `lr` and `lora_rank`, and each "
    "other key that the grid has. [The study file](../config/README.md#finetune) explains them.",
    {
        "lr": "The peak learning rate.",
        "lora_rank": "The rank of the LoRA adapters. Without LoRA it is empty.",
        "planned_steps": "The key `steps`.",
        f"option_{ANY_NAME}": "That entry of `options`.",
        "loss_function": "The key `loss`.",
        "optimizer_settings": "The key `optimizer`, where a grid lists it whole.",
        " ".join(name for name in SHORT_NAMES if name not in ("lr", "lora_rank")): (
            "That key of `optimizer`, `lora` or `schedule`."
        ),
        " ".join(key for key in FinetuneRun.model_fields if key not in COLUMNS): (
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
    "A row for each configuration and seed. Losses are in nats per target token, unless they are "
    "TRL's or a script's.",
    {
        "identity": "The hash of the run's recipe, which names it in the store.",
        "base": "The model that the run started from.",
        "start": "If that is a stored run, its identity.",
        "trained_by": "The objective, or `script` for a `trainer`, which counts no tokens or rows.",
        "seed": "The seed, which sets the order of the rows and what is random in the model.",
        "status": "`completed`, `diverged`, or `stopped` by pruning.",
        "steps": "The number of steps that it trained.",
        "tokens": "The tokens that it trained on, without padding.",
        "passes": "How many times it read its rows.",
        "first_loss": "The training loss of the first step.",
        "final_loss": "The mean training loss over the last tenth of the steps.",
        "first_reward final_reward": (
            "Only with a reward: its mean over the first and the last tenth of the steps."
        ),
        "tokens_per_second": "The training speed, without the first two steps.",
        "peak_mib": "The highest `memory_mib` of any step, in MiB.",
        **ROWS,
        "rows_left_out": "How many further rows were left out, as marked bad answers.",
        "val_loss": "The loss on the held-out rows at `best_step`.",
        "best_step": (
            "The step whose weights the run keeps: that with the lowest validation loss, or under "
            "TRL or a script the last."
        ),
        "final_val_loss": "The loss on the held-out rows at the last validation.",
        "base_val_loss": "The loss on the held-out rows before training.",
        "validation_rows": "The number of held-out rows. It is empty if none are held out.",
        "validation_rows_trained": "How many of those ask what a training row asks.",
        **MEASURE,
        "line": (
            "The entry of `lines`, or else of `optimizers`. Where its runs validate on different "
            "tokens, what sets each group of them apart follows. Each line has its own winner."
        ),
        "optimizer": "Only with `optimizers`: the entry of that.",
        "parent_line": (
            "Only where several lines of an earlier stage go on: which one this continues. With "
            "neither `lines` nor `optimizers`, `line` has it too."
        ),
        **OF_A_RUN,
        "configuration": "The tuned settings in words, as in `lr=0.001 lora_rank=16`.",
        "tuned": "The columns that the run's entry tunes, with spaces between them.",
        "winner": "Whether the run's configuration wins its line, or is the only one.",
    },
    (TUNED,),
)
BEST = Meanings(
    "finetune_best",
    "A row for the winner of each line. It has the lowest mean `val_loss`, or under `choose_by` "
    "the best mean `score`, among the configurations that completed with every seed.",
    {
        **some(RUNS.columns, ["line", "optimizer", "parent_line", "configuration"]),
        "identity": "The identity of the winner's run with its first seed.",
        "seeds": "The number of its seeds, `winner_seeds` included.",
        "val_loss": "Its mean loss on the held-out rows, in nats per target token.",
        **ends("val_loss", "It is over the seeds, and empty with one."),
        "base_val_loss": "The mean of that loss before training.",
        **some(MEASURE, ["measure", "unit", "higher_is_better"]),
        **FRESH,
        "score": "Only under `choose_by`: its mean value of `measure`, in that metric's unit.",
        **ends("score"),
        "configs": "The number of configurations that were tried in the line.",
        "at_grid_edge": "Whether it has the lowest or highest value tried of a tuned number.",
        "edge_settings": "The names of those settings, with spaces between them.",
        "runner_up": "The configuration that came second.",
        "lead": "The runner-up's loss or score minus the winner's, averaged over the seeds.",
        **ends("lead", "It is paired by seed, and empty with one."),
    },
    (TUNED,),
)
COMPARISON = Meanings(
    "finetune_comparison",
    "A row for each two lines that differ in one name and share a measure. It "
    "[compares their winners](finetuning.md#compare-methods) by `val_loss`, or under `choose_by` "
    "by `score`. With `winner_seeds`, only those count.",
    {**GAP, "configs_a configs_b": "The number of configurations that each tried."},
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
        f"logged_{ANY_NAME}": "Each other metric that TRL or a script logs, such as `reward`.",
    },
)
DECISIONS = Meanings(
    "finetune_decisions",
    "A row for each choice that [pruning](finetuning.md) made about a configuration.",
    {
        **some(RUNS.columns, ["line", "optimizer", "parent_line"]),
        "percent": "How far the runs had come, in percent of their steps.",
        **DECISION,
    },
    (TUNED,),
)
TABLES = (
    RUNS,
    BEST,
    COMPARISON,
    STEPS,
    DECISIONS,
    audit_of("finetune", "The run that the finding is about."),
)
