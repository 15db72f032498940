"""Recipes: all that decides a result, and nothing else.

An identity is the SHA-256 of a recipe's canonical JSON, and identities are stored for good. So a
field added to any model here, or in `parts`, must stay out of the JSON at the value that keeps the
old behaviour: give it the default `added(OLD)`.
"""

import math
from collections.abc import Sequence
from datetime import date
from fractions import Fraction
from typing import Any, Literal, get_args

from trunkline.spec.base import Device, LossName, Precision, Spec, added, digest
from trunkline.spec.parts import (
    Arithmetic,
    Cosine,
    FinetuneSettings,
    FreshModel,
    GrpoSettings,
    PretrainModel,
    Shape,
    SweepOptimizer,
    Wsd,
)
from trunkline.spec.schedule import CosineSchedule, WsdSchedule, steps_for
from trunkline.spec.steps import Rates, StepPlan, Stretch, stretches_of
from trunkline.spec.trunks import trunk_of

# Raise a version with any change that moves the numbers of that kind of run.
NUMERICS = {
    "tokenizer": 1,
    "data": 1,
    "pretrain": 1,
    "finetune": 1,
    "grpo": 1,
    "command": 1,
    "evaluation": 1,
}

# The version of the reader of rows. It is in the identity only of data that the first misread.
READING = 2

# What a chat template gets for today, so that its tokens are the same on any day.
TEMPLATE_DATE = date(2024, 7, 26)

Arm = Literal["a", "b"]


class Recipe(Spec):
    @property
    def identity(self) -> str:
        return digest(self.plain())

    @property
    def made_from(self) -> list[str]:
        """The stored runs whose weights it starts from."""
        return []


class Corpus(Spec):
    """Local files by their content. Neither their names nor their order count."""

    sha256: str
    text_field: str | None
    validation_fraction: float


class Dataset(Spec):
    """A dataset that is streamed: from the Hub by its commit, or from a folder by its content."""

    hub: str | None
    revision: str
    subset: str | None
    split: str
    text_field: str
    validation_split: str
    validation_documents: int | None


class Rows(Spec):
    """The rows of a dataset that is read whole: a Hub commit, or a folder by its content."""

    hub: str | None
    revision: str
    subset: str | None
    split: str


class TokenFiles(Spec):
    """Tokens on disk, by the content and type of each file, in their order."""

    train: str
    validation: str | None
    validation_fraction: float | None
    vocab_size: int


class HubSource(Recipe):
    hub: str
    revision: str


class FolderSource(Recipe):
    """A model or a tokenizer in a folder, by the names and content of its files."""

    sha256: str


Pretrained = HubSource | FolderSource


class RunSource(Recipe):
    """The weights of a sweep's run."""

    run: str


class RowChoice(Spec):
    """Which rows of a fine-tune or an evaluation are read, and from which fields."""

    max_rows: int | None = None
    messages_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    text_field: str | None = None
    # Of multiple-choice items.
    context_field: str | None = added(None)
    choices_field: str | None = added(None)
    answer_field: str | None = added(None)
    # Of conversations.
    ignore_fields: list[str] = added([])
    last_turn_only: bool = added(False)
    validation_fraction: float | None = added(None)
    reading: int = added(1)


class TrainedTokenizer(Recipe):
    numerics: int = NUMERICS["tokenizer"]
    corpus: Corpus | Dataset | Rows
    sample_bytes: int
    vocab_size: int
    choice: RowChoice = added(RowChoice())


# What an evaluation reads. Such data stays text, and serves every tokenizer.
ItemsKind = Literal["documents", "held_out", "choices", "rows"]


class DataRecipe(Recipe):
    kind: Literal["stream", "chat", "problems", ItemsKind]
    numerics: int = NUMERICS["data"]
    corpus: Corpus | Dataset | Rows | TokenFiles
    tokenizer: TrainedTokenizer | Pretrained | None
    choice: RowChoice = added(RowChoice())
    # Only for a chat template that asks for the date.
    template_date: str | None = added(None)
    # The conversations that validate, if they are no part of the corpus.
    validation: Corpus | Rows | None = added(None)

    @property
    def corpus_is_files(self) -> bool:
        return isinstance(self.corpus, Corpus)

    @property
    def validates(self) -> bool:
        """Whether some conversations are held out."""
        return bool(self.validation or self.choice.validation_fraction)

    @property
    def is_items(self) -> bool:
        return self.kind in get_args(ItemsKind)

    @property
    def parts(self) -> list["MixPart"]:
        """This corpus as a mix of itself alone."""
        return [MixPart(data=self, weight=1)]


class MixPart(Spec):
    data: DataRecipe
    weight: int


class Mix(Spec):
    """Several corpora in the order of their identities, with weights that share no divisor."""

    parts: list[MixPart]

    @property
    def tokenizer(self) -> TrainedTokenizer | Pretrained | None:
        """The tokenizer of its text. Byte tokenizers are all alike, whichever corpus names one."""
        return next((part.data.tokenizer for part in self.parts if part.data.tokenizer), None)


