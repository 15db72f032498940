"""One rank of a run that one of TRL's trainers trains: DPO, KTO or GRPO.

The loss, the sampling and the loop are all TRL's. A callback keeps all that it logs at every step,
and has it validate and save when Trunkline would. Its checkpoints become states in the store, so a
run that is killed goes on from the last. The weights that are kept are those of the last step.
"""

import dataclasses
import math
import os
import pkgutil
import time
import warnings
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from safetensors.torch import load_model, save_model

from trunkline.base.errors import InputError, first_line
from trunkline.base.progress import Progress, say
from trunkline.spec.parts import FreshModel
from trunkline.spec.training_jobs import FinetuneJob
from trunkline.spec.trl import TRAINERS, config_of
from trunkline.store import steplog
from trunkline.store.entries import check_entry, new_entry, read_json, write_json
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.steplog import Step
from trunkline.store.store import Store
from trunkline.train import trl_inputs, user_code
from trunkline.train.checkpoints import Checkpoints, written_together
from trunkline.train.device import device_name, power_watts, step_peak_mib
from trunkline.train.export import write_finetuned_tokenizer
from trunkline.train.finetuned_weights import write_weights
from trunkline.train.models import lora
from trunkline.train.models.chat_files import copy_tokenizer
from trunkline.train.pretrained import Origin, skeleton
from trunkline.train.ranks import Ranks

