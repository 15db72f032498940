"""One arm of an OOM trial: GRPO under a memory cap, with a peak for each phase.

A small rehearsal first puts imports and threads into the memory's baseline. Then the policy is
loaded, the cap is set, and `train/rl/grpo.py` trains. Running out of memory is a result, whose
status names the phase.
"""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

import torch

from trunkline.base.errors import RanOutError
from trunkline.base.progress import say
from trunkline.data.arithmetic import Sums
from trunkline.data.problems import WordProblems
from trunkline.spec.cases import POOL_TOO_SMALL
from trunkline.spec.parts import Arithmetic, Shape
from trunkline.spec.recipes import GrpoRecipe
from trunkline.spec.training_jobs import ArmsJob
from trunkline.store.store import Store
from trunkline.train.ranks import Ranks
from trunkline.train.rl.engine import PoolTooSmallError
from trunkline.train.rl.grpo import Grpo, Task
from trunkline.train.rl.policy import LlamaPolicy, Policy
from trunkline.trial.memory import CudaMemory, Memory
from trunkline.trial.phases import Phases

# Large enough to page in the kernels that the trial will use.
MINIATURE = {
    "model": Shape(layers=1, width=64, heads=2, ffn_width=128),
    "prompts": 8,
    "samples": 4,
    "response_length": 20,
}


class GrpoArm:
    def __init__(
        self, job: ArmsJob, recipe: GrpoRecipe, device: torch.device, ranks: Ranks
    ) -> None:
        self.job, self.recipe, self.device, self.ranks = job, recipe, device, ranks
        self.task: Task
        if isinstance(recipe.task, Arithmetic):
            self.task = Sums(recipe.task)
        else:
            self.task = WordProblems(Store(job.store), recipe.task, recipe.prompt_length, job.place)

    def policy(self, **changes: Any) -> Policy:
        recipe = self.recipe.model_copy(update=changes)
        if recipe.is_our_llama:
            return LlamaPolicy(recipe, self.device)
        from trunkline.train.pretrained import Origin
        from trunkline.train.rl.pretrained_policy import PretrainedPolicy

        folder = self.job.folders.get(getattr(recipe.model, "identity", ""))
        sizes = (self.task.vocab_size, self.task.prompt_length + self.recipe.response_length)
        origin = Origin(recipe.model, folder, self.job.place, recipe.seed, *sizes)  # type: ignore[arg-type]
        return PretrainedPolicy(recipe, origin, self.device, self.ranks)

    def rehearse(self) -> None:
        """Run a small trial before the cap.

        Under a CPU's cap a new thread kills the process, and a late import can hang it.
        """
        small: dict[str, Any] = {"prompts": self.ranks.count, "samples": 2, "response_length": 2}
        if self.recipe.is_our_llama:
            small = MINIATURE
        elif self.device.type == "cuda":
            return
        torch.ones(512, 512).square().matmul(torch.ones(512, 512))
        with contextlib.redirect_stdout(io.StringIO()):
            Grpo(self.policy(steps=1, **small), self.task, rehearsal=True).run(lambda _: None)

    def measure(self, memory: Memory, folder: Path | None = None) -> dict[str, Any]:
        """Run the trial. With a `folder`, its steps are logged there for the dashboards."""
        if self.task.too_long:
            say(f"left out {self.task.too_long:,} problems that are over prompt_length")
        self.rehearse()
        memory.settle()
        reserved: dict[str, float] = {}

        def take_peak() -> float:
            if isinstance(memory, CudaMemory):
                now = memory.reserved_peak_mib()
                reserved[phases.current] = max(reserved.get(phases.current, 0.0), now)
            return memory.take_peak()

        phases, cap, loaded = Phases(take_peak), self.recipe.cap_mib, False
        try:
            try:
                # The checkpoint's mapped files would count against a CPU's cap.
                policy, loaded = self.policy(), True
                memory.reset_peak()
                memory.cap(cap)
                run = Grpo(policy, self.task)
                result: dict[str, Any] = dict(run.run(phases.enter, folder))
            finally:
                memory.lift()
        except PoolTooSmallError:
            result = {"status": POOL_TOO_SMALL}
        except (RuntimeError, MemoryError, OSError) as error:
            # Before its cap, a CPU that runs out is short of host memory, which is no result.
            if not ((loaded or self.device.type == "cuda") and memory.ran_out(error, cap)):
                raise
            result = {"status": f"{phases.current}_oom"}
        phases.close()
        result |= {"reserved_mib": reserved} if reserved else {}
        if "rewards" not in result:
            raise RanOutError(json.dumps(result | phases.result(result["status"])))
        highest = self.ranks.gathered([visit.peak_mib for visit in phases.visits]).max(0).tolist()
        phases.visits = [
            v._replace(peak_mib=p) for v, p in zip(phases.visits, highest, strict=True)
        ]
        run.engine.release()
        return result | phases.result(result["status"]) | {"weights_sha256": run.weights_digest()}