def mix_of(parts: Sequence[MixPart]) -> DataRecipe | Mix:
    """A mix as a recipe holds it. That of one corpus is that corpus."""
    if len(parts) == 1:
        return parts[0].data
    return Mix(parts=sorted(parts, key=lambda part: part.data.identity))


def weights_of(data: DataRecipe | Mix) -> dict[str, int]:
    """The weight of each corpus, by the identity of its data."""
    return {part.data.identity: part.weight for part in data.parts}


class Environment(Spec):
    """What an arm's own interpreter and variables come to. The interpreter's path is no part."""

    variables: dict[str, str]
    libraries: dict[str, str]

    @property
    def can_be_edited(self) -> bool:
        """Whether a library came from a folder, as `store.installed` marks in its version."""
        return any("+source." in version for version in self.libraries.values())


class Function(Spec):
    """A user's own model, optimizer, loss or evaluation."""

    name: str
    # The digest of the code in every file that it imports, and of its libraries' versions.
    sha256: str
    # The settings and options that it asks for, with their values.
    arguments: dict[str, Any]
    hub_models: list[HubSource] = added([])


class UserSizes(Spec):
    """The sizes and options that the study gives for a model that is not our Llama."""

    context: int
    sizes: dict[str, bool | int | float | str]


class TrainerCommand(Spec):
    command: list[str]
    sha256: str
    options: dict[str, Any]
    environment: Environment
    hub_models: list[HubSource] = added([])


class PretrainRecipe(Recipe):
    kind: Literal["pretrain"] = "pretrain"
    numerics: int = NUMERICS["pretrain"]
    data: DataRecipe | Mix
    model: PretrainModel | UserSizes
    vocab_size: int
    parameters: int
    method: str
    optimizer: SweepOptimizer
    schedule: Wsd | Cosine
    horizon: float
    batch_size: int
    micro_batch: int
    loss: LossName
    loss_chunk: int
    seed: int
    precision: Precision
    device: Device
    deterministic: bool
    world_size: int = 1
    compile: bool = added(False)
    evaluation_tokens: int | None = added(None)
    functions: dict[str, Function] = added({})
    trainer: TrainerCommand | None = added(None)
    # The shell's variables that change a GPU's precision.
    variables: dict[str, str] = added({})
    # What is read after the fork, where that is another mix.
    decay_data: DataRecipe | Mix | None = added(None)
    z_loss: float = added(0.0)
    # For a user's schedule-free optimizer. The first release evaluated it without its average.
    evaluates_average: bool = added(False)

    @property
    def corpora(self) -> dict[str, DataRecipe]:
        """All that it reads, by identity and in that order."""
        parts = self.data.parts + (self.decay_data.parts if self.decay_data else [])
        return dict(sorted({part.data.identity: part.data for part in parts}.items()))

    @property
    def hub_models(self) -> list[HubSource]:
        """Those that the user's code loads."""
        parts = [self.trainer] if self.trainer else self.functions.values()
        return list(dict.fromkeys(model for part in parts for model in part.hub_models))

    @property
    def trunk(self) -> str:
        return trunk_of(self.plain())

    def is_sound(self, loss: float) -> bool:
        """Whether a loss is at most twice a uniform guess's. A run can blow up and stay finite."""
        return loss <= 2 * math.log(self.vocab_size)

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.model.context

    @property
    def rates(self) -> Rates:
        steps = steps_for(self.horizon, self.parameters, self.batch_tokens)
        if isinstance(self.schedule, Cosine):
            return CosineSchedule(steps, self.schedule.warmup_steps, self.schedule.final_percent)
        wsd = self.schedule
        return WsdSchedule(steps, wsd.warmup_steps, wsd.decay_percent, wsd.decay_shape)

    @property
    def stretches(self) -> list[Stretch]:
        decay_weights = weights_of(self.decay_data) if self.decay_data else None
        return stretches_of(self.rates, weights_of(self.data), decay_weights)

    @property
    def step_plan(self) -> StepPlan:
        return StepPlan(self.rates, self.stretches, self.trunk, self.identity)

    @property
    def tokens(self) -> int:
        return self.rates.steps * self.batch_tokens