THEIRS, HISTORY, REFERENCE = "trainer", "history.json", "reference.safetensors"
# What TRL logs under the names of a `Step`, and what says nothing of a run.
STEP_FIELDS = {"loss": "loss", "grad_norm": "grad_norm", "learning_rate": "lr"}
UNKEPT = ("epoch", "num_tokens", "num_input_tokens_seen", "step")
MASKS = ("attention_mask", "completion_attention_mask", "prompt_mask", "completion_mask")
OURS: dict[str, Any] = {
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "eval_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Follower(transformers.TrainerCallback):
    """Keeps what a trainer logs, and tells it when to validate, to save and to stop."""

    def __init__(self, job: FinetuneJob, device: torch.device, ranks: Ranks, folder: Path) -> None:
        self.job, self.device, self.ranks, self.folder = job, device, ranks, folder
        self.checkpoints = Checkpoints(job, ranks, device_name(device))
        self.steps: list[Step] = []
        # By step, all else that was logged.
        self.logged: dict[int, dict[str, float | None]] = {}
        # A reference model that training changes, which TRL's own checkpoint lacks.
        self.moving_reference: Any = None
        self.tokens, self._began, self._stops = 0, time.monotonic(), False

    def resume(self) -> str | None:
        """Take up the latest state, and return the folder of TRL's checkpoint in it."""

        def read(state: Path) -> Path:
            check_entry(state)
            return state

        state = self.checkpoints.resume(read)
        if state is None:
            return None
        steps, logged = read_json(state, HISTORY)
        self.steps = [Step(**step) for step in steps]
        self.logged = {int(step): values for step, values in logged.items()}
        if self.moving_reference:
            load_model(self.moving_reference, state / REFERENCE)
        return str(state / THEIRS)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._progress = Progress("step", state.max_steps, len(self.steps))
        self._validated = self.job.recipe.validated_steps(state.max_steps)
        # GRPO trains on one batch of samples for so many steps, and cannot go on from between them.
        passes = getattr(args, "steps_per_generation", 1) * getattr(args, "num_iterations", 1)
        self._every = passes // math.gcd(passes, args.gradient_accumulation_steps)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.tokens, self._began = 0, time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, self._seconds = state.global_step, time.monotonic() - self._began
        control.should_evaluate, control.should_save = step in self._validated, False
        if step % self._every == 0 and step < state.max_steps:
            control.should_save, self._stops = self.checkpoints.due(step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:
            return
        others = logs.keys() - {*STEP_FIELDS, *UNKEPT}
        numbers = {name: logs[name] for name in logs if name in others and logs[name] is not None}
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        self.logged.setdefault(state.global_step, {}).update(finite)
        if "loss" not in logs:
            return
        tokens = self.ranks.total(self.tokens)
        step = Step.of(
            step=state.global_step,
            **{ours: logs.get(theirs, math.nan) for theirs, ours in STEP_FIELDS.items()},
            tokens=tokens,
            seconds=self._seconds,
            tokens_per_second=tokens / self._seconds,
            memory_mib=float(self.ranks.gathered([step_peak_mib(self.device)]).max()),
            power_watts=float(self.ranks.gathered([power_watts(self.device)]).sum()),
        )
        self.steps.append(step)
        if self.ranks.first:
            steplog.append(self.folder, step)
        reward = f"  reward {logs['reward']:.4f}" if logs.get("reward") is not None else ""
        self._progress.report(step.step, steplog.describe(step) + reward)
        if step.diverged:
            control.should_training_stop = True
            control.should_save = control.should_evaluate = False

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        def write(folder: Path) -> None:
            if self.ranks.first:
                Path(args.output_dir, f"checkpoint-{state.global_step}").rename(folder / THEIRS)
                write_json(folder / HISTORY, [list(map(vars, self.steps)), self.logged])
                if self.moving_reference:
                    save_model(self.moving_reference, str(folder / REFERENCE))

        self.checkpoints.save(state.global_step, write)
        if self._stops:
            self.checkpoints.stop(state.global_step)

    def result(self) -> dict[str, Any]:
        """Make the series of a fine-tune's result, with a list for each of TRL's other metrics."""
        result = steplog.as_result(self.steps)
        names = dict.fromkeys(name for values in self.logged.values() for name in values)
        rows = [self.logged.get(step.step, {}) for step in self.steps]
        result["logged"] = {name: [row.get(name) for row in rows] for name in names}
        losses = {at: row["eval_loss"] for at, row in self.logged.items() if "eval_loss" in row}
        if losses:
            kept = {"steps": list(losses), "losses": list(losses.values()), "keeps_the_last": True}
            result["validation"] = kept
        return result


def _counting(trainer: Any, follower: Follower) -> Any:
    """Derive a trainer that counts the tokens that it trains on, which not all of TRL's log."""

    def compute_loss(self: Any, model: Any, inputs: Any, *given: Any, **named: Any) -> Any:
        if model.training:
            follower.tokens += sum(int(inputs[name].sum()) for name in MASKS if name in inputs)
        return trainer.compute_loss(self, model, inputs, *given, **named)

    return type(trainer.__name__, (trainer,), {"compute_loss": compute_loss})


class TrlRun:
    def __init__(self, job: FinetuneJob, device: torch.device, ranks: Ranks, folder: Path) -> None:
        assert job.recipe.trl
        self.job, self.recipe, self.trl, self.store = (
            job,
            job.recipe,
            job.recipe.trl,
            Store(job.store),
        )
        self.device, self.ranks, self.folder = device, ranks, folder
        self.follower = Follower(job, device, ranks, folder)
        data, meta = require_prepared(self.store, self.recipe.data.identity)
        self.shard = job.rows_folder or shard_path(data, 0)
        model, sizes = self.recipe.model, (meta["vocab_size"], self.recipe.max_length)
        own = job.folders.get(getattr(model, "identity", ""))
        exported = job.start_folder if self.recipe.made_from else None
        self.origin = Origin(model, own, job.place, self.recipe.seed, *sizes, None, exported)

    def _start(self) -> tuple[Path, Path]:
        """Give the folders of the model and of its tokenizer, and write what is not there yet."""
        scratch = self.folder / "start"
        if self.ranks.first:
            scratch.mkdir()
            if self.recipe.tokenizer:
                write_finetuned_tokenizer(self.store, self.recipe, scratch)
            elif self.job.start_folder:
                copy_tokenizer(self.job.start_folder, scratch)
            if isinstance(self.recipe.model, FreshModel):
                self.origin.open(self.recipe.attention).save_pretrained(scratch)
        self.ranks.wait()
        return self.job.start_folder or scratch, scratch

    def _config(self) -> Any:
        fields = config_of(self.recipe) | OURS
        loading: dict[str, Any] = {"dtype": "float32", "device_map": None}
        if self.recipe.attention != "sdpa":
            loading["attn_implementation"] = self.recipe.attention
        fields["model_init_kwargs"] = loading | (fields.get("model_init_kwargs") or {})
        fields |= {"output_dir": str(self.folder / THEIRS), "use_cpu": self.device.type == "cpu"}
        if self.ranks.count > 1 and self.device.type == "cpu":
            fields["ddp_backend"] = "gloo"
        kind = pkgutil.resolve_name(f"{TRAINERS[self.trl.objective]}Config")
        for field in dataclasses.fields(kind):
            # A study's 1.0 has become 1, which Transformers does not take for a temperature.
            is_real = field.type in (float, float | None) and field.name in self.trl.options
            if is_real and type(fields[field.name]) is int and not field.name.endswith("_steps"):
                fields[field.name] = float(fields[field.name])
        return kind(**fields)

    def _trainer(self) -> Any:
        (model, tokenizer), job, samples = self._start(), self.job, self.trl.objective == "grpo"
        template = trl_inputs.open_template(tokenizer, samples)
        self.trained, self.held_out = trl_inputs.splits(job, self.shard, template)
        given: dict[str, Any] = {"train_dataset": self.trained.dataset}
        given["eval_dataset"] = self.held_out.dataset if self.held_out else None
        if samples:
            given["reward_funcs"] = trl_inputs.rewards(job, self.trained.examples)
        if self.recipe.lora:
            shape = skeleton(self.origin.config(), "eager", job.place)
            given["peft_config"] = lora.config_for(shape, self.recipe.lora, job.place)
            lora.inject(shape, self.recipe.lora, job.place)
        config, kind = (
            self._config(),
            pkgutil.resolve_name(f"{TRAINERS[self.trl.objective]}Trainer"),
        )
        if (
            samples
            and len(self.trained.examples) * config.num_generations < config.generation_batch_size
        ):
            raise InputError(f"{job.place}: it has fewer prompts than one step takes")
        transformers.set_seed(self.recipe.seed)
        trainer = _counting(kind, self.follower)(
            str(model), args=config, processing_class=template.tokenizer, **given
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self.follower)
        if config.sync_ref_model:
            self.follower.moving_reference = trainer.ref_model
        return trainer

    def _train(self) -> Any:
        trainer, follower = self._trainer(), self.follower
        state = follower.resume()
        if self.held_out and not state:
            trainer.evaluate()
        try:
            trainer.train(resume_from_checkpoint=state)
        except RuntimeError as error:
            # Its weights are still finite, and its logits no longer.
            if "probability tensor" not in str(error):
                raise
            follower.steps.append(Step(step=len(follower.steps) + 1))
        return trainer

    def _keep_weights(self, model: Any) -> None:
        model = model.base_model.model if self.recipe.lora else model
        # The trainer turns this off, and the next user of the model would generate slowly.
        model.config.use_cache = getattr(self.origin.config(), "use_cache", True)
        weights = self.store.staged_weights(self.job.identity)
        with written_together(new_entry(weights), self.ranks) as entry:
            write_weights(model, self.recipe, self.origin, self.ranks, entry)

    def run(self) -> dict[str, Any]:
        """Train, keep the weights, and return the result for the run's record."""
        job, checkpoints = self.job, self.follower.checkpoints
        try:
            with user_code.from_snapshot(job):
                trainer = self._train()
        except torch.OutOfMemoryError:
            raise InputError(
                f"{job.place}: this does not fit the GPU's memory. Lower batch_size and raise "
                'accumulation, or use "lora".'
            ) from None
        except (ValueError, NotImplementedError, ImportError) as error:
            raise InputError(f"{job.place}: TRL refuses this: {first_line(error)}") from None
        result = self.follower.result()
        if result["status"] == "completed" and job.keep.weights != "none":
            self._keep_weights(trainer.model)
        if self.held_out:
            result["validation_rows"] = self.held_out.counts
        result |= {"rows": self.trained.counts, "sequences": len(self.trained.examples)}
        result |= {"planned_steps": trainer.state.max_steps, "passes": trainer.state.epoch}
        return result | {"resumed_from": checkpoints.start or None, "earlier": checkpoints.earlier}


def run_trl(job: FinetuneJob, device: torch.device, ranks: Ranks, folder: Path) -> dict[str, Any]:
    if ranks.count > 1:
        # Accelerate finds the ranks already joined, and only has to hear which this one is.
        places = {"RANK": ranks.rank, "WORLD_SIZE": ranks.count, "LOCAL_WORLD_SIZE": ranks.count}
        places["LOCAL_RANK"] = ranks.rank if device.type == "cpu" else device.index
        os.environ.update({name: str(value) for name, value in places.items()})
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    say(f"{job.recipe.data.kind} by TRL")
    return TrlRun(job, device, ranks, folder).run()
