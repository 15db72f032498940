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
from trunkline.spec.functions import MODEL_PARTS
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
from trunkline.spec.steps import Rates, StepPlan, Stretch, stretches_of, trunk_of

# Raise a version with any change that moves the numbers of that kind of run.
NUMERICS = {
    "tokenizer": 1,
    "data": 1,
    "pretrain": 1,
    "finetune": 1,
    "grpo": 1,
    "command": 1,
    "script": 1,
    "evaluation": 1,
}

# The version of the reader of rows. Data has in its identity the first that read it as it is now.
READING = 3

# What a chat template gets for today, so that its tokens are the same on any day.
TEMPLATE_DATE = date(2024, 7, 26)

# The defaults of TRL's GRPO, for estimates.
TRL_COMPLETION_LENGTH, TRL_GENERATIONS = 256, 8

Arm = Literal["a", "b"]


class Recipe(Spec):
    @property
    def identity(self) -> str:
        return digest(self.plain())

    @property
    def made_from(self) -> list[str]:
        """The stored runs whose weights it starts from."""
        return []

    @property
    def trunk(self) -> str:
        """The name under which it keeps the states that its longer runs can continue from."""
        return self.identity

    @property
    def has_a_tokenizer(self) -> bool:
        """Whether it makes its tokens from text. If not, an evaluation has to be given one."""
        return True

    @property
    def step_plan(self) -> StepPlan | None:
        """Which of its states are its trunk's and which its own, if it has both kinds."""
        return None


class Corpus(Spec):
    """Local files by their content. Neither their names nor their order count."""

    sha256: str
    text_field: str | None
    validation_fraction: float
    # The conditions that its rows have to meet.
    where: list[str] = added([])


class Dataset(Spec):
    """A dataset that is streamed: from the Hub by its commit, or from a folder by its content."""

    hub: str | None
    revision: str
    subset: str | None
    split: str
    text_field: str
    validation_split: str
    validation_documents: int | None
    where: list[str] = added([])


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


class HarnessTasks(Spec):
    """Tasks of lm-evaluation-harness, with all that defines them and their data."""

    tasks: list[str]
    version: str
    # Of the user's own task files, and of the local files that the tasks read.
    sha256: str
    # The commit of each of their datasets on the Hub.
    datasets: dict[str, str]


class HubSource(Recipe):
    hub: str
    revision: str


class FolderSource(Recipe):
    """A model or a tokenizer in a folder, by the names and content of its files."""

    sha256: str


Pretrained = HubSource | FolderSource


class RunSource(Recipe):
    """The weights of a stored run."""

    run: str


# The weights that a run starts from: random ones, a published or saved model's, or a stored run's.
Start = FreshModel | Pretrained | RunSource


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
    # Of the rows that are not held out, only so many are trained on.
    training_rows: int | None = added(None)
    reading: int = added(1)


class TrainedTokenizer(Recipe):
    numerics: int = NUMERICS["tokenizer"]
    corpus: Corpus | Dataset | Rows
    sample_bytes: int
    vocab_size: int
    choice: RowChoice = added(RowChoice())


# What an evaluation reads. Such data stays text, and serves every tokenizer.
ItemsKind = Literal["documents", "held_out", "choices", "rows", "questions", "tasks"]
# What TRL's objectives read: preference pairs, answers with a label, or prompts.
TrlObjective = Literal["dpo", "kto", "grpo"]
RowsKind = Literal["chat", "problems", TrlObjective]


class DataRecipe(Recipe):
    kind: Literal["stream", RowsKind, ItemsKind]
    numerics: int = NUMERICS["data"]
    corpus: Corpus | Dataset | Rows | TokenFiles | HarnessTasks
    tokenizer: TrainedTokenizer | Pretrained | None
    choice: RowChoice = added(RowChoice())
    # Only for a chat template that asks for the date.
    template_date: str | None = added(None)
    # The conversations that validate, if they are no part of the corpus.
    validation: Corpus | Rows | None = added(None)
    # For a pretrained model's text: each document opens as its tokenizer has it, such as with BOS.
    opens_documents: bool = added(False)
    # A stream's training tokens end after so many, and one more for the last target.
    max_tokens: int | None = added(None)

    @property
    def has_a_tokenizer(self) -> bool:
        return self.tokenizer is not None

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
    """Make the mix that a recipe holds. A mix of one corpus is that corpus itself."""
    if len(parts) == 1:
        return parts[0].data
    return Mix(parts=sorted(parts, key=lambda part: part.data.identity))


