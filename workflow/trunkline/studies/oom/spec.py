"""The oom section: GRPO trials of our own, trials of any command, and searches over either."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trunkline.spec.arms import Change, Process, Typed, Words, model_by_source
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
    """Keys of `base` for this arm alone."""
    resident: Change = {}
    """The same for the other."""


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
    """Sizes alone are our own Llama."""
    if isinstance(value, dict) and not {"hub", "folder", "architecture", "kv_heads"} & set(value):
        return Shape.model_validate(value)
    return model_by_source(value)


def _task(value: Any) -> Any:
    from_rows = isinstance(value, dict) and {"files", "hub"} & set(value)
    return (RowSource if from_rows else Arithmetic).model_validate(value)


class GrpoSetup(GrpoSettings, TrialSetup):
    model: Annotated[FreshModel | Shape | HubName | FolderName, BeforeValidator(_model)]
    """Pretrained, or random. Sizes without an `architecture` are Trunkline's own Llama."""
    task: Annotated[Arithmetic | RowSource, BeforeValidator(_task)] = Arithmetic()
    """Sums, or problems such as GSM8K's and MATH's from `files` or the `hub`."""

    @model_validator(mode="after")
    def _answer_fits(self) -> Self:
        if isinstance(task := self.task, RowSource):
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


class CommandSetup(TrialSetup):
    command: Words | None = None
    """Its words, as a list or a line, with `{placeholders}`."""
    settings: dict[Annotated[str, Field(pattern=r"^[a-z_][a-z0-9_]*$")], Typed] = {}
    """Values for placeholders of your own."""
    sources: Names | None = None
    """Files that go into the identity, beside any `.py` or `.sh` among the words."""
    phases: dict[Text, Annotated[Text, AfterValidator(_pattern)]] = {}
    """Phases, each with a regular expression for the line of the log that opens it."""
    cap_mib: Count | None = None
    """For each GPU, or else the whole card. On a CPU, required."""
    steps: Count = 2
    """Fills `{steps}`."""
    full_length: bool = False
    """Fills `{full_length}`."""
    timeout_seconds: Positive = 3600.0
    """• A trial that takes longer is no result."""
    hang_seconds: Positive = 60.0
    """• After one process has run out of memory, this much silence ends the others."""


class Search(Spec):
    configurations: Names | None = None
    """Those to search, or else the first."""
    steps: SearchSteps = SEARCH_STEPS
    """Of each trial, which has responses of the full length."""


class BoundarySearch(Search):
    step_mib: Count | None = None
    """Caps are multiples of this, or else of a hundredth of `cap_mib`."""
    up_to_mib: Count | None = None
    """Or else `cap_mib`, and on a CPU four times that."""
    repeats: Count = 2
    """More trials on each side of the boundary."""


class SettingsSearch(Search):
    settings: Annotated[dict[Text, Annotated[list[Typed], LISTED, DISTINCT]], Field(min_length=1)]
    """Lists of values. Without `release`, both arms are tried."""
    unordered: Names | None = None
    """Settings of which a larger value need not take more memory."""
    headroom_percent: Annotated[NonNegative, Field(lt=100)] = 5.0
    """• The share of the cap that safe settings leave free."""


class OomStudy(Spec):
    base: Change
    """The set-up that all trials start from: Trunkline's own GRPO, or a command."""
    configurations: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    """Set-ups, each with some keys of `base`. Their names are •."""
    seeds: Seeds = [42]
    """Each configuration has a pair for each. Searches use the lowest."""
    threads: Count = 1
    """CPU threads for each rank."""
    pairs: bool = True
    """• False leaves only the searches."""
    boundary: BoundarySearch | None = None
    """Search for the least memory that each arm needs."""
    search: SettingsSearch | None = None
    """Search for the settings that fit."""

    @model_validator(mode="after")
    def _something_to_do(self) -> Self:
        if not (self.pairs or self.boundary or self.search):
            raise ValueError('with "pairs: false", add a "boundary" or a "search"')
        return self
