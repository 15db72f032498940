"""The Transformers `Trainer` as a contender. It neither logs nor saves."""

from typing import Any

from measuring import Turns
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

QUIET = {
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
    # It would look at every loss, and so make a GPU wait.
    "logging_nan_inf_filter": False,
}


class TakingTurns(TrainerCallback):
    def __init__(self, turns: Turns, steps_in_a_turn: int = 1) -> None:
        self.turns, self.steps_in_a_turn = turns, steps_in_a_turn

    def on_step_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step % self.steps_in_a_turn == 0:
            self.turns.wait()


def train(model: Any, rows: Any, taking: TakingTurns, collate: Any = None, **settings: Any) -> None:
    """Train until the turns end, with the defaults beside `settings`: SDPA and fused AdamW."""
    arguments = TrainingArguments("unused", max_steps=10**6, **QUIET, **settings)
    Trainer(model, arguments, collate, train_dataset=rows, callbacks=[taking]).train()
