"""The jobs that train. Each makes one entry of the store, under the identity of its recipe.

A `RunJob` trains one run of a sweep, which can be charged to a budget, resumed and scored. A new
kind of training derives from it. A `PairJob` trains two arms in turn and measures them.
"""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from trunkline.base.steering import Steering, for_a_loss, for_a_pair
from trunkline.spec.base import Device, digest
from trunkline.spec.files import Folder, Outside, Snapshot, SourceFile, TokenFile, model_files
from trunkline.spec.jobs import Allowance, Job, speed_part
from trunkline.spec.options import Keep
from trunkline.spec.recipes import (
    ArmRecipe,
    Boundary,
    CommandRecipe,
    DataRecipe,
    FinetuneRecipe,
    Function,
    HubSource,
    Longest,
    Pair,
    Pretrained,
    PretrainRecipe,
    Recipe,
    ScriptRecipe,
    Settings,
)
from trunkline.spec.scoring_jobs import ScoringJob

# What a job on a GPU may set for itself. These change only rounding, and so no identity.
Choice = Literal["micro_batch", "loss_chunk", "compile"]


class TrainingJob(Job):
    # The subclass of `plan.cost.Costs` that estimates what it needs, as `module:Class`.
    COSTS: ClassVar[str] = "trunkline.plan.cost:Costs"

    recipe: Recipe
    # The study's name for its card.
    hardware: str
    keep: Keep = Keep()
    allowance: Allowance | None = None

    @property
    def identity(self) -> str:
        return self.recipe.identity

    @property
    def rate_key(self) -> str:
        """The name of its measured speed, which all runs that go equally fast share."""
        return digest([speed_part(self.recipe), self.hardware, self.threads])

    @property
    def devices(self) -> int:
        return self.ranks * (self.threads if self.device == "cpu" else 1)

    @property
    def last_step(self) -> int:
        """The step at which it ends, or a bound on that. It is 0 unless it trains one run."""
        return 0

    @property
    def step_tokens(self) -> int:
        """The tokens of one step, or a bound on them. Plans and budgets count these."""
        return 0

    @property
    def fork_step(self) -> int:
        """The last step that it shares with the longer runs of its trunk. At 0 it shares none."""
        return 0

    @property
    def snapshots(self) -> list[Snapshot]:
        """The copies of the user's code that it runs."""
        return []

    @property
    def rows_read(self) -> list[tuple[str, int]]:
        """The identity of each set of chat rows that it trains on, with their length limit."""
        return []

    @property
    def is_stopped(self) -> bool:
        """Whether pruning stops it before the end of its run, so that it leaves no weights."""
        return False

    @property
    def for_scoring(self) -> dict[str, Any]:
        """What a `ScoringJob` needs to build its model again."""
        return {"recipe": self.recipe}

    def as_pilot(self) -> Self | None:
        """Make the short job that tries this one out on a cluster, if it has one."""
        return None


class RunJob(TrainingJob):
    """Trains one run of a sweep. A subclass gives `last_step` and `step_tokens`."""

    SHARES_THE_MACHINE = True

    checkpoint_seconds: float
    pilot: bool = False
    # For a stored run that is trained again for its weights, the evaluations that want them.
    again_for: list[str] = []
    # What the study leaves to it, and the most rows in a pass once more have not fitted the card.
    choices: list[Choice] = []
    most_rows: int | None = None
    # The evaluations of the user's that are tried before it trains.
    trials: list[ScoringJob] = []

    @property
    def holds(self) -> list[str]:
        return [self.identity, *self.recipe.made_from]