def weights_of(data: DataRecipe | Mix) -> dict[str, int]:
    """Map the identity of each corpus in a mix to its weight."""
    return {part.data.identity: part.weight for part in data.parts}


class Environment(Spec):
    """What an arm's own interpreter and variables come to. The interpreter's path is no part."""

    variables: dict[str, str]
    libraries: dict[str, str]

    @property
    def can_be_edited(self) -> bool:
        """Whether a library came from a folder, as `store.installed` marks in its version."""
        return any("+source." in version for version in self.libraries.values())


class Function(Recipe):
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


class TransformersModel(Spec):
    """One of Transformers' causal models in a pretraining run."""

    context: int
    # With random weights, all that its config is made from. Otherwise, the study's changes to that.
    config: dict[str, Any]
    # The weights that it starts from, if they are not random: published ones, or a stored run's.
    pretrained: Pretrained | None = added(None)
    run: str | None = added(None)

    @property
    def start(self) -> Pretrained | RunSource | None:
        return RunSource(run=self.run) if self.run else self.pretrained


class Counts(Spec):
    """What one pass through a model has shown. Products are multiply-adds for each token."""

    parameters: int
    # The parameters that a token leaves unused. It is negative where it uses some more than once.
    idle: int = 0
    weight_products: int = 0
    attention_products: int = 0
    has_auxiliary_loss: bool = False
    # Whether some weight holds the matrices of several experts.
    has_stacks: bool = False
    # Whether a row's loss depends on chance, or on the other rows of its micro-batch.
    depends_on_the_split: bool = False
    # Why the model could be built and not run, if so. Only `parameters` is known then.
    failure: str = ""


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
    model: PretrainModel | UserSizes | TransformersModel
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
    # For a mix whose corpora share a file. Up to 9574aa8 it validated on text that it trained on.
    holds_out_shared_text: bool = added(False)
    # For a user's model whose auxiliary loss 9574aa8 dropped, or whose experts it gave to AdamW.
    trains_experts: bool = added(False)
    parallel: Literal["ddp", "fsdp2"] = added("ddp")
    gradient_checkpointing: bool = added(False)
    # Of a model that has no closed form. They follow from the rest, and are no part of an identity.
    counts: Counts | None = added(None)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"counts"})

    @property
    def start(self) -> Pretrained | RunSource | None:
        """The weights that it starts from, unless they are random."""
        return self.model.start if isinstance(self.model, TransformersModel) else None

    @property
    def made_from(self) -> list[str]:
        return [self.start.run] if isinstance(self.start, RunSource) else []

    @property
    def base_identity(self) -> str:
        return _base_identity(self, self.tokenizer)

    @property
    def keeps_its_tokenizer(self) -> bool:
        """Whether it continues a published model, whose tokenizer keeps all its own settings."""
        return any(part.data.opens_documents for part in self.data.parts)

    @property
    def model_functions(self) -> list[Function]:
        """The user's code that builds its model, or parts of it."""
        return [self.functions[part] for part in MODEL_PARTS if part in self.functions]

    @property
    def corpora(self) -> dict[str, DataRecipe]:
        """All that it reads, by identity and in that order."""
        parts = self.data.parts + (self.decay_data.parts if self.decay_data else [])
        return dict(sorted({part.data.identity: part.data for part in parts}.items()))

    @property
    def hub_models(self) -> list[HubSource]:
        """The Hub's models that the user's code loads."""
        parts = [self.trainer] if self.trainer else self.functions.values()
        return list(dict.fromkeys(model for part in parts for model in part.hub_models))

    @property
    def trunk(self) -> str:
        return trunk_of(self.plain())

    @property
    def tokenizer(self) -> TrainedTokenizer | Pretrained | None:
        return self.data.tokenizer

    @property
    def has_a_tokenizer(self) -> bool:
        return self.tokenizer is not None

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


def _base_identity(recipe: Recipe, tokenizer: Recipe | None) -> str:
    model = recipe.model_dump(mode="json", include={"model", "precision", "device"})
    return digest(["base", model, tokenizer and tokenizer.plain()])


class Trl(Spec):
    """An objective that one of TRL's trainers carries out."""

    objective: TrlObjective
    # The versions of TRL, and of vLLM if that samples.
    libraries: dict[str, str]
    # More fields of the trainer's config.
    options: dict[str, Any]
    # For GRPO: a built-in reward by its name, or a user's.
    rewards: list[str | Function]
    # Whether the seed shuffles the rows once, for KTO, which takes them in their order.
    shuffles: bool = False

    @property
    def functions(self) -> list[Function]:
        return [reward for reward in self.rewards if isinstance(reward, Function)]


