"""Results that no longer follow from the study. They stay, marked, until new ones replace them.

Snakemake deletes a job's outputs before it starts. So each outdated file has a copy under
`.work/outdated/`, from which it comes back if the job fails. Those copies are also the list of what
has to be made again.
"""

import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from trunkline.base.errors import warn
from trunkline.base.folders import RESULTS, WORK
from trunkline.launch.outputs import SUMMARY_PAGE
from trunkline.store.entries import file_digest

COPIES = WORK / "outdated"
EDITED = RESULTS / "edited"
NOTICE = RESULTS / "OUTDATED.md"
WORDS = (
    "OUTDATED: the study, its runs or its tables have changed since this was made, and the "
    "workflow has not yet replaced it."
)
# The time of a file that this launch has not replaced. Snakemake ignores zero.
LONG_AGO = 1


def _copy_of(path: Path) -> Path:
    return COPIES / path.relative_to(RESULTS)


def listed() -> list[Path]:
    return sorted(RESULTS / c.relative_to(COPIES) for c in COPIES.rglob("*") if c.is_file())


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
    path.write_text(text, encoding="utf-8")


def _write_notice() -> None:
    paths = listed()
    if not paths:
        NOTICE.unlink(missing_ok=True)
        return
    lines = [f"- {path.relative_to(RESULTS)}" for path in paths]
    NOTICE.write_text("\n".join([f"{WORDS} That holds for these files:", "", *lines, ""]))


def keep_edits(paths: Iterable[Path]) -> None:
    """Copy files that were edited to where nothing replaces them, and say so."""
    for path in paths:
        EDITED.mkdir(exist_ok=True)
        copy = EDITED / f"{path.stem}-{file_digest(path)[:8]}{path.suffix}"
        shutil.copyfile(path, copy)
        warn(f"{path} was edited, and is made again from the store. Your version is in {copy}.")


def mark(paths: Iterable[Path]) -> None:
    """Mark these files as outdated, beside any that already are."""
    for path in {*paths, *listed()}:
        if path.is_file():
            _add_banner(path)
            _copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, _copy_of(path))
            os.utime(path, (LONG_AGO, LONG_AGO))
    _write_notice()


def settle() -> None:
    """Unmark what has been replaced, and bring back what a failed job has deleted."""
    for path in listed():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_copy_of(path), path)
            os.utime(path, (LONG_AGO, LONG_AGO))
        elif path.stat().st_mtime != LONG_AGO:
            _copy_of(path).unlink()
    _write_notice()


def remove_superseded(wanted: Collection[Path], among: Collection[Path]) -> None:
    """Remove those marked files that the study no longer has, once all that it has is current."""
    marked = [path for path in listed() if path in among]
    if any(path in marked or not path.exists() for path in wanted):
        return
    for path in marked:
        path.unlink()
        _copy_of(path).unlink()
    _write_notice()
