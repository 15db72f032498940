"""The oom section: GRPO trials of our own, trials of any command, and searches over either."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trunkline.spec.arms import Change, Process, Program, Typed, Words, model_by_source
from trunkline.spec.base import (
    DISTINCT,
    LISTED,
    Count,
    Names,
    NonNegative,
    Positive,
    Seeds,
    Spec,
    Text,
)
from trunkline.spec.parts import Arithmetic, FreshModel, GrpoSettings, Shape
from trunkline.spec.sources import FolderName, HubName, RowSource

# The optimizer's state is there from the second step on, and a trend takes two more.
SEARCH_STEPS = 4
SearchSteps = Annotated[Count, Field(ge=2)]


class OomArms(Spec):
    release: Change = {}
    """Keys of `base` for the release arm alone."""
    resident: Change = {}
    """Keys of `base` for the resident arm alone."""


class TrialSetup(Process):
    arms: OomArms = OomArms()
    """What else differs between the arms."""
    # Labels for the table.
    risk_tier: Text | None = None
    """• A label of your own for the table."""
    model_family: Text | None = None
    """• The table's name for the model."""
    dataset: Text | None = None
    """• The table's name for the task."""


def _model(value: Any) -> Any:
    """Choose the model's form. Sizes alone are our own Llama."""
    if isinstance(value, dict) and not {"hub", "folder", "architecture", "kv_heads"} & set(value):
        return Shape.model_validate(value)
    return model_by_source(value)


def _task(value: Any) -> Any:
    from_rows = isinstance(value, dict) and {"files", "hub"} & set(value)
    return (RowSource if from_rows else Arithmetic).model_validate(value)


class GrpoSetup(GrpoSettings, TrialSetup):
    model: Annotated[FreshModel | Shape | HubName | FolderName, BeforeValidator(_model)]
    """A pretrained or a random model. Sizes with no `architecture` mean Trunkline's own Llama."""
    task: Annotated[Arithmetic | RowSource, BeforeValidator(_task)] = Arithmetic()
    """Sums, or problems such as GSM8K's and MATH's from `files` or the `hub`."""

    @model_validator(mode="after")
    def _answer_fits(self) -> Self:
        task = self.task
        if isinstance(task, RowSource):
            if task.messages_field or task.text_field:
                raise ValueError('a task has only a "prompt_field" and a "completion_field"')
        elif self.response_length < task.answer_length:
            raise ValueError(
                f"response_length {self.response_length} cannot hold the task's "
                f"{task.answer_length}-digit answers"
            )
        return self


def _pattern(text: str) -> str:
    try:
        if re.search(text, ""):
            raise ValueError(f'"{text}" matches every line')
    except re.error as error:
        raise ValueError(f'"{text}" is no regular expression: {error}') from None
    return text


class CommandSetup(Program, TrialSetup):
    command: Words | None = None
    """The command, as a list of words or as one line, with `{placeholders}`."""
    settings: dict[Annotated[str, Field(pattern=r"^[a-z_][a-z0-9_]*$")], Typed] = {}
    """Values for placeholders of your own."""
    sources: Names | None = None
    """More files that it reads, beside those that its words name and its scripts import."""
    ignored: Names | None = None
    """• Files and folders that it reads and that decide no result, such as its logs."""
    phases: dict[Text, Annotated[Text, AfterValidator(_pattern)]] = {}
    """Phases, each with a regular expression for the line of the log that opens it."""
    cap_mib: Count | None = None
    """The memory of each GPU that a trial may use, by default all. On a CPU it is required."""
    steps: Count = 2
    """The value of the placeholder `{steps}`."""
    full_length: bool = False
    """The value of the placeholder `{full_length}`."""
    timeout_seconds: Positive = 3600.0
    """• A trial that takes longer is no result."""
    hang_seconds: Positive = 60.0
    """• After one process has run out of memory, this much silence ends the others."""


class OomSearch(Spec):
    configurations: Names | None = None
    """The names of the configurations to search. By default, the first."""
    steps: SearchSteps = SEARCH_STEPS
    """The steps of each trial. All its responses have the full length."""


class BoundarySearch(OomSearch):
    step_mib: Count | None = None
    """The caps that are tried are multiples of this. By default, a hundredth of `cap_mib`."""
    up_to_mib: Count | None = None
    """The largest cap to try. By default `cap_mib`, and on a CPU four times that."""
    repeats: Count = 2
    """More trials on each side of the boundary."""


class SettingsSearch(OomSearch):
    settings: Annotated[dict[Text, Annotated[list[Typed], LISTED, DISTINCT]], Field(min_length=1)]
    """A list of values for each setting to vary. Without `release`, both arms are tried."""
    unordered: Names | None = None
    """Settings of which a larger value need not take more memory."""
    headroom_percent: Annotated[NonNegative, Field(lt=100)] = 5.0
    """• The share of the cap that safe settings leave free."""


class OomStudy(Spec):
    base: Change
    """The set-up that all trials start from: Trunkline's own GRPO, or a command."""
    configurations: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    """Set-ups by name, each with some keys of `base`. Renaming one trains nothing."""
    seeds: Seeds = [42]
    """Each configuration gets one pair for each of these seeds. Searches use the lowest."""
    threads: Count = 1
    """CPU threads for each rank."""
    pairs: bool = True
    """• Whether to run the pairs. False leaves only the searches."""
    boundary: BoundarySearch | None = None
    """Search for the least memory that each arm needs."""
    search: SettingsSearch | None = None
    """Search for the settings that fit."""

    @model_validator(mode="after")
    def _something_to_do(self) -> Self:
        if not (self.pairs or self.boundary or self.search):
            raise ValueError('with "pairs: false", add a "boundary" or a "search"')
        return self
