"""Job files. The head process writes one for each job, and the job reads nothing else of the study.

A job holds its recipe and what stays out of the identity: paths, threads, intervals and names.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError

from trunkline.base.errors import InputError
from trunkline.base.steering import Steering, for_a_loss, for_a_pair
from trunkline.spec.base import Device, Spec, digest
from trunkline.spec.files import MODEL_FILES, Folder, Outside, Snapshot, SourceFile, TokenFile
from trunkline.spec.options import Budget, Keep
from trunkline.spec.recipes import (
    ArmRecipe,
    Boundary,
    CommandRecipe,
    DataRecipe,
    Dataset,
    EvaluationRecipe,
    FinetuneRecipe,
    HubSource,
    Longest,
    Pair,
    PretrainRecipe,
    Rows,
    Settings,
)
from trunkline.spec.schedule import GROUP_SAMPLES
from trunkline.spec.settings import SAME_SPEED, without
from trunkline.spec.trunks import series_of

# Beside some settings, these fields of a recipe leave a run's speed as it is.
NOT_SPEED = {"horizon", "seed", "numerics", "decay_data"}
# For estimates only.
BYTES_PER_TOKEN, UNKNOWN_DATASET_BYTES = 4, 500_000_000


def samples_to_prepare(samples: int) -> int:
    """Round a count of samples up to whole groups, since a group's order depends on its size."""
    return -(-samples // GROUP_SAMPLES) * GROUP_SAMPLES


def _speed_part(recipe: Spec) -> dict[str, Any]:
    """All of a recipe that may bear on its speed. A field counts unless it is known not to."""
    return without(recipe.model_dump(mode="json", exclude=NOT_SPEED), SAME_SPEED)


# What a job on a GPU may set for itself. These change only rounding, and so no identity.
Choice = Literal["micro_batch", "loss_chunk", "compile"]


class Allowance(Spec):
    """The budget that a run is charged to."""

    ledger: str
    budget: Budget

    def used_up(self, place: str, spent: float) -> InputError:
        words = self.budget.words
        return InputError(
            f"{place}: {words(spent)} of the budget's {words(self.budget.amount)} are spent, "
            "which leaves too little. Raise it, or run `trunkline plan --replan`."
        )


class Demand(Spec):
    """The run of a sweep that reads the most of a corpus, which must be able to feed it."""

    horizon: float
    tokens: int
    # How much of the stream has to be there, unless it ends sooner.
    prepare: int
    repeats: bool

    def shortage(self, place: str, supply: str) -> InputError:
        return InputError(
            f"{place}: the corpus is too small: horizon {self.horizon:g} trains on "
            f"{self.tokens:,} tokens, and {supply}. Add text, shorten the horizon, "
            'or set "allow_repeats: true" here.'
        )

    def check(self, place: str, train_tokens: int) -> None:
        # The last target lies one token past the last input.
        if train_tokens <= self.tokens and not self.repeats:
            raise self.shortage(place, f"the training split has {train_tokens:,}")


class BaseJob(Spec):
    store: Path
    label: str
    # How a message names the part of the study that this job comes from.
    place: str
    # Where its run is shown while it trains: a folder of event files, and a project.
    tensorboard: Path | None = None
    trackio: str | None = None
    # The share of a card's peak that the study expects, for estimates.
    mfu: float | None = None
    # The name of its study's root in the store, and its section. The head process fills them in.
    root: str = ""
    section: str = ""

    @property
    def is_shown_live(self) -> bool:
        return bool(self.tensorboard or self.trackio)

    def unseen(self) -> Self:
        """This job as one that no dashboard shows."""
        return self.model_copy(update={"tensorboard": None, "trackio": None})

    @property
    def device(self) -> Device:
        return "cpu"

    @property
    def ranks(self) -> int:
        return 1

    @property
    def devices(self) -> int:
        """The GPUs or CPU threads whose time counts as training."""
        return 0

    @property
    def uses(self) -> list[str]:
        """The owners of the states, and the data, that it needs."""
        return []

    @property
    def holds(self) -> list[str]:
        """The runs whose weights it reads or writes."""
        return []

    @property
    def runs_a_command(self) -> bool:
        """Whether a user's program trains it."""
        return False

    @property
    def saves_when_told(self) -> bool:
        """Whether it can save a state after any step."""
        return False

    @property
    def steering(self) -> Steering:
        return Steering("", {})

    @property
    def hub_models(self) -> list[HubSource]:
        """The models whose weights it reads from the Hub client's cache."""
        return []

    @property
    def listed_models(self) -> list[HubSource]:
        """Those of them that a user's code loads, by name and with any of their files."""
        return self.hub_models if self.runs_a_command else []

    @property
    def known_models(self) -> list[HubSource]:
        """All of the Hub that its identity pins, and that a user's code may therefore load."""
        return self.hub_models

    @property
    def model_folder(self) -> Path | None:
        """Where a user's model lies that it loads."""
        return None

    @property
    def read_in_place(self) -> list[Path]:
        """A user's tokens and a model's files, which its identity holds."""
        return []


class FetchJob(BaseJob):
    kind: Literal["fetch"] = "fetch"
    source: HubSource
    weights: bool
    # With the weights, all else that `from_pretrained` may want: for a user's code.
    whole: bool = False

    @classmethod
    def of(cls, job: BaseJob, source: HubSource, weights: bool) -> Self:
        label = f"fetch the {'weights' if weights else 'tokenizer'} of {source.hub}"
        whole = weights and source in job.listed_models
        return cls(
            store=job.store,
            label=label,
            place=job.place,
            source=source,
            weights=weights,
            whole=whole,
        )

    @property
    def identity(self) -> str:
        return digest(["fetch", self.source.identity, self.weights, self.whole])


class DataJob(BaseJob):
    kind: Literal["data"] = "data"
    recipe: DataRecipe
    files: list[SourceFile] = []
    # A dataset's folder, which stands in for the Hub.
    folder: Path | None = None
    tokenizer_folder: Folder | None = None
    token_files: dict[str, list[TokenFile]] = {}
    vocab_size: int | None
    demand: Demand | None = None
    # Only bring its text into the store, for other jobs to tokenize.
    fetch: bool = False
    # Only tokenize a part of that text: its number, and how many parts there are.
    part: tuple[int, int] | None = None
    # The job of the corpus that its tokenizer learns from, where that is another.
    teacher: "DataJob | None" = None
    # Where the conversations that validate are read, if they are no part of the corpus.
    validation: "DataJob | None" = None

    def as_fetch(self) -> Self:
        verb = "sort" if self.recipe.corpus_is_files else "fetch"
        return self.model_copy(update={"fetch": True, "label": f"{verb} the text to {self.label}"})

    def as_part(self, number: int, count: int) -> Self:
        label = f"{self.label}, part {number + 1} of {count}"
        return self.model_copy(update={"part": (number, count), "label": label})

    @property
    def is_a_step(self) -> bool:
        """Whether it only does some of the work of the job that makes the data."""
        return self.fetch or self.part is not None

    @property
    def identity(self) -> str:
        if not self.is_a_step:
            return self.recipe.identity
        return digest([self.part or "fetch", self.recipe.identity])

    @property
    def uses(self) -> list[str]:
        return [self.recipe.identity] if self.is_a_step else []

    @property
    def is_sharded(self) -> bool:
        """Whether it tokenizes a sweep's text, shard by shard."""
        return self.recipe.kind == "stream" and not self.token_files

    @property
    def bytes(self) -> int:
        """A rough size of the text that it works through."""
        parts = (file for files in self.token_files.values() for file in files)
        local = sum(file.text_bytes for file in self.files) + sum(2 * file.count for file in parts)
        if self.demand is None or self.token_files:
            return local or UNKNOWN_DATASET_BYTES
        wanted = BYTES_PER_TOKEN * self.demand.prepare
        if isinstance(self.recipe.corpus, Dataset | Rows):
            return wanted
        return min(local, wanted + int(local * (self.recipe.corpus.validation_fraction or 0)))

    def satisfied_by(self, prepared: Mapping[str, Any] | None) -> bool:
        """Whether what the store has prepared leaves this job nothing to do."""
        if not prepared:
            return False
        if prepared["complete"]:
            return True
        return self.demand is not None and prepared["train_tokens"] >= self.demand.prepare

    def check(self, prepared: Mapping[str, Any]) -> None:
        """Refuse prepared data that cannot serve the study."""
        if self.vocab_size not in (None, prepared["vocab_size"]):
            raise InputError(
                f"{self.place}: the tokenizer has {prepared['vocab_size']} tokens, and the study "
                f'declares {self.vocab_size}. Set its "vocab_size" to {prepared["vocab_size"]}.'
            )
        if self.demand and prepared["complete"]:
            self.demand.check(self.place, prepared["train_tokens"])


class PretrainJob(BaseJob):
    kind: Literal["pretrain"] = "pretrain"
    recipe: PretrainRecipe
    # For each corpus that is a user's own tokens, by its identity: the files of each split.
    token_files: dict[str, dict[str, list[TokenFile]]] = {}
    # CPU threads for each rank.
    threads: int
    hardware: str
    checkpoint_seconds: float
    keep: Keep
    # No other run of the study waits for this run's fork.
    ends_chain: bool
    # The study's run that leaves this trunk last before it.
    shorter: str | None = None
    pilot: bool = False
    snapshot: Snapshot | None = None
    allowance: Allowance | None = None
    # For a stored run that is trained again for its weights, the evaluations that want them.
    again_for: list[str] = []
    # Beside its own, the forks from which the study's other decays go on to longer horizons.
    kept_forks: list[int] = []
    # What the study leaves to it, and the most rows in a pass once more have not fitted the card.
    choices: list[Choice] = []
    most_rows: int | None = None
    # The evaluations of the user's that are tried before it trains.
    trials: list["ScoringJob"] = []

    def as_pilot(self) -> Self:
        changes = {"pilot": True, "label": f"pilot with {self.label}", "trials": []}
        return self.unseen().model_copy(update=changes)

    @property
    def identity(self) -> str:
        return digest(["pilot", self.rate_key]) if self.pilot else self.recipe.identity

    @property
    def rate_key(self) -> str:
        """The name of its measured speed, which all runs that go equally fast share."""
        shape = _speed_part(self.recipe)
        shape.get("functions", {}).get("optimizer", {}).pop("arguments", None)
        shape.get("trainer", {}).pop("options", None)
        return digest([shape, self.hardware, self.threads, *self.choices])

    @property
    def ranks(self) -> int:
        return self.recipe.world_size

    @property
    def device(self) -> Device:
        return self.recipe.device

    @property
    def devices(self) -> int:
        return self.recipe.world_size * (self.threads if self.device == "cpu" else 1)

    @property
    def uses(self) -> list[str]:
        recipe = self.recipe
        # The first release kept a trunk's states under the name of its series.
        owners = dict.fromkeys([recipe.trunk, series_of(recipe.plain()), recipe.identity])
        return [*owners, *recipe.corpora]

    @property
    def holds(self) -> list[str]:
        return [self.identity]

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
        return self.recipe.hub_models

    @property
    def listed_models(self) -> list[HubSource]:
        return self.hub_models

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
        return [file.path for file in self.all_token_files]


class ArmsJob(BaseJob):
    """A job whose training happens in child processes, which can have interpreters of their own."""

    # CPU threads for each rank.
    threads: int = 1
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
    def devices(self) -> int:
        return self.ranks * (self.threads if self.device == "cpu" else 1)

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
    kind: Literal["pair"] = "pair"
    recipe: Annotated[Pair | Longest | Boundary | Settings, Field(discriminator="kind")]
    # What each arm that is an outside command needs.
    commands: dict[str, Outside] = {}

    @property
    def identity(self) -> str:
        return self.recipe.identity

    @property
    def rate_key(self) -> str:
        shared = self.recipe.model_dump(mode="json", exclude={"a", "b", "first", "libraries"})
        return digest(shared | {name: _speed_part(arm) for name, arm in self.arms.items()})

    @property
    def arms(self) -> dict[str, ArmRecipe]:
        return {"a": self.recipe.a, "b": self.recipe.b}

    @property
    def runs_a_command(self) -> bool:
        return bool(self.commands)

    @property
    def steering(self) -> Steering:
        return Steering(for_a_pair(self.device), self.recipe.variables)


class FinetuneJob(ArmsJob):
    kind: Literal["finetune"] = "finetune"
    ARM: ClassVar[str] = "run"

    recipe: FinetuneRecipe
    # The study's name for the model.
    base: str
    hardware: str
    checkpoint_seconds: float
    keep: Keep
    # For a stored run that is trained again for its weights, the evaluations that want them.
    again_for: list[str] = []
    # What the study leaves to it, and the most rows in a pass once more have not fitted the card.
    choices: list[Choice] = []
    most_rows: int | None = None
    # The evaluations of the user's that are tried before it trains.
    trials: list["ScoringJob"] = []

    @property
    def identity(self) -> str:
        return self.recipe.identity

    @property
    def rate_key(self) -> str:
        shape = _speed_part(self.recipe)
        for key in ("steps", "epochs", "schedule", "stop_after"):
            shape.pop(key, None)
        return digest([shape, self.hardware, self.threads])

    @property
    def arms(self) -> dict[str, ArmRecipe]:
        return {self.ARM: self.recipe}

    @property
    def uses(self) -> list[str]:
        return [self.recipe.whole.identity, self.recipe.data.identity]

    @property
    def holds(self) -> list[str]:
        return [self.identity, *self.recipe.made_from]

    @property
    def saves_when_told(self) -> bool:
        return True

    @property
    def steering(self) -> Steering:
        return Steering(for_a_loss(self.device), self.recipe.variables)


class Scored(Spec):
    """One evaluation in a job."""

    name: str
    # How a message names its keys.
    place: str
    recipe: EvaluationRecipe
    token_files: list[TokenFile] = []
    # A rough count of what it reads, for estimates.
    bytes: int
    # The metric that picks the winners, which it must give.
    chosen_metric: str | None = None


class ScoringJob(BaseJob):
    """Scores the stored weights of one run. A user's function has a job to itself."""

    kind: Literal["scoring"] = "scoring"
    run: str
    recipe: Annotated[PretrainRecipe | FinetuneRecipe, Field(discriminator="kind")]
    evaluations: list[Scored]
    threads: int
    hardware: str
    # For estimates: the sizes of a pretrained model, by its identity.
    sizes: dict[str, dict[str, int]] = {}
    # Where a fine-tune's base model lies, if that is a user's folder.
    base_folder: Path | None = None
    # Whether it scores the model that the recipe starts from. `run` is then no stored run.
    scores_the_base: bool = False
    # The code of a user's model and evaluation.
    snapshot: Snapshot | None = None
    allowance: Allowance | None = None
    # Where the weights were stored only to be scored: the evaluations after which they go.
    drops_weights_after: list[str] = []
    # Whether it only tries a function on the run's untrained model, and stores nothing.
    is_a_trial: bool = False

    @property
    def identities(self) -> list[str]:
        return [scored.recipe.identity for scored in self.evaluations]

    @property
    def identity(self) -> str:
        if not self.is_a_trial:
            return digest(["score", *self.identities])
        # One try serves all runs that give the function the same kind of model.
        model = self.recipe.model_dump(mode="json", include={"kind", "model", "device"})
        model["code"] = self.snapshot and self.snapshot.path.name
        tried = [[s.recipe.model_dump(exclude={"run"}), s.chosen_metric] for s in self.evaluations]
        return digest(["try", model, tried])

    @property
    def tokenizers(self) -> list[HubSource]:
        """Those that it reads beside the run's own."""
        return [scored.recipe.tokenizer for scored in self.evaluations if scored.recipe.tokenizer]

    @property
    def _base(self) -> list[HubSource]:
        return [self.recipe.model] if isinstance(self.recipe.model, HubSource) else []

    @property
    def hub_models(self) -> list[HubSource]:
        recipe = self.recipe
        is_read = self.scores_the_base or self.is_a_trial or getattr(recipe, "lora", None)
        return list(dict.fromkeys([*(self._base if is_read else []), *self.listed_models]))

    @property
    def named_models(self) -> list[HubSource]:
        """Those that the study lists for its functions."""
        functions = [scored.recipe.function for scored in self.evaluations]
        if isinstance(self.recipe, PretrainRecipe):
            functions.append(self.recipe.functions.get("model"))
        return [model for function in functions if function for model in function.hub_models]

    @property
    def listed_models(self) -> list[HubSource]:
        named = self.named_models
        has_function = any(scored.recipe.function for scored in self.evaluations)
        return list(dict.fromkeys([*(self._base if has_function else []), *named]))

    @property
    def known_models(self) -> list[HubSource]:
        sources = (self.recipe.data.tokenizer, *self.tokenizers, *self._base, *self.hub_models)
        return [source for source in sources if isinstance(source, HubSource)]

    @property
    def model_folder(self) -> Path | None:
        return self.base_folder

    @property
    def read_in_place(self) -> list[Path]:
        tokens = [file.path for scored in self.evaluations for file in scored.token_files]
        folder = self.base_folder
        return tokens + [p for name in MODEL_FILES for p in (folder.glob(name) if folder else ())]

    @property
    def rate_key(self) -> str:
        measures = [scored.recipe.model_dump(exclude={"run"}) for scored in self.evaluations]
        return digest([measures, _speed_part(self.recipe), self.hardware, self.threads])

    @property
    def device(self) -> Device:
        return self.recipe.device

    @property
    def devices(self) -> int:
        return self.threads if self.device == "cpu" else 1

    @property
    def uses(self) -> list[str]:
        read = (scored.recipe.data for scored in self.evaluations)
        return [data.identity for data in read if isinstance(data, DataRecipe)]

    @property
    def holds(self) -> list[str]:
        return [self.run, *self.recipe.made_from]

    @property
    def steering(self) -> Steering:
        return Steering(for_a_loss(self.device), self.recipe.variables)


class CheckJob(BaseJob):
    """Before training: whether evaluations fit a model's context, and occur in one corpus."""

    kind: Literal["check"] = "check"
    # The study's name for the data.
    corpus: str
    data: DataJob
    # By the identity under which each result is stored. Their recipes name no run.
    evaluations: dict[str, Scored]
    # The shortest context of any model that reads the data, if planning knows it.
    context: int | None

    @property
    def identity(self) -> str:
        return digest(["check", *self.evaluations])

    @property
    def tokenizers(self) -> list[HubSource]:
        """Those that it reads beside the data's own."""
        return [
            each.recipe.tokenizer for each in self.evaluations.values() if each.recipe.tokenizer
        ]

    @property
    def uses(self) -> list[str]:
        read = (scored.recipe.data for scored in self.evaluations.values())
        items = [data.identity for data in read if isinstance(data, DataRecipe)]
        return [self.data.identity, *items]


TrainingJob = PretrainJob | PairJob | FinetuneJob
Job = FetchJob | DataJob | CheckJob | TrainingJob | ScoringJob


def write_job(path: Path, job: Job) -> None:
    path.write_text(job.model_dump_json(indent=1), encoding="utf-8")


@functools.cache
def job_validator() -> TypeAdapter[Job]:
    return TypeAdapter(Annotated[Job, Field(discriminator="kind")])


def read_job(path: Path) -> Job:
    try:
        return job_validator().validate_json(path.read_bytes())
    except FileNotFoundError:
        raise InputError(
            f"{path}: no such job file. The workflow writes it in its onstart hook, "
            "so it cannot run with --no-hooks."
        ) from None
    except ValidationError:
        raise InputError(f"{path}: not a job file of this version of Trunkline") from None