class FinetuneRecipe(FinetuneSettings, Recipe):
    kind: Literal["finetune"] = "finetune"
    numerics: int = NUMERICS["finetune"]
    data: DataRecipe
    model: Start
    optimizer: SweepOptimizer = SweepOptimizer()
    seed: int
    device: Device
    world_size: int = 1
    environment: Environment | None = added(None)
    # The shell's variables that change a GPU's precision.
    variables: dict[str, str] = added({})
    # How often it validates, and for a run that pruning may stop, after how many of those it does.
    validations: int | None = added(None)
    stop_after: int | None = added(None)
    trl: Trl | None = added(None)
    # For a mixture whose auxiliary loss 9574aa8 dropped, or whose experts it multiplied in fp32.
    trains_experts: bool = added(False)

    @property
    def start(self) -> Start:
        return self.model

    @property
    def tokenizer(self) -> TrainedTokenizer | Pretrained | None:
        """Its tokenizer. None stands for the one saved with the run that it starts from."""
        return self.data.tokenizer

    @property
    def whole(self) -> "FinetuneRecipe":
        """The run that goes on to the end. It owns the states of all that stop on the way."""
        return self.model_copy(update={"stop_after": None})

    @property
    def trunk(self) -> str:
        return self.whole.identity

    @property
    def made_from(self) -> list[str]:
        return [self.model.run] if isinstance(self.model, RunSource) else []

    @property
    def base_identity(self) -> str:
        """The name under which the model that it starts from is scored."""
        return _base_identity(self, self.tokenizer)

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

    @property
    def step_tokens(self) -> int:
        """A bound on the tokens of one step. A pair has two answers, and a prompt a completion."""
        length = self.max_length
        if self.trl and self.trl.objective == "grpo":
            length += self.trl.options.get("max_completion_length", TRL_COMPLETION_LENGTH) or 0
        return self.step_rows * length * (2 if self.data.kind == "dpo" else 1)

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


class ScriptRecipe(Recipe):
    """A fine-tune by a user's command, which writes a Transformers model into a folder."""

    kind: Literal["script"] = "script"
    numerics: int = NUMERICS["script"]
    # Its `options` have the value of each placeholder that is no path.
    trainer: TrainerCommand
    model: Pretrained | RunSource | None
    # That of the model, unless it was saved with the run that this one starts from.
    tokenizer: TrainedTokenizer | Pretrained | None
    # By placeholder, the digests of the files that it stands for, in their order.
    files: dict[str, list[str]]
    seed: int
    # That of its scoring.
    precision: Precision
    device: Device
    world_size: int
    variables: dict[str, str]

    @property
    def start(self) -> Pretrained | RunSource | None:
        return self.model

    @property
    def made_from(self) -> list[str]:
        return [self.model.run] if isinstance(self.model, RunSource) else []

    @property
    def base_identity(self) -> str:
        return _base_identity(self, self.tokenizer)


# The runs that start from other weights, and all that leave a model.
TuningRecipe = FinetuneRecipe | ScriptRecipe
RunRecipe = PretrainRecipe | TuningRecipe
RUN_RECIPES: dict[str, type[RunRecipe]] = {
    "pretrain": PretrainRecipe,
    "finetune": FinetuneRecipe,
    "script": ScriptRecipe,
}


def run_recipe(plain: dict[str, Any]) -> RunRecipe:
    """Read the recipe in a run's record."""
    return RUN_RECIPES[plain["kind"]].model_validate(plain)


class Generating(Spec):
    max_new_tokens: int
    extract: str | None


class Prompting(Spec):
    """How the harness puts its tasks to a model."""

    num_fewshot: int | None
    apply_chat_template: bool


class EvaluationRecipe(Recipe):
    """One measure of one run. It is scored on the run's device, at the run's precision."""

    kind: Literal["evaluation"] = "evaluation"
    numerics: int = NUMERICS["evaluation"]
    run: str
    metric: Literal["text", "tokens", "multiple_choice", "function", "generate", "harness"]
    # Items hold their own limit.
    data: DataRecipe | TokenFiles | None
    most_tokens: int | None = None
    function: Function | None = None
    # For a run that read token files, and so has no tokenizer of its own.
    tokenizer: HubSource | None = None
    # For a trainer's model, which up to 9574aa8 was scored with the sweep's tokenizer alone.
    reads_its_saved_tokenizer: bool = added(False)
    generating: Generating | None = added(None)
    prompting: Prompting | None = added(None)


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
