"""Planning an evaluation by lm-evaluation-harness: what identifies its tasks, and their metrics.

The harness takes seconds to index its tasks, so a child process describes them once, as
`python -m trunkline.plan.harness FOLDER TASK...`, and the answer is kept. Their datasets on the Hub
are then pinned to commits, and local files are known by their content.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.base.errors import AbsentError, InputError, TrunklineError
from trunkline.base.folders import WORK, typed_path
from trunkline.base.processes import module_command
from trunkline.inputs.code import Code
from trunkline.inputs.files import described, expand, folder_files
from trunkline.inputs.known import key_of
from trunkline.plan.context import Context
from trunkline.plan.functions import snapshot_of
from trunkline.plan.optimizers import known_version
from trunkline.spec.base import digest, leaves, unknown_key
from trunkline.spec.evaluations import Evaluation
from trunkline.spec.files import SourceFile, TaskFolders
from trunkline.spec.recipes import HarnessTasks
from trunkline.store.entries import parsed, write_json

# The names under which `datasets` reads local files.
BUILDERS = ("json", "csv", "parquet", "text", "arrow")
Config = Mapping[str, Any]


class Description(NamedTuple):
    # The names of the tasks' datasets, and the names and patterns of their local files.
    datasets: list[str]
    files: list[str]
    # Whether more is better, for each metric under the name that it has in our tables.
    metrics: dict[str, bool | None]
    # The folders among the harness's own tasks that define them.
    folders: list[str]


def metric_name(task: str, metric: str, filter_name: str, is_alone: bool) -> str:
    """Name a metric as `acc`, or among several tasks and filters as `gsm8k/exact_match,strict`."""
    name = metric if filter_name == "none" else f"{metric},{filter_name}"
    return name if is_alone else f"{task}/{name}"


class _Walk:
    """The configs of some tasks and groups, and of all that those hold."""

    def __init__(self, index: Mapping[str, Any]) -> None:
        self.index = index
        self.tasks: dict[str, Config] = {}
        self.groups: dict[str, Config] = {}
        self.files: set[Path] = set()

    def add(self, item: str | Config, shared: Config) -> None:
        own = {"task": item} if isinstance(item, str) else dict(item)
        name = own.pop("group") if "group" in own else own.pop("task")
        entry = self.index.get(name)
        if entry and entry.kind.name == "TAG":
            for member in sorted(entry.tags):
                self.add(member, {**shared, **own})
            return
        if not (entry or own):
            raise InputError(unknown_key(name, self.index).replace("key", "task")[:300])
        self.files |= {entry.yaml_path} if entry and entry.yaml_path else set()
        config = {**(entry.cfg if entry else {}), **shared, **own}
        members = config.pop("task", None)
        if not isinstance(members, list):
            self.tasks[name] = config
            return
        self.groups[name] = dict(config)
        for key in ("group", "aggregate_metric_list"):
            config.pop(key, None)
        for member in members:
            self.add(member, config)

    def metrics(self) -> Iterator[tuple[str, bool | None]]:
        from lm_eval.api.registry import DEFAULT_METRIC_REGISTRY, is_higher_better

        of_tasks, directions = [], {}
        is_alone = len(self.tasks) + len(self.groups) == 1
        for task, config in self.tasks.items():
            usual = DEFAULT_METRIC_REGISTRY[config.get("output_type", "generate_until")]
            for each in config.get("metric_list") or [{"metric": name} for name in usual]:
                metric, higher = (
                    str(each["metric"]).rpartition(".")[2],
                    each.get("higher_is_better"),
                )
                directions[metric] = is_higher_better(metric) if higher is None else higher
                for kept in config.get("filter_list") or [{"name": "none"}]:
                    name = metric_name(task, metric, kept["name"], is_alone)
                    of_tasks.append((name, directions[metric]))
        for group, config in self.groups.items():
            for each in config.get("aggregate_metric_list") or ():
                kept = each.get("filter_list") or "none"
                for name in [kept] if isinstance(kept, str) else kept:
                    metric = each["metric"]
                    yield metric_name(group, metric, name, False), directions.get(metric)
        yield from of_tasks


def _local_files(config: Config) -> list[str]:
    given = (config.get("dataset_kwargs") or {}).get("data_files") or []
    splits = leaves(given).values() if isinstance(given, Mapping) else [given]
    return [name for each in splits for name in ([each] if isinstance(each, str) else each)]


def describe(include_path: str, names: list[str]) -> Description:
    import lm_eval.tasks

    def walked(with_defaults: bool) -> _Walk:
        options = {"include_path": include_path or None, "include_defaults": with_defaults}
        walk = _Walk(lm_eval.tasks.TaskManager(**options).task_index)
        for name in names:
            walk.add(name, {})
        return walk

    try:
        walk = walked(with_defaults=False)
    except InputError:
        walk = walked(with_defaults=True)
    datasets, files = set(), set()
    for name, config in walk.tasks.items():
        path = config.get("dataset_path")
        own = _local_files(config) if path in BUILDERS else []
        is_pinned = path and not config.get("custom_dataset") and (own or path not in BUILDERS)
        if not is_pinned or any(re.match(r"\w+://", file) for file in own):
            raise InputError(f'"{name}" loads its data in a way that cannot be pinned')
        datasets |= set() if own else {str(path)}
        files.update(own)
    root = Path(lm_eval.tasks.__file__).parent
    folders = {path.relative_to(root).parts[0] for path in walk.files if path.is_relative_to(root)}
    return Description(sorted(datasets), sorted(files), dict(walk.metrics()), sorted(folders))


def _described(tasks: list[str], own: Path | None, key: str, place: str) -> Description:
    path = WORK / "harness" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        return parsed(Description, path.read_bytes())
    command = module_command(__name__, own or "", *tasks)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"{place}.harness: {(done.stderr.strip() or 'failed').splitlines()[-1]}")
    found = parsed(Description, done.stdout.splitlines()[-1].encode())
    with suppress(TrunklineError):
        write_json(path, found)
    return found


class PlannedTasks(NamedTuple):
    corpus: HarnessTasks
    metrics: dict[str, bool | None]
    # These are empty where a note in the store has stood in for the tasks' files.
    files: list[SourceFile]
    folders: TaskFolders | None
    # The user's task files, if any of them is a program.
    code: Code | None


def _own_tasks(context: Context, spec: Evaluation, place: str) -> tuple[Code, Path | None]:
    """Read the user's task files, and find their folder in a snapshot of them."""
    code = Code(context.code_files)
    if not spec.include_path:
        return code, None
    folder = typed_path(spec.include_path).resolve()
    if not folder.is_dir():
        raise AbsentError(f'{place}.include_path: "{spec.include_path}" is no folder')
    paths = sorted(p for p in folder.rglob("*") if p.suffix in ("", ".yaml", ".yml", ".py"))
    for path in filter(Path.is_file, paths):
        code.add_file(path, folder.parent, path.parent)
    for path in expand(spec.sources or [], f"{place}.sources", empty=True):
        code.add_file(path, Path.cwd())
    if not code.files:
        raise AbsentError(f'{place}.include_path: "{spec.include_path}" has no task')
    return code, snapshot_of([code], place, [], []).path / folder.name


