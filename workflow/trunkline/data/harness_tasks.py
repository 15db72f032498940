"""Loading tasks of lm-evaluation-harness, with their datasets kept in the store.

A task calls `datasets.load_dataset` as it is built, and has no other way to be given a commit or a
copy. So that call is replaced: once to fetch each dataset at its pinned commit and store it, and
from then on to read what was stored. A compute node then needs no network.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from trunkline.base.errors import InputError, TrunklineError, first_line, optional
from trunkline.inputs.hub import hub_failure
from trunkline.spec.base import digest
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import TaskFolders
from trunkline.spec.recipes import HarnessTasks
from trunkline.store.provenance import check_versions, versions


def _place_of(folder: Path, path: str, name: str | None, options: dict[str, Any]) -> str:
    return str(folder / f"dataset-{digest([path, name, repr(options)])[:16]}")


@contextmanager
def _manager(
    tasks: HarnessTasks, folders: TaskFolders | None, load: Callable[..., Any], place: str
) -> Iterator[Any]:
    """Yield a manager of just these tasks, which get their datasets from `load`."""
    assert folders
    module, datasets = (
        optional("lm_eval.tasks", "harness", place),
        optional("datasets", "data", place),
    )
    check_versions({"lm-eval": tasks.version}, versions(["lm-eval"]), place)
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    root = Path(module.__file__ or "").parent
    paths = [*(root / name for name in folders.built_in), *filter(None, [folders.own])]
    try:
        with mock.patch.object(datasets, "load_dataset", load):
            yield module.TaskManager(include_path=paths, include_defaults=False)
    except (TrunklineError, MemoryError, RuntimeError):
        raise
    except Exception as error:  # A task's templates and functions can raise whatever they like.
        raise InputError(f"{place}.harness: {type(error).__name__}: {first_line(error)}") from None


def store_datasets(job: DataJob, folder: Path) -> int:
    """Build a job's tasks, which checks them, and save their datasets. Return their items."""
    tasks, fetch = job.recipe.corpus, optional("datasets", "data", job.place).load_dataset
    assert isinstance(tasks, HarnessTasks)

    def load(path: str, name: str | None = None, **options: Any) -> Any:
        pinned = {"revision": tasks.datasets[path]} if path in tasks.datasets else {}
        try:
            dataset = fetch(path, name, **pinned | options)
        except Exception as error:  # The client's network errors share no class.
            if not pinned:
                raise
            raise hub_failure(error, f"fetch {path}", job.place) from None
        if not Path(_place_of(folder, path, name, options)).exists():
            dataset.save_to_disk(_place_of(folder, path, name, options))
        return dataset

    with _manager(tasks, job.task_folders, load, job.place) as manager:
        return sum(len(task.eval_docs) for task in manager.load(tasks.tasks)["tasks"].values())


@contextmanager
def stored_tasks(
    tasks: HarnessTasks, folders: TaskFolders | None, shard: Path, place: str
) -> Iterator[Any]:
    """Yield a manager whose tasks read the datasets that `store_datasets` has put into `shard`."""

    def load(path: str, name: str | None = None, **options: Any) -> Any:
        # In memory, so that nothing is cached beside it.
        saved = _place_of(shard, path, name, options)
        return optional("datasets", "data", place).load_from_disk(saved, keep_in_memory=True)

    with _manager(tasks, folders, load, place) as manager:
        yield manager
