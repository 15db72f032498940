"""Whether a CPU's cap gives one outcome: ten trials of each arm, 5% to each side of its limit."""

import contextlib
import io
import math
import tempfile
from collections import Counter
from pathlib import Path

from trunkline.base import assets
from trunkline.spec.jobs import write_job
from trunkline.spec.training_jobs import PairJob
from trunkline.studies.planner import make_plan, read_study
from trunkline.trial.launcher import launching
from trunkline.worker.runner import run_job

REPEATS, MARGIN = 10, 0.05
# Large enough for a whole MiB to be about 1% of what an arm needs.
SIZES, MODEL = {"cap_mib": 128, "response_length": 64}, {"width": 256, "ffn_width": 704}
MODELS = {
    "our Llama": SIZES | {"model": MODEL},
    "Qwen2 with LoRA": SIZES | {"model": MODEL | {"architecture": "qwen2"}, "lora": {}},
}


def measure(name: str, base: dict[str, object]) -> None:
    changes = {"oom": {"base": base, "pairs": False, "search": None}}
    plan = make_plan(*read_study([assets.ROOT / "config/examples/oom-searches.yaml"], changes))
    job = plan.runs[0].job
    assert isinstance(job, PairJob)
    write_job(Path("job.json"), job)
    with contextlib.redirect_stdout(io.StringIO()):
        run_job(Path("job.json"))
    found = plan.store.read(job.identity).result
    with launching(job, Path(), 1) as launcher:
        for (arm, recipe), word in zip(job.arms.items(), ("release", "resident"), strict=True):
            least = found[arm]["fits_from_mib"]
            # The boundary lies between `least` and the MiB below, so these are within 5% of it.
            for cap in (math.ceil((least - 0.5) * (1 - MARGIN)), int((least - 0.5) * (1 + MARGIN))):
                capped = recipe.model_copy(update={"cap_mib": cap})
                ends = Counter(launcher.run(arm, capped)["status"] for _ in range(REPEATS))
                print(f"{name}, {word}: fits from {least} MiB; at {cap}: {dict(ends)}", flush=True)


if __name__ == "__main__":
    for name, base in MODELS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            measure(name, base)
