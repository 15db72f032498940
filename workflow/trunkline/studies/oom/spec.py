"""The oom section: GRPO trials of our own, trials of any command, and searches over either.

A configuration is `base` with some keys changed, and is checked as a `GrpoSetup` or, if it has a
`command`, as a `CommandSetup`. The fields' docstrings become the reference in `config/README.md`.
"""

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
    """Further differences between the two arms. Under `release` and `resident`, it has keys of
    `base` for that arm alone."""
    # Labels for the table.
    risk_tier: Text | None = None
    """• A label of your own for the configuration. The summary counts the outcomes for each
    label."""
    model_family: Text | None = None
    """• The name that the tables give the model."""
    dataset: Text | None = None
    """• The name that the tables give the task."""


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
    """The model, which is pretrained or has random weights. Sizes without an `architecture` or
    `kv_heads` give Trunkline's own Llama."""
    task: Annotated[Arithmetic | RowSource, BeforeValidator(_task)] = Arithmetic()
    """The problems to solve. By default they are generated sums. Problems such as those of GSM8K
    and MATH come from `files` or the `hub`."""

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
    """The command that runs one trial, as a list of words or as one line. Placeholders in it, such
    as `{release}`, are filled in for each trial."""
    settings: dict[Annotated[str, Field(pattern=r"^[a-z_][a-z0-9_]*$")], Typed] = {}
    """Values for placeholders of your own. With `{batch: 8}`, a `{batch}` in the command becomes
    8."""
    sources: Names | None = None
    """Files that the command reads, beside those that it names and those that its scripts
    import."""
    ignored: Names | None = None
    """• Files and folders that the command reads and that decide no result, such as its logs."""
    phases: dict[Text, Annotated[Text, AfterValidator(_pattern)]] = {}
    """The phases of a step, each with a regular expression for the line of the log that starts it,
    as in `{rollout: "^generating"}`."""
    cap_mib: Count | None = None
    """The memory of each GPU that a trial may use, in MiB. By default it may use all. On a CPU this
    key is required."""
    steps: Count = 2
    """The value of the placeholder `{steps}`."""
    full_length: bool = False
    """The value of the placeholder `{full_length}`."""
    timeout_seconds: Positive = 3600.0
    """• A trial that takes longer than this is ended, and stores no result."""
    hang_seconds: Positive = 60.0
    """• Once one process has run out of memory, the others are ended after this many seconds
    without output."""


class OomSearch(Spec):
    configurations: Names | None = None
    """The names of the configurations to search. By default it is the first."""
    steps: SearchSteps = SEARCH_STEPS
    """The number of steps in each trial. All responses have the full length, which is the worst
    case for memory."""


class BoundarySearch(OomSearch):
    step_mib: Count | None = None
    """The caps that are tried are multiples of this many MiB. By default it is a hundredth of
    `cap_mib`."""
    up_to_mib: Count | None = None
    """The largest cap to try, in MiB. By default it is `cap_mib`, and on a CPU four times that."""
    repeats: Count = 2
    """How many more trials confirm the result, at the least cap that fits and at the one below
    it."""


class SettingsSearch(OomSearch):
    settings: Annotated[dict[Text, Annotated[list[Typed], LISTED, DISTINCT]], Field(min_length=1)]
    """The settings to vary, each with a list of values, as in `{actor_micro_batch: [2, 8]}`. Unless
    `release` is among them, both arms are tried."""
    unordered: Names | None = None
    """Settings for which a larger value need not take more memory. For the others, the search skips
    values above one that failed."""
    headroom_percent: Annotated[NonNegative, Field(lt=100)] = 5.0
    """• The percentage of the cap that settings must leave free to count as safe."""


class OomStudy(Spec):
    base: Change
    """The trial that all configurations start from. It is Trunkline's own GRPO, or a command of
    yours."""
    configurations: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    """The configurations to try. Each has a name, and under it the keys of `base` that it changes.
    Renaming one trains nothing."""
    seeds: Seeds = [42]
    """The seeds with which both arms are tried in each configuration. The searches use only the
    lowest."""
    threads: Count = 1
    """CPU threads for each rank."""
    pairs: bool = True
    """• Whether to try both arms in each configuration. With false, only the searches run."""
    boundary: BoundarySearch | None = None
    """Also search for the least memory that each arm needs."""
    search: SettingsSearch | None = None
    """Also search for the fastest settings that fit under the cap."""

    @model_validator(mode="after")
    def _something_to_do(self) -> Self:
        if not (self.pairs or self.boundary or self.search):
            raise ValueError('with "pairs: false", add a "boundary" or a "search"')
        return self
