"""Finding the logs among files and folders, and each one's format by its content.

`read_logs` is the way into this package. A file's first bytes tell TensorBoard's events, Trackio's
database, parquet and Excel. Text is tried as a printed log, as JSON and as a table. In a folder,
files that are no logs are skipped, and each run is named after its path.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError, warn
from trunkline.base.startup import without_collection
from trunkline.base.textfile import COMPRESSED, first_bytes, marked_encoding
from trunkline.importing import pasted, records, sheets
from trunkline.importing.foreign import from_records, from_text, read_foreign
from trunkline.importing.logs.damage import log_text
from trunkline.importing.logs.documents import document_runs
from trunkline.importing.logs.patterned import patterned_run
from trunkline.importing.logs.printed import PATTERN_HINT, printed_runs
from trunkline.importing.logs.runs import LoggedRun, NotALogError, Reading
from trunkline.importing.logs.scan import is_printed
from trunkline.importing.logs.tabular import table_runs
from trunkline.importing.logs.tensorboard import event_run, is_event_file
from trunkline.importing.logs.trackio import SQLITE, trackio_runs
from trunkline.inputs.log_files import log_files

# A file with such a name is known by its folder.
UNTELLING = re.compile(r"metrics|trainer_(state|log)|train_stats|main|log|train|stdout|output")
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
HEAD_LINES = 30


def _has_a_head(text: str) -> bool:
    """Say whether one of a text's first lines names a log's columns, as in a table."""
    for line in text[:10_000].split("\n")[:HEAD_LINES]:
        cells = [cell.strip(" \"'") for cell in re.split(r"[,;\t|]| {2,}", line)]
        cells = cells if len(cells) > 1 else line.split()
        is_named = any(re.fullmatch(r"(?i)[\w/. -]*(loss|step)\w*", cell) for cell in cells)
        if is_named and not re.search(r"[:=]\s*\S|(^|\s)\d", line):
            return True
    return False


def _json_runs(found: Any, name: str, origin: str, how: Reading) -> list[LoggedRun]:
    alone = found[0] if isinstance(found, list) and len(found) == 1 else None
    runs = document_runs(alone, name, origin, how)
    return runs or table_runs(from_records(records.listed(found, origin), origin), name, how)


def _text_runs(path: Path, name: str, how: Reading) -> list[LoggedRun]:
    """Read the runs in a printed log, a table or JSON."""
    origin, text = str(path), pasted.plain(log_text(path))
    if not text or text.isspace():
        raise NotALogError(f"{origin}: it is empty, so nothing was read")
    if how.patterns:
        return [patterned_run(text, how.patterns, name, origin)]
    runs = printed_runs(text, name, origin, how) if is_printed(text) else []
    if runs:
        return runs
    found = records.find_json(text, origin, growing=True)
    if found is not None:
        return _json_runs(found, name, origin, how)
    if _has_a_head(text):
        return table_runs(from_text(text, origin, growing=True), name, how)
    runs = printed_runs(text, name, origin, how)
    try:
        return runs or table_runs(from_text(text, origin, growing=True), name, how)
    except InputError:
        raise NotALogError(
            f"{origin}: this is no log or table that Trunkline knows, and nothing was read. "
            + PATTERN_HINT
        ) from None


def _file_runs(path: Path, start: bytes, name: str, how: Reading) -> list[LoggedRun]:
    if start.startswith(SQLITE):
        return trackio_runs(path, how)
    if start.startswith((sheets.PARQUET, sheets.ZIP)):
        return table_runs(read_foreign(path), name, how)
    if b"\0" in start[:64] and marked_encoding(start) != "utf-16":
        raise NotALogError(f"{path}: this is no text, and no log that Trunkline knows")
    return _text_runs(path, name, how)


def _name(path: Path, root: Path) -> str:
    """Name a run by its file's path from `root`, or by its folder if the name is generic."""
    bare = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    if not UNTELLING.fullmatch(bare.stem):
        return (bare.relative_to(root).parent / bare.stem).as_posix()
    return _folder_name(path.parent, root)


def _folder_name(folder: Path, root: Path) -> str:
    """Name the run in a folder. A checkpoint takes the name of the folder above it."""
    if CHECKPOINT.fullmatch(folder.resolve().name):
        if folder == root:
            return folder.resolve().parent.name
        folder = folder.parent
    return folder.resolve().name if folder == root else folder.relative_to(root).as_posix()


def _latest_states(paths: Sequence[Path]) -> Iterator[Path]:
    """Drop all but a run's latest `trainer_state.json`, as each holds the whole log so far."""
    states: dict[Path, tuple[float, Path]] = {}
    for path in paths:
        step = CHECKPOINT.fullmatch(path.parent.name)
        if path.name != "trainer_state.json":
            yield path
        elif step:
            folder = path.parents[1]
            states[folder] = max(states.get(folder, (-1, path)), (int(step[1]), path))
        else:
            states[path.parent] = (float("inf"), path)
    yield from (path for _, path in states.values())


def _folder_runs(root: Path, how: Reading) -> Iterator[tuple[Path, LoggedRun]]:
    """Yield each run under a folder, with its source. Unreadable files are left out."""
    events: dict[Path, list[Path]] = {}
    for path in _latest_states(log_files(root)):
        try:
            start = first_bytes(path)
            if is_event_file(start):
                events.setdefault(path.parent, []).append(path)
                continue
            runs = _file_runs(path, start, _name(path, root), how)
        except NotALogError:
            continue
        except InputError as error:
            warn(f"left out {error}")
            continue
        if any(
            r.loss_name or r.validation_names or r.has_a_reward or "last_step" in r.metrics
            for r in runs
        ):
            yield from ((path, run) for run in runs)
    for folder, paths in sorted(events.items()):
        yield folder, event_run(paths, _folder_name(folder, root))


def _named_file_runs(path: Path, how: Reading) -> list[LoggedRun]:
    start = first_bytes(path)
    if is_event_file(start):
        return [event_run([path], _folder_name(path.parent, path.parent))]
    return _file_runs(path, start, _name(path, path.parent), how)


def _runs(path: Path, how: Reading) -> list[tuple[Path, LoggedRun]]:
    """List each run that has numbers in a file or a folder, with its source."""
    if path.is_dir():
        found = list(_folder_runs(path, how))
    else:
        found = [(path, run) for run in _named_file_runs(path, how)]
    for _, run in found:
        run.metrics = {name: own for name, own in run.metrics.items() if not how.ignores(name)}
    found = [(source, run) for source, run in found if run.metrics]
    if not found:
        raise InputError(f"{path}: it holds no logged numbers")
    return found


@without_collection()
def read_logs(paths: Iterable[Path], how: Reading | None = None) -> list[LoggedRun]:
    """Read the runs in these files and folders, and give each a name of its own."""
    found = [item for path in dict.fromkeys(paths) for item in _runs(path, how or Reading())]
    namesakes = Counter(run.name for _, run in found)
    given: Counter[str] = Counter()
    runs: dict[str, LoggedRun] = {}
    for source, run in found:
        # TensorBoard exports each tag of a run into a file of its own.
        is_export = "-tag-" in source.name
        twin = runs.get(run.name)
        if twin and is_export and twin.metrics.keys().isdisjoint(run.metrics):
            twin.metrics |= run.metrics
            continue
        name = run.name
        if namesakes[name] > 1 and (twin or not is_export):
            name = f"{name} ({source})"
        given[name] += 1
        if given[name] > 1:
            name = f"{name} #{given[name]}"
        # A file's name may hold bytes that are no characters.
        run.name = name.encode(errors="replace").decode()
        runs[run.name] = run
    return list(runs.values())