class PretrainJob(RunJob):
    RUNNER = "trunkline.worker.pretraining:PretrainRunner"
    COSTS = "trunkline.plan.job_costs:PretrainCosts"

    recipe: PretrainRecipe
    # For each corpus that is a user's own tokens, by its identity: the files of each split.
    token_files: dict[str, dict[str, list[TokenFile]]] = {}
    snapshot: Snapshot | None = None
    # Whether no other run of the study waits for this run's fork.
    ends_chain: bool = False
    # The study's run that leaves this trunk last before it.
    shorter: str | None = None
    # Beside its own, the forks from which the study's other decays go on to longer horizons.
    kept_forks: list[int] = []
    # If it continues a model: where a user's folder with that lies, or with the base of an adapter
    # that an earlier stage has stored. Once it runs, also where such a stage has been exported.
    folder: Folder | None = None
    under_the_start: Pretrained | None = None
    start_folder: Path | None = None
    # The user's function that is called on the way. It is in no identity, and has its own snapshot.
    metrics: Function | None = None
    metrics_snapshot: Snapshot | None = None

    def as_pilot(self) -> Self | None:
        if self.recipe.trainer:
            return None
        changes = {"pilot": True, "label": f"pilot with {self.label}", "trials": []}
        return self.unseen().model_copy(update=changes)

    @property
    def last_step(self) -> int:
        return self.recipe.rates.steps

    @property
    def fork_step(self) -> int:
        return self.recipe.rates.fork

    @property
    def step_tokens(self) -> int:
        return self.recipe.batch_tokens

    @property
    def snapshots(self) -> list[Snapshot]:
        return [self.snapshot] if self.snapshot else []

    @property
    def identity(self) -> str:
        return digest(["pilot", self.rate_key]) if self.pilot else self.recipe.identity

    @property
    def rate_key(self) -> str:
        shape = speed_part(self.recipe)
        shape.get("functions", {}).get("optimizer", {}).pop("arguments", None)
        shape.get("trainer", {}).pop("options", None)
        shape["model"].pop("run", None)
        return digest([shape, self.hardware, self.threads, *self.choices])

    @property
    def ranks(self) -> int:
        return self.recipe.world_size

    @property
    def device(self) -> Device:
        return self.recipe.device

    @property
    def uses(self) -> list[str]:
        return list(self.recipe.corpora)

    @property
    def runs_a_command(self) -> bool:
        return self.recipe.trainer is not None

    @property
    def may_compile(self) -> bool:
        return self.recipe.compile or "compile" in self.choices

    @property
    def saves_when_told(self) -> bool:
        return not (self.pilot or self.runs_a_command)

    @property
    def steering(self) -> Steering:
        return Steering(for_a_loss(self.device), self.recipe.variables)

    @property
    def hub_models(self) -> list[HubSource]:
        models = (self.recipe.start, self.under_the_start, *self.listed_models)
        return [model for model in dict.fromkeys(models) if isinstance(model, HubSource)]

    @property
    def listed_models(self) -> list[HubSource]:
        return self.recipe.hub_models

    @property
    def model_folder(self) -> Path | None:
        return self.folder.path if self.folder else None

    @property
    def for_scoring(self) -> dict[str, Any]:
        folder = None if self.under_the_start else self.model_folder
        return {"recipe": self.recipe, "base_folder": folder}

    @property
    def known_models(self) -> list[HubSource]:
        tokenizer = self.recipe.data.tokenizer
        return (
            [tokenizer, *self.hub_models] if isinstance(tokenizer, HubSource) else self.hub_models
        )

    @property
    def all_token_files(self) -> list[TokenFile]:
        """A user's own token files, which are read where they lie."""
        splits = (files for corpus in self.token_files.values() for files in corpus.values())
        return [file for files in splits for file in files]

    @property
    def read_in_place(self) -> list[Path]:
        return [file.path for file in self.all_token_files] + model_files(self.model_folder)


class ArmsJob(TrainingJob):
    """A job whose training happens in child processes, which can have interpreters of their own."""

    # The interpreter of each arm that names one.
    pythons: dict[str, Path] = {}
    # By the model's identity: where it lies if it is a user's, and its sizes where they are known.
    folders: dict[str, Folder] = {}
    sizes: dict[str, dict[str, int]] = {}

    @property
    def arms(self) -> dict[str, ArmRecipe]:
        raise NotImplementedError

    @property
    def ranks(self) -> int:
        return max(arm.world_size for arm in self.arms.values())

    @property
    def device(self) -> Device:
        return next(iter(self.arms.values())).device

    @property
    def rows_read(self) -> list[tuple[str, int]]:
        arms = (arm for arm in self.arms.values() if arm.kind == "finetune")
        return [(arm.data.identity, arm.max_length) for arm in arms if arm.tokenizer]

    @property
    def uses(self) -> list[str]:
        read = (getattr(arm, key, None) for arm in self.arms.values() for key in ("data", "task"))
        return sorted({data.identity for data in read if isinstance(data, DataRecipe)})

    @property
    def hub_models(self) -> list[HubSource]:
        models: list[object] = []
        for arm in self.arms.values():
            models += arm.hub_models if isinstance(arm, CommandRecipe) else [arm.model]
        return [model for model in dict.fromkeys(models) if isinstance(model, HubSource)]


class PairJob(ArmsJob):
    """Measures two arms, or searches for the limits of each. It has the machine to itself."""

    RUNNER = "trunkline.worker.runners:PairRunner"
    COSTS = "trunkline.plan.job_costs:PairCosts"

    kind: Literal["pair"] = "pair"
    recipe: Annotated[Pair | Longest | Boundary | Settings, Field(discriminator="kind")]
    # What each arm that is an outside command needs.
    commands: dict[str, Outside] = {}

    @property
    def snapshots(self) -> list[Snapshot]:
        return [command.snapshot for command in self.commands.values()]

    @property
    def rows_read(self) -> list[tuple[str, int]]:
        # A search for the longest rows has no one limit.
        return [] if self.recipe.kind == "longest" else super().rows_read

    @property
    def rate_key(self) -> str:
        shared = self.recipe.model_dump(mode="json", exclude={"a", "b", "first", "libraries"})
        return digest(shared | {name: speed_part(arm) for name, arm in self.arms.items()})

    @property
    def arms(self) -> dict[str, ArmRecipe]:
        return {"a": self.recipe.a, "b": self.recipe.b}

    @property
    def runs_a_command(self) -> bool:
        return bool(self.commands)

    @property
    def steering(self) -> Steering:
        return Steering(for_a_pair(self.device), self.recipe.variables)


