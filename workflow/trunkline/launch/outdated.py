"""Results that no longer follow from the study. They stay, marked, until new ones replace them.

Snakemake deletes a job's outputs before it starts. So each outdated file has a copy under
`.work/outdated/`, from which it comes back if the job fails. Those copies are also the list of what
has to be made again. A file that we never wrote is not touched.
"""

import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from trunkline.base.errors import warn
from trunkline.base.folders import OWN
from trunkline.base.written import (
    forget_written,
    is_as_written,
    is_noted,
    keep_copy,
    note_written,
    write_text,
)
from trunkline.launch.outputs import SUMMARY_PAGE

NOTICE = "OUTDATED.md"
WORDS = (
    "OUTDATED: the study, its runs or its tables have changed since this was made, and the "
    "workflow has not yet replaced it."
)
# The time of a file that this launch has not replaced. Snakemake ignores zero.
LONG_AGO = 1


def _add_banner(path: Path) -> None:
    if path.name not in ("summary.md", SUMMARY_PAGE):
        return
    text = path.read_text(encoding="utf-8")
    if WORDS in text:
        return
    if path.name == SUMMARY_PAGE:
        text = text.replace("<h1", f"<p><strong>{WORDS}</strong></p>\n<h1", 1)
    else:
        text = f"**{WORDS}**\n\n{text}"
    write_text(path, text)


class Outdated:
    """The outdated files under one study's folder of results."""

    def __init__(self, root: Path) -> None:
        self.root, self.notice = root, root / NOTICE
        self._copies = root / OWN / "outdated"

    def _copy_of(self, path: Path) -> Path:
        return self._copies / path.relative_to(self.root)

    def listed(self) -> list[Path]:
        copies = (copy for copy in self._copies.rglob("*") if copy.is_file())
        return sorted(self.root / copy.relative_to(self._copies) for copy in copies)

    def _write_notice(self) -> None:
        paths = self.listed()
        if self.notice.exists() and not self.notice.read_bytes().startswith(WORDS.encode()):
            return
        if not paths:
            self.notice.unlink(missing_ok=True)
            return
        lines = [f"- {path.relative_to(self.root)}" for path in paths]
        self.notice.write_text("\n".join([f"{WORDS} That holds for these files:", "", *lines, ""]))

    def keep_edits(self, paths: Iterable[Path]) -> None:
        """Copy those of these files that are not as we wrote them, so that they can be replaced."""
        for path in sorted({*paths, *self.listed()}):
            if path.is_file() and not is_as_written(path):
                why = "was edited" if is_noted(path) else "may have been edited"
                copy = keep_copy(path, self.root)
                warn(f"{path} {why}, and is made again from the store. Your version is in {copy}.")
                note_written(path)

    def mark(self, paths: Iterable[Path]) -> None:
        """Mark those of these files that are ours as outdated, beside any that already are."""
        for path in {*paths, *self.listed()}:
            if is_as_written(path):
                _add_banner(path)
                self._copy_of(path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self._copy_of(path))
                os.utime(path, (LONG_AGO, LONG_AGO))
        self._write_notice()

    def settle(self) -> None:
        """Unmark what has been replaced, and bring back what a failed job has deleted."""
        for path in self.listed():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._copy_of(path), path)
                os.utime(path, (LONG_AGO, LONG_AGO))
            elif path.stat().st_mtime != LONG_AGO:
                self._copy_of(path).unlink()
        self._write_notice()

    def remove_superseded(self, wanted: Collection[Path], among: Collection[Path]) -> None:
        """Remove marked files that the study no longer has, once all that it has is current."""
        marked = [path for path in self.listed() if path in among]
        if any(path in marked or not path.exists() for path in wanted):
            return
        for path in marked:
            if is_as_written(path):
                path.unlink()
            forget_written(path)
            self._copy_of(path).unlink()
        self._write_notice()
