"""Taking forgotten runs off the dashboards, which would otherwise go on showing the old curves."""

import importlib.util
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trunkline.base.errors import warn
from trunkline.live.to_trackio import remove_runs


def remove_curves(
    identities: Iterable[str], folders: Iterable[Path], projects: Iterable[str]
) -> None:
    """Remove runs from these folders of TensorBoard's and projects of Trackio's."""
    ends = tuple(f" {identity[:8]}" for identity in identities)
    for run in (run for folder in folders for run in folder.glob("*") if run.name.endswith(ends)):
        try:
            for events in run.glob("events.out.tfevents.*"):
                events.unlink()
        except OSError as error:
            warn(f"{run} goes on showing the old curve: {error.strerror}")
        with suppress(OSError):
            run.rmdir()
    for project in projects if importlib.util.find_spec("trackio") else ():
        remove_runs(project, ends)
