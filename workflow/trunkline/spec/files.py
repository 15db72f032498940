"""The user's files that a job names: data, tokens, models and code, each known by its content.

A recipe holds only digests. A job also gets these descriptions, which say where each file lies and
how it was at planning, so that it can refuse one that has changed.
"""

from pathlib import Path
from typing import Literal

from trunkline.base.textfile import COMPRESSED
from trunkline.spec.base import Spec

Format = Literal["text", "jsonl", "parquet", "python", "python-code", "python-prose"]
# For estimates only.
COMPRESSION = 3
# In a model's folder, the files that identify the model, and those that identify its tokenizer.
WEIGHTS = ("config.json", "model*.safetensors", "model.safetensors.index.json")
TOKENIZER = (
    *("tokenizer*", "*.model", "vocab*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*"),
)
GENERATION_CONFIG = "generation_config.json"
MODEL_FILES = (*WEIGHTS, *TOKENIZER, GENERATION_CONFIG)


def model_files(folder: Path | None) -> list[Path]:
    return [path for name in MODEL_FILES for path in (folder.glob(name) if folder else ())]


class KnownFile(Spec):
    path: Path
    sha256: str
    # While this stays the same, so does the content.
    stamp: list[int]


class SourceFile(KnownFile):
    format: Format
    size: int

    @property
    def packed(self) -> bool:
        return self.format == "parquet" or self.path.suffix.lower() in COMPRESSED

    @property
    def text_bytes(self) -> int:
        """A rough size of its text, once it is unpacked."""
        return self.size * (COMPRESSION if self.packed else 1)


class TokenFile(KnownFile):
    """`count` tokens, from byte `offset` of a user's file."""

    dtype: str
    offset: int
    count: int


class Folder(Spec):
    """A user's model or tokenizer."""

    path: Path
    files: list[SourceFile]


class PlannedFile(KnownFile):
    """One of the files of a user's code. Its path has no links."""

    # Its name in the snapshot, and whether it is there. A large file is read where it lies.
    name: str
    copied: bool


class Snapshot(Spec):
    """A user's code as it was at planning, and what the job's watch has to know of the study."""

    path: Path
    files: list[PlannedFile]
    # The working directory, and the other folders whose files are at the top of the snapshot.
    roots: list[Path]
    # How a message names the keys that hold `sources` and `ignored`, and what those list.
    place: str
    sources: list[str]
    ignored: list[str]
    # The versions of the libraries that count, and the folders of those that are editable.
    libraries: dict[str, str]
    editable: list[Path] = []
    python: Path | None = None

    @property
    def directory(self) -> Path:
        return self.roots[0]

    @property
    def in_place(self) -> list[PlannedFile]:
        return [file for file in self.files if not file.copied]


class Outside(Spec):
    """What stays out of the identity of an outside command."""

    snapshot: Snapshot
    timeout_seconds: float
    hang_seconds: float


class TaskFolders(Spec):
    """Where tasks of lm-evaluation-harness are defined, so that it need not index all its own."""

    # Within the harness's own folder of tasks.
    built_in: list[str]
    # The user's, in their snapshot.
    own: Path | None