class FinetuneJob(ArmsJob, RunJob):
    RUNNER = "trunkline.worker.runners:FinetuneRunner"
    COSTS = "trunkline.plan.job_costs:FinetuneCosts"
    ARM: ClassVar[str] = "run"

    kind: Literal["finetune"] = "finetune"
    recipe: FinetuneRecipe
    # The study's name for the model.
    base: str
    # A bound on the steps of the whole run. With epochs, the job finds their number.
    most_steps: int
    # The model under the adapter that an earlier stage has stored, if it starts from one.
    under_the_start: Pretrained | None = None
    # The code of a user's rewards.
    snapshot: Snapshot | None = None
    # Once it runs: the folders of the model that it starts from, and of rows that it has tokenized.
    start_folder: Path | None = None
    rows_folder: Path | None = None

    @property
    def snapshots(self) -> list[Snapshot]:
        return [self.snapshot] if self.snapshot else []

    @property
    def listed_models(self) -> list[HubSource]:
        functions = self.recipe.trl.functions if self.recipe.trl else []
        return list(dict.fromkeys(model for each in functions for model in each.hub_models))

    @property
    def hub_models(self) -> list[HubSource]:
        models = (self.recipe.model, self.under_the_start, *self.listed_models)
        return [model for model in dict.fromkeys(models) if isinstance(model, HubSource)]

    @property
    def model_folder(self) -> Path | None:
        return next((folder.path for folder in self.folders.values()), None)

    @property
    def read_in_place(self) -> list[Path]:
        return model_files(self.model_folder)

    @property
    def last_step(self) -> int:
        return self.recipe.last_step(self.most_steps)

    @property
    def fork_step(self) -> int:
        # A run that stops on the way shares all its steps with the whole run.
        return self.last_step

    @property
    def step_tokens(self) -> int:
        return self.recipe.step_tokens

    @property
    def is_stopped(self) -> bool:
        return bool(self.recipe.stop_after)

    @property
    def for_scoring(self) -> dict[str, Any]:
        folder = None if self.under_the_start else self.model_folder
        return {"recipe": self.recipe, "sizes": self.sizes, "base_folder": folder}

    @property
    def rate_key(self) -> str:
        shape = speed_part(self.recipe)
        for key in ("steps", "epochs", "schedule", "stop_after"):
            shape.pop(key, None)
        return digest([shape, self.hardware, self.threads])

    @property
    def arms(self) -> dict[str, ArmRecipe]:
        return {self.ARM: self.recipe}

    @property
    def saves_when_told(self) -> bool:
        return True

    @property
    def steering(self) -> Steering:
        return Steering(for_a_loss(self.device), self.recipe.variables)


class ScriptJob(RunJob):
    RUNNER = "trunkline.worker.script:ScriptRunner"
    COSTS = "trunkline.plan.job_costs:ScriptCosts"

    recipe: ScriptRecipe
    # The study's name for the model.
    base: str
    snapshot: Snapshot
    # The files that each placeholder stands for.
    files: dict[str, list[SourceFile]]
    # As for a fine-tune.
    under_the_start: Pretrained | None
    folder: Folder | None
    sizes: dict[str, dict[str, int]]

    @property
    def snapshots(self) -> list[Snapshot]:
        return [self.snapshot]

    @property
    def ranks(self) -> int:
        return self.recipe.world_size

    @property
    def device(self) -> Device:
        return self.recipe.device

    @property
    def runs_a_command(self) -> bool:
        return True

    @property
    def steering(self) -> Steering:
        return Steering(for_a_loss(self.device), self.recipe.variables)

    @property
    def hub_models(self) -> list[HubSource]:
        models = (self.recipe.model, self.under_the_start, *self.recipe.trainer.hub_models)
        return [model for model in dict.fromkeys(models) if isinstance(model, HubSource)]

    @property
    def model_folder(self) -> Path | None:
        return self.folder.path if self.folder else None

    @property
    def read_in_place(self) -> list[Path]:
        data = [file.path for files in self.files.values() for file in files]
        return data + model_files(self.model_folder)

    @property
    def for_scoring(self) -> dict[str, Any]:
        folder = None if self.under_the_start else self.model_folder
        return {"recipe": self.recipe, "sizes": self.sizes, "base_folder": folder}

    @property
    def rate_key(self) -> str:
        shape = speed_part(self.recipe)
        shape["trainer"]["options"].pop("lr", None)
        return digest([shape, self.hardware, self.threads])