class FinetuneRecipe(FinetuneSettings, Recipe):
    kind: Literal["finetune"] = "finetune"
    numerics: int = NUMERICS["finetune"]
    data: DataRecipe
    model: FreshModel | Pretrained | RunSource
    seed: int
    device: Device
    world_size: int = 1
    environment: Environment | None = added(None)
    # The shell's variables that change a GPU's precision.
    variables: dict[str, str] = added({})
    # How often it validates, and for a run that pruning may stop, after how many of those it does.
    validations: int | None = added(None)
    stop_after: int | None = added(None)

    @property
    def whole(self) -> "FinetuneRecipe":
        """The run that goes on to the end. It owns the states of all that stop on the way."""
        return self.model_copy(update={"stop_after": None})

    @property
    def made_from(self) -> list[str]:
        return [self.model.run] if isinstance(self.model, RunSource) else []

    @property
    def base_identity(self) -> str:
        """The name under which the model that it starts from is scored."""
        model = self.model_dump(mode="json", include={"model", "precision", "device"})
        return digest(["base", model, self.data.plain()["tokenizer"]])

    @property
    def stores_only_its_adapter(self) -> bool:
        """Other weights than a pretrained model's could not be had again."""
        return bool(self.lora) and isinstance(self.model, Pretrained)

    @property
    def freezes_in_bf16(self) -> bool:
        """Whether its base can be held in bf16: it computes in that, and never saves the base."""
        return self.precision == "bf16" and self.stores_only_its_adapter

    def steps_over(self, rows: int) -> int:
        """The steps of the whole run, if its data has so many rows."""
        if self.epochs is None:
            return self.steps
        return math.ceil(Fraction(str(self.epochs)) * math.ceil(rows / self.step_rows))

    def validated_steps(self, steps: int) -> list[int]:
        """The steps after which it validates, up to its stop, if the whole run has so many."""
        every = self.validations or 0
        return [-(-steps * number // every) for number in range(1, (self.stop_after or every) + 1)]

    def last_step(self, steps: int) -> int:
        return self.validated_steps(steps)[-1] if self.stop_after else steps

    @property
    def replicas(self) -> int:
        """The groups of ranks that read different rows."""
        return self.world_size // self.ulysses

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.accumulation * self.replicas


class EvaluationRecipe(Recipe):
    """One measure of one run. It is scored on the run's device, at the run's precision."""

    kind: Literal["evaluation"] = "evaluation"
    numerics: int = NUMERICS["evaluation"]
    run: str
    metric: Literal["text", "tokens", "multiple_choice", "function"]
    # Items hold their own limit.
    data: DataRecipe | TokenFiles | None
    most_tokens: int | None = None
    function: Function | None = None
    # For a run that read token files, and so has no tokenizer of its own.
    tokenizer: HubSource | None = None


class GrpoRecipe(GrpoSettings):
    kind: Literal["grpo"] = "grpo"
    numerics: int = NUMERICS["grpo"]
    model: Shape | FreshModel | Pretrained
    task: Arithmetic | DataRecipe
    release: bool
    seed: int
    device: Device
    world_size: int = 1
    environment: Environment | None = added(None)
    # The ids that end a response beside the tokenizer's own.
    stop_tokens: list[int] = added([])

    @property
    def is_our_llama(self) -> bool:
        return type(self.model) is Shape

    @property
    def rank_rows(self) -> int:
        """The responses that each rank samples in a step."""
        return self.prompts * self.samples // self.world_size


class CommandRecipe(Spec):
    """Anyone's program. Its words and variables have `{placeholders}` yet to be filled in."""

    kind: Literal["command"] = "command"
    numerics: int = NUMERICS["command"]
    command: list[str]
    settings: dict[str, str]
    # Each file's digest, under the name that the study gives it.
    sources: dict[str, str]
    phases: dict[str, str]
    cap_mib: int | None
    steps: int
    full_length: bool
    release: bool
    seed: int
    device: Device
    world_size: int
    environment: Environment
    hub_models: list[HubSource] = added([])


OomRecipe = GrpoRecipe | CommandRecipe
ArmRecipe = FinetuneRecipe | OomRecipe


class Measured(Recipe):
    """A recipe whose result is memory and time, so that what the arms run on counts too."""

    hardware: str
    threads: int
    # The versions that an arm runs on, unless it has an environment of its own.
    libraries: dict[str, str]
    # The shell's variables that steer allocators and kernels.
    variables: dict[str, str] = added({})


class Longest(Measured):
    """A search for the longest rows that each arm fits: a multiple of `step`, up to `up_to`."""

    kind: Literal["longest"] = "longest"
    a: FinetuneRecipe
    b: FinetuneRecipe
    step: int
    up_to: int


class Boundary(Measured):
    """A search for the least cap that each arm fits: a multiple of `step_mib`."""

    kind: Literal["boundary"] = "boundary"
    a: OomRecipe
    b: OomRecipe
    step_mib: int
    up_to_mib: int
    repeats: int

    @property
    def most_trials(self) -> int:
        """The most trials that the search runs for each arm."""
        return 2 * (self.up_to_mib // self.step_mib).bit_length() + 2 * self.repeats


class Settings(Measured):
    """A search for the combinations of these values that fit. `spec.cases` spells them out."""

    kind: Literal["settings"] = "settings"
    a: OomRecipe
    b: OomRecipe
    axes: dict[str, list[Any]]
    unordered: list[str]

    @property
    def most_trials(self) -> int:
        """The most trials that the search runs for each arm."""
        return math.prod(len(values) for name, values in self.axes.items() if name != "release")


class Pair(Measured):
    kind: Literal["pair"] = "pair"
    a: ArmRecipe
    b: ArmRecipe
    first: Arm

    @property
    def order(self) -> tuple[Arm, Arm]:
        return ("a", "b") if self.first == "a" else ("b", "a")

    def arm(self, name: Arm) -> ArmRecipe:
        return self.a if name == "a" else self.b
