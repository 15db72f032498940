"""Finding the logs among files and folders, and each one's format by its content."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trunkline.base.errors import InputError, warn
from trunkline.base.startup import without_collection
from trunkline.base.textfile import COMPRESSED, WIDE_MARKS, first_bytes, read_text
from trunkline.inputs.log_files import log_files
from trunkline.tables import pasted, records, sheets
from trunkline.tables.foreign import from_records, from_text, read_foreign
from trunkline.tables.logs.documents import document_runs
from trunkline.tables.logs.printed import printed_run
from trunkline.tables.logs.runs import LoggedRun, NotALogError
from trunkline.tables.logs.tabular import table_runs
from trunkline.tables.logs.tensorboard import event_run, is_event_file
from trunkline.tables.logs.trackio import SQLITE, trackio_runs

# A file with such a name is known by its folder.
UNTELLING = re.compile(r"metrics|trainer_(state|log)|train_stats|main|log|train|stdout|output")
CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def _text_runs(path: Path, name: str) -> list[LoggedRun]:
    origin, text = str(path), pasted.plain(read_text(path, log=True))
    if run := printed_run(text, name, origin):
        return [run]
    if (found := records.find_json(text, origin, growing=True)) is None:
        try:
            table = from_text(text, origin, growing=True)
        except InputError:
            if re.search(r"(?i)loss|step", text[:10_000]):
                raise
            raise NotALogError(f"{origin}: this is no log or table that Trunkline knows") from None
        del text
        return table_runs(table, name)
    del text
    alone = found[0] if isinstance(found, list) and len(found) == 1 else None
    if runs := document_runs(alone, name, origin):
        return runs
    table = from_records(records.listed(found, origin), origin)
    del alone, found
    return table_runs(table, name)


def _file_runs(path: Path, start: bytes, name: str) -> list[LoggedRun]:
    if start.startswith(SQLITE):
        return trackio_runs(path)
    if start.startswith((sheets.PARQUET, sheets.ZIP)):
        return table_runs(read_foreign(path), name)
    if b"\0" in start[:64] and not start.startswith(WIDE_MARKS):
        raise NotALogError(f"{path}: this is no text, and no log that Trunkline knows")
    return _text_runs(path, name)


def _name(path: Path, root: Path) -> str:
    """Its path from the folder that was named, less what says nothing."""
    bare = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    if not UNTELLING.fullmatch(bare.stem):
        return (bare.relative_to(root).parent / bare.stem).as_posix()
    return _folder_name(path.parent, root)


def _folder_name(folder: Path, root: Path) -> str:
    if CHECKPOINT.fullmatch(folder.resolve().name):
        folder, root = (folder.resolve().parent,) * 2 if folder == root else (folder.parent, root)
    return folder.resolve().name if folder == root else folder.relative_to(root).as_posix()


def _latest_states(paths: Sequence[Path]) -> Iterator[Path]:
    """Each of a Trainer's checkpoints holds the whole log so far, so one of them is enough."""
    states: dict[Path, tuple[float, Path]] = {}
    for path in paths:
        if path.name != "trainer_state.json":
            yield path
        elif step := CHECKPOINT.fullmatch(path.parent.name):
            folder = path.parents[1]
            states[folder] = max(states.get(folder, (-1, path)), (int(step[1]), path))
        else:
            states[path.parent] = (float("inf"), path)
    yield from (path for _, path in states.values())


def _folder_runs(root: Path) -> Iterator[tuple[Path, LoggedRun]]:
    events = []
    for path in _latest_states(log_files(root)):
        try:
            if is_event_file(start := first_bytes(path)):
                events.append(path)
                continue
            runs = _file_runs(path, start, _name(path, root))
        except NotALogError:
            continue
        except InputError as error:
            warn(f"left out {error}")
            continue
        if any(r.loss_name or r.validation_names or "last_step" in r.metrics for r in runs):
            yield from ((path, run) for run in runs)
    for folder, own in itertools.groupby(
        sorted(events, key=lambda p: p.parent), lambda p: p.parent
    ):
        yield folder, event_run(list(own), _folder_name(folder, root))


def _runs(path: Path) -> list[tuple[Path, LoggedRun]]:
    if path.is_dir():
        found = list(_folder_runs(path))
    elif is_event_file(start := first_bytes(path)):
        found = [(path, event_run([path], _folder_name(path.parent, path.parent)))]
    else:
        found = [(path, run) for run in _file_runs(path, start, _name(path, path.parent))]
    if not (found := [(source, run) for source, run in found if run.metrics]):
        raise InputError(f"{path}: it holds no logged numbers")
    return found


@without_collection()
def read_logs(paths: Iterable[Path]) -> list[LoggedRun]:
    """No two of the runs have the same name."""
    found = [item for path in dict.fromkeys(paths) for item in _runs(path)]
    runs: dict[str, LoggedRun] = {}
    uses = Counter(run.name for _, run in found)
    for source, run in found:
        # TensorBoard exports each tag of a run into a file of its own.
        twin = runs.get(run.name)
        if twin and "-tag-" in source.name and not twin.metrics.keys() & run.metrics.keys():
            twin.metrics |= run.metrics
            continue
        if uses[run.name] > 1 and (twin or "-tag-" not in source.name):
            run.name = f"{run.name} ({source})"
        if (count := uses.get(key := f"\0{run.name}", 0) + 1) > 1:
            run.name += f" #{count}"
        uses[key] = count
        runs[run.name.encode(errors="replace").decode()] = run
    for name, run in runs.items():
        run.name = name
    return list(runs.values())
