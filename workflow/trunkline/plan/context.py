"""What the planners of all sections share: the study's options, the store, and users' inputs.

One `Context` is handed to every planner, and lasts through all the rounds of a launch. It remembers
the digests of files, the pinned Hub revisions and the sections planned so far, so that every round
sees the same inputs.
"""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from trunkline.base import steering
from trunkline.base.folders import WORK
from trunkline.inputs.code import CodeFiles
from trunkline.inputs.files import Digests
from trunkline.inputs.hub import Pins
from trunkline.inputs.known import Known, key_of
from trunkline.inputs.models import Models
from trunkline.plan.section import Section
from trunkline.spec.base import digest
from trunkline.spec.options import StudyOptions
from trunkline.store.store import Store

LOCK_FILE = Path("trunkline.lock")
T = TypeVar("T")


class Context:
    """The state of planning one study. It lasts through all the rounds of a launch."""

    def __init__(self, study: StudyOptions, origin: str, replan: bool = False) -> None:
        self.study = study
        # How a message names the study's file.
        self.origin = origin
        # That file alone. What belongs to a study outlasts any edit of it, and any `--config`.
        self.study_file = origin.removesuffix(" with --config")
        # Whether a budget chooses its runs anew.
        self.replan = replan
        self.store = Store(study.store_path)
        self.pins = Pins(LOCK_FILE)
        self.digests = Digests(WORK / "digests.json")
        # The name of the study's root in the store. It lasts through any edit of the file.
        self.root = digest([str(Path.cwd()), self.study_file, study.results])
        self.known = Known(self.store, self.root)
        self.code_files = CodeFiles(self.digests, self.known)
        self.models = Models(self.pins, self.digests, self.known)
        # The latest plan of each section, for those that are planned after it.
        self.parts: dict[str, Section] = {}
        # Gives a stage's name in the plan and its section, and plans that first if it has to.
        self.stage: Callable[[str, str], tuple[str, Section]]
        self._made: dict[Hashable, Any] = {}

    def place(self, keys: str) -> str:
        """Name these keys of the study as a message does, after the study's file."""
        return f"{self.origin}: {keys}"

    def inherited(self, pattern_for: Callable[[str], str]) -> dict[str, str]:
        """Read the shell's variables that go into identities, by one of `steering`'s patterns."""
        device = self.study.device
        key = key_of("variables", pattern_for.__name__, device)
        what = "the variables that steer kernels and allocators"
        return self.known.value(key, steering.inherited(pattern_for(device)), what)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Call `make` the first time that `key` is asked for, and keep what it returns.

        A user's file that changes between two rounds then cannot split a sweep.
        """
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]
