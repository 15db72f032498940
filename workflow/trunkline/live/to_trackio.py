"""A run in a Trackio project. Trackio is imported late, since its import fixes its folder."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from trunkline.live.following import Followed
from trunkline.live.points import Point


def _waiting_steps(run: Followed) -> Iterator[int]:
    """Yield the steps of a run that are still in Trackio's inbox.

    On a network file system, points wait there until a dashboard takes them.
    """
    from trackio import fragments

    for path in fragments.local_inbox_dir().rglob("*.jsonl"):
        with suppress(FileNotFoundError):
            content = path.read_bytes()
            # A name ends in its run's identity. Most fragments are of other runs.
            if run.name[-8:].encode() in content:
                records = fragments.parse_fragment_bytes(content)
                own = (r for r in records if (r["project"], r["run"]) == (run.trackio, run.name))
                yield from (record.get("step") or 0 for record in own)


class TrackioRun:
    def __init__(self, run: Followed) -> None:
        import trackio
        from trackio.sqlite_storage import SQLiteStorage

        waiting = max(_waiting_steps(run), default=-1)
        stored = SQLiteStorage.get_max_step_for_run(run.trackio, run.name)
        self.shown = max(waiting, -1 if stored is None else stored)
        self._run = trackio.init(
            run.trackio,
            name=run.name,
            config=run.config,
            resume="allow",
            embed=False,
            auto_log_gpu=False,
            auto_log_cpu=False,
            capture_console=False,
        )

    def add(self, new: Sequence[Point]) -> None:
        for step, values in new:
            self._run.log(values, step=step)

    def close(self) -> None:
        self._run.finish()


def remove_runs(project: str, ends: tuple[str, ...]) -> None:
    """Remove a project's runs whose names end so, with their points that still wait."""
    from trackio import fragments
    from trackio.sqlite_storage import SQLiteStorage

    fragments.import_inbox_dir()
    for name in SQLiteStorage.get_runs(project):
        if name.endswith(ends):
            SQLiteStorage.delete_run(project, name)
