"""What a sweep's run logs for the dashboards while it trains. None of it changes the result.

Every few seconds, the steps since the last time are taken from the trainer's history and appended
to the run's file of points. About ten times in a run, the loss on a small sample of the validation
split is logged too.
"""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

from trunkline.base.errors import first_line, warn
from trunkline.live import points
from trunkline.spec.recipes import PretrainRecipe
from trunkline.train.device import synchronize
from trunkline.train.loop import Trainer

MOST_POINTS, VALIDATIONS, FEWEST_STEPS_BETWEEN = 2000, 10, 10
# Looking at the losses makes a GPU wait.
LOOK_SECONDS = 2.0


class LiveCurve:
    """The whole curve from step 1, also where the run continues a trunk or an earlier attempt."""

    def __init__(
        self,
        recipe: PretrainRecipe,
        trainer: Trainer,
        sample: Callable[[], float],
        folder: Path,
        metrics: Mapping[int, Mapping[str, float | None]],
    ) -> None:
        """`sample` gives the loss on a small, fixed part of the validation split.

        `metrics` gains the values of the user's function, by step.
        """
        self._metrics = metrics
        self.recipe, self.trainer, self.folder = recipe, trainer, folder
        self._sample: Callable[[], float] | None = sample
        self._shown_every = -(-recipe.rates.steps // MOST_POINTS)
        self._validated_every = max(FEWEST_STEPS_BETWEEN, recipe.rates.steps // VALIDATIONS)
        self._shown, self._looked = 0, time.monotonic()
        # What validating has taken, which is no part of the run's time.
        self.seconds = 0.0

    def _validation(self) -> dict[str, float]:
        if self._sample is None:
            return {}
        synchronize(self.trainer.device)
        began = time.monotonic()
        try:
            return {"val_loss_sample": self._sample()}
        except Exception as error:  # A user's model can raise anything.
            warn(f"training goes on without validating on the way: {first_line(error)}")
            self._sample = None
            return {}
        finally:
            self.seconds += time.monotonic() - began

    def _show(self, more: dict[str, float]) -> None:
        """Log the steps since the last call. The latest also gets the values of `more`."""
        recipe, last = self.recipe, self.trainer.step
        first, self._shown, self._looked = self._shown, max(last, self._shown), time.monotonic()
        if not self.trainer.ranks.first:
            return
        rows, histories = [], self.trainer.histories
        latest = zip(*(values[first:].tolist() for values in histories.values()), strict=True)
        for step, values in enumerate(latest, first + 1):
            own = self._metrics.get(step, {})
            if step % self._shown_every == 0 or (step == last and more) or own:
                row = {f"metrics/{name}": value for name, value in own.items() if value is not None}
                row |= {"step": step, **dict(zip(histories, values, strict=True))}
                row["tokens"] = step * recipe.batch_tokens
                if recipe.optimizer.lr is not None:
                    row["lr"] = recipe.optimizer.lr * recipe.rates.factor(step)
                rows.append(row | more if step == last else row)
        points.append(self.folder, rows)

    def after_step(self) -> None:
        step = self.trainer.step
        # The last step waits for the run's result.
        if step == self.recipe.rates.steps:
            return
        if step % self._validated_every == 0:
            self._show(self._validation())
        elif time.monotonic() - self._looked >= LOOK_SECONDS:
            self._show({})

    def close(self, loss: float | None) -> None:
        """Show the last steps, with the loss on the whole validation split if the run has one."""
        self._show({} if loss is None else self._validation() | {"val_loss": loss})
