"""The jobs of evaluations: checking their items before training, and scoring a stored run after it.

Scoring always reads its weights from the store, so a new evaluation never trains anything.
"""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from trunkline.base.steering import Steering, for_a_loss
from trunkline.spec.base import Device, Spec, digest
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import Snapshot, TaskFolders, TokenFile, model_files
from trunkline.spec.jobs import Allowance, Job, speed_part
from trunkline.spec.recipes import (
    DataRecipe,
    EvaluationRecipe,
    HubSource,
    PretrainRecipe,
    RunRecipe,
)

# Before a number, the name of the file with which a scoring's process begins that part.
PART = "part-"


class Scored(Spec):
    """One evaluation in a job."""

    name: str
    # How a message names its keys.
    place: str
    recipe: EvaluationRecipe
    token_files: list[TokenFile] = []
    # A rough count of what it reads, for estimates.
    bytes: int
    # The metrics that pick the winners, which it must give.
    chosen_metrics: list[str] = []
    # For a user's function or tasks: their code, with that of the user's model.
    snapshot: Snapshot | None = None
    task_folders: TaskFolders | None = None


class ScoringJob(Job):
    """Scores the stored weights of one run on all the evaluations that it lacks, in one process."""

    RUNNER = "trunkline.worker.runners:ScoringRunner"
    SHARES_THE_MACHINE = True

    run: str
    recipe: Annotated[RunRecipe, Field(discriminator="kind")]
    evaluations: list[Scored]
    hardware: str
    # For estimates: the sizes of a pretrained model, by its identity.
    sizes: dict[str, dict[str, int]] = {}
    # Where a fine-tune's base model lies, if that is a user's folder.
    base_folder: Path | None = None
    # Whether it scores the model that the recipe starts from. `run` is then no stored run.
    scores_the_base: bool = False
    # The code of a user's model.
    snapshot: Snapshot | None = None
    allowance: Allowance | None = None
    # If the weights were kept only for scoring, they are deleted once these evaluations are stored.
    drops_weights_after: list[str] = []
    # Whether it only tries a function on the run's untrained model, and stores nothing.
    is_a_first_try: bool = False

    def only(self, evaluations: list[Scored]) -> Self:
        """This job with some of its evaluations, which share their code if they have any."""
        snapshot = evaluations[0].snapshot or self.snapshot
        return self.model_copy(update={"evaluations": evaluations, "snapshot": snapshot})

    @property
    def parts(self) -> list[Self]:
        """Divide it into the evaluations without code of their own, and then each of the others."""
        built_in = [scored for scored in self.evaluations if not scored.snapshot]
        own = [[scored] for scored in self.evaluations if scored.snapshot]
        return [self.only(group) for group in (built_in, *own) if group]

    @property
    def runs_users_code(self) -> bool:
        return any(part.snapshot for part in self.parts)

    @property
    def identities(self) -> list[str]:
        return [scored.recipe.identity for scored in self.evaluations]

    @property
    def identity(self) -> str:
        if not self.is_a_first_try:
            return digest(["score", *self.identities])
        # One try serves all runs that give the function the same kind of model.
        model = self.recipe.model_dump(mode="json", include={"kind", "model", "device"})
        model["code"] = self.snapshot and self.snapshot.path.name
        tried = [[s.recipe.model_dump(exclude={"run"}), s.chosen_metrics] for s in self.evaluations]
        return digest(["try", model, tried])

    @property
    def tokenizers(self) -> list[HubSource]:
        return [scored.recipe.tokenizer for scored in self.evaluations if scored.recipe.tokenizer]

    @property
    def _base(self) -> list[HubSource]:
        return [self.recipe.start] if isinstance(self.recipe.start, HubSource) else []

    @property
    def hub_models(self) -> list[HubSource]:
        """The Hub's models whose weights have to be fetched before the job starts."""
        recipe = self.recipe
        is_read = self.scores_the_base or self.is_a_first_try or getattr(recipe, "lora", None)
        return list(dict.fromkeys([*(self._base if is_read else []), *self.listed_models]))

    @property
    def named_models(self) -> list[HubSource]:
        """The Hub's models that the study lists for its functions."""
        functions = [scored.recipe.function for scored in self.evaluations]
        if isinstance(self.recipe, PretrainRecipe):
            functions += self.recipe.model_functions
        return [model for function in functions if function for model in function.hub_models]

    @property
    def listed_models(self) -> list[HubSource]:
        """The Hub's models that a user's function may load: the named ones, and the run's base."""
        named = self.named_models
        has_function = any(scored.recipe.function for scored in self.evaluations)
        return list(dict.fromkeys([*(self._base if has_function else []), *named]))

    @property
    def known_models(self) -> list[HubSource]:
        """Every model and tokenizer of the Hub that the job's identity pins."""
        sources = (self.recipe.tokenizer, *self.tokenizers, *self._base, *self.hub_models)
        return [source for source in sources if isinstance(source, HubSource)]

    @property
    def model_folder(self) -> Path | None:
        return self.base_folder

    @property
    def read_in_place(self) -> list[Path]:
        tokens = [file.path for scored in self.evaluations for file in scored.token_files]
        return tokens + model_files(self.base_folder)

    @property
    def rate_key(self) -> str:
        measures = [scored.recipe.model_dump(exclude={"run"}) for scored in self.evaluations]
        return digest([measures, speed_part(self.recipe), self.hardware, self.threads])

    @property
    def device(self) -> Device:
        return self.recipe.device

    @property
    def devices(self) -> int:
        return self.threads if self.device == "cpu" else 1

    @property
    def uses(self) -> list[str]:
        """The identities of the prepared items that the job reads."""
        read = (scored.recipe.data for scored in self.evaluations)
        return [data.identity for data in read if isinstance(data, DataRecipe)]

    @property
    def holds(self) -> list[str]:
        """The runs whose weights must stay while the job runs."""
        return [self.run, *self.recipe.made_from]

    @property
    def steering(self) -> Steering:
        return Steering(for_a_loss(self.device), self.recipe.variables)


class CheckJob(Job):
    """Checks before training that items fit the context, and searches one corpus for them."""

    RUNNER = "trunkline.worker.runners:CheckRunner"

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
        return [
            each.recipe.tokenizer for each in self.evaluations.values() if each.recipe.tokenizer
        ]

    @property
    def uses(self) -> list[str]:
        read = (scored.recipe.data for scored in self.evaluations.values())
        items = [data.identity for data in read if isinstance(data, DataRecipe)]
        return [self.data.identity, *items]