def planned_tasks(context: Context, spec: Evaluation, place: str) -> PlannedTasks:
    tasks, version = spec.harness or [], known_version(context, "lm-eval", "harness", place)

    def find() -> tuple[list[Any], tuple[list[SourceFile], TaskFolders, Code]]:
        if context.known.lacking.get(key_of("version", "lm-eval")):
            raise AbsentError(f"{place}: this needs lm-eval {version}")
        code, own = _own_tasks(context, spec, place)
        defined = code.identity(sorted(code.libraries.items()), our_python=False)
        found = _described(tasks, own, digest([version, tasks, defined]), place)
        read = {n: expand([n], f"{place}.harness") for n in found.files}
        files = {n: [described(p, "text", context.digests) for p in read[n]] for n in read}
        folders = [name for name in found.datasets if Path(name).is_dir()]
        files |= {name: folder_files(Path(name).absolute(), context.digests) for name in folders}
        content = {name: [file.sha256 for file in each] for name, each in files.items()}
        on_the_hub = [name for name in found.datasets if name not in folders]
        listed = [file for each in files.values() for file in each]
        where = listed, TaskFolders(built_in=found.folders, own=own), code
        return [digest([defined, content]), on_the_hub, found.metrics], where

    key = key_of("harness", tasks, spec.include_path and Path(spec.include_path).name)
    fact, where = context.known.of_files(key, find)
    sha256, on_the_hub, metrics = fact
    pins = {name: context.pins.pin(name, None, place, dataset=True).revision for name in on_the_hub}
    corpus = HarnessTasks(tasks=tasks, version=version, sha256=sha256, datasets=pins)
    files, folders, code = where or ([], None, None)
    has_programs = code and any(name.endswith(".py") for name in code.files)
    return PlannedTasks(corpus, metrics, files, folders, code if has_programs else None)


if __name__ == "__main__":
    try:
        print(json.dumps(describe(sys.argv[1], sys.argv[2:])))
    except InputError as _error:
        sys.exit(str(_error))
