"""Checking a bundle, and writing it."""

import io
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.base.written import replacing
from trunkline.bundle.contents import Contents, Files
from trunkline.studies.planner import LOCAL_STUDY, Plan, make_plan, read_study

MOST_SHOWN = 5
NO_TIME = (1980, 1, 1, 0, 0, 0)


def _stored(plan: Plan) -> dict[str, bool]:
    """Each run that the store has, with whether it is scored too."""
    return {
        run.identity: not (run.scoring.jobs or run.scoring.lacking)
        for run in plan.runs
        if run.cached
    }


def _try_out(archive: bytes, plan: Plan) -> None:
    """Refuse a bundle in which the study would not find all the runs that it finds here."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        zipfile.ZipFile(io.BytesIO(archive)).extractall()
        try:
            there = _stored(make_plan(*read_study([], {})))
        except InputError as error:
            cause = str(error).replace(folder, "the bundle")
            raise InputError(f"{plan.origin}: its bundle could not be redrawn: {cause}") from None
    lost = {identity for identity, _ in _stored(plan).items() - there.items()}
    if lost:
        label = next(run.job.label for run in plan.runs if run.identity in lost)
        raise InputError(
            f"{plan.origin}: a bundle would not find {len(lost):,} run(s), such as {label}. Their "
            "identity holds a file outside the project, which cannot be packed."
        )


def _zipped(files: Files) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(files.items()):
            member = zipfile.ZipInfo(name, NO_TIME)
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED, 9)
    return buffer.getvalue()


def write_bundle(plan: Plan, content: dict[str, Any], path: Path, as_is: bool) -> list[str]:
    """Write the bundle of a study whose files say `content`, and return the names in it."""
    plan.refuse_stale()
    if not _stored(plan):
        raise InputError(f"{plan.origin}: no run has finished yet, so there is nothing to pack")
    contents = Contents(plan, content, as_is)
    files = contents.files()
    leaks = [*dict.fromkeys(contents.privacy.leaks(files, str(LOCAL_STUDY)))]
    if leaks and not as_is:
        listed = "".join(f"  {leak}\n" for leak in leaks[:MOST_SHOWN])
        raise InputError(
            f"{plan.origin}: nothing was written, since the bundle would give this away:\n{listed}"
            "It cannot be taken out without changing an identity or a file of yours. If the "
            "bundle's readers may see it, add --as-is."
        )
    archive = _zipped(files)
    _try_out(archive, plan)
    with replacing(path) as scratch:
        scratch.write_bytes(archive)
    return sorted(files)
