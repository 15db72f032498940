"""For a trainer of your own in Python: the request that Trunkline hands it. It needs only NumPy.

`docs/own-code.md` has the contract, which a program in any language can keep without this.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trunkline.data.mixing import Mixed
from trunkline.data.stream import Part, Samples, Stream, windows

VARIABLE = "TRUNKLINE_REQUEST"


def _stream(parts: list[dict[str, Any]]) -> Stream:
    return Stream(
        [Part(Path(p["path"]), np.dtype(p["dtype"]), p["offset"], p["tokens"]) for p in parts]
    )


class Request:
    def __init__(self) -> None:
        given = json.loads(Path(os.environ[VARIABLE]).read_text(encoding="utf-8"))
        self._given = given
        self.recipe: dict[str, Any] = given["recipe"]
        self.start_step: int = given["start_step"]
        self.fork_step: int = given["fork_step"]
        self.steps: int = given["steps"]
        self.resume = given["resume"] and Path(given["resume"])
        self.weights = Path(given["weights"])
        self._held_out = _stream(given["validation"])
        context, seed = self.recipe["context"], self.recipe["seed"]
        corpora = [Samples(_stream(parts), context, seed) for parts in given["corpora"]]
        self._samples = Mixed(corpora, [(mix["samples"], mix["weights"]) for mix in given["mixes"]])

    def lr(self, step: int) -> float:
        """The learning rate of a step. Steps count from 1."""
        return float(self.recipe["lr"] * self._given["lr_factors"][step - 1])

    def batch(self, step: int) -> NDArray[np.int64]:
        """[batch_size, context + 1]: the rows that Trunkline's own trainer reads at this step."""
        size = self.recipe["batch_size"]
        return self._samples.take((step - 1) * size, size)

    def validation(self) -> Iterator[NDArray[np.int64]]:
        """Batches in which every token but a row's first is a target. The last may be smaller."""
        sizes = (
            self.recipe["context"],
            self.recipe["micro_batch"],
            self._given["validation_targets"],
        )
        return windows(self._held_out, *sizes)

    def log(self, step: int, loss: float, **shown: float) -> None:
        """Log a step's loss. Further values, such as `val_loss`, go only to the dashboards."""
        values = {name: float(value) for name, value in {"loss": loss, **shown}.items()}
        with Path(self._given["log"]).open("a") as file:
            print(json.dumps({"step": step, **values}), file=file)

    @contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """A folder to fill with all that is needed to go on after this step."""
        folder = Path(self._given["states"], f"unfinished-{step}")
        folder.mkdir()
        yield folder
        folder.rename(folder.with_name(str(step)))

    def finish(self, loss: float) -> None:
        """Hand in the run's result: the mean cross-entropy on `validation`, in nats."""
        result = {"loss": float(loss) if math.isfinite(loss) else None}
        Path(self._given["result"]).write_text(json.dumps(result))
