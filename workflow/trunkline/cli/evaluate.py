"""`trunkline evaluate`: score one model on one file, outside any study.

The file's items are checked before torch is loaded. The model is a local folder if there is one of
that name, a stored run if the name is hexadecimal, and else a model on the Hub. The metrics are
those of a study's evaluations, and nothing is stored.
"""

import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from trunkline.base.errors import InputError, warn
from trunkline.base.folders import WORK, typed_path
from trunkline.cli.options import (
    AsJson,
    ConfigFiles,
    Overrides,
    chosen_study,
    only_match,
    print_json,
)
from trunkline.data.items import checked_items, file_rows
from trunkline.inputs.files import Digests, source_files
from trunkline.plan.data import refuse_tables
from trunkline.plan.evaluations import ITEMS, NO_TABLES, row_choice
from trunkline.spec.base import Device, Precision
from trunkline.spec.evaluations import Evaluation
from trunkline.spec.load import validate
from trunkline.store.store import Store

if TYPE_CHECKING:
    import torch

    from trunkline.evaluate.likelihood import TorchModel

PLACE = "evaluate"


def _field(default: str) -> Any:
    return typer.Option(metavar="NAME", help=f'The field to read in place of "{default}".')


def _items(spec: Evaluation) -> list[Any]:
    files = source_files(spec, PLACE, Digests(WORK / "digests.json"))
    refuse_tables(files, PLACE, NO_TABLES)
    fields = row_choice(spec)
    rows = file_rows(files, fields.text_field)
    return checked_items(ITEMS[spec.metric], rows, fields, ", ".join(spec.files or ()))


def _stored(
    name: str, store: Store, device: "torch.device", precision: Precision | None
) -> "TorchModel":
    from trunkline.evaluate.stored_run import StoredRun

    identity = only_match(name, store.identities())
    if not identity:
        raise InputError(f'no run "{name}" in {store.root}. `trunkline plan --runs` lists them.')
    model = StoredRun(store, store.read(identity), device, PLACE).scorable()
    if model.tokenizer is None:
        raise InputError(f"{name} read token files, so only its study knows its tokenizer")
    return replace(model, precision=precision or model.precision)


def _from_transformers(name: str, device: "torch.device", precision: Precision) -> "TorchModel":
    from trunkline.evaluate.codings import transformers_coding
    from trunkline.evaluate.transformers_model import as_scorable, load_model, load_tokenizer

    coding = transformers_coding(load_tokenizer(name, PLACE), name)
    return as_scorable(load_model(name, device, precision, PLACE), coding, None, precision, name)


def _print_scores(found: dict[str, Any]) -> None:
    for name, value in found["metrics"].items():
        print(f"{name:14}{'not finite' if value is None else format(value, '.6f')}")
    for name in ("items", "tokens", "bytes", "cut"):
        if name in found:
            print(f"{name:14}{found[name]:,}")
    if "chance" in found:
        print(f"{'chance':14}{found['chance']:.6f}")


def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A stored run's ID, a folder or a Hub name.")
    ],
    file: Annotated[str, typer.Argument(metavar="FILE", help="Text, JSONL or parquet.")],
    metric: Annotated[
        Literal["text", "multiple_choice"], typer.Option(help="How the items are scored.")
    ] = "text",
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many items.")] = None,
    context: Annotated[
        int | None, typer.Option(min=1, help="Read fewer tokens at once than the model can.")
    ] = None,
    device: Annotated[
        Device | None, typer.Option(help="By default a GPU, if there is one.")
    ] = None,
    precision: Annotated[
        Precision | None, typer.Option(help="By default a stored run's own, and else fp32.")
    ] = None,
    text_field: Annotated[str | None, _field("text")] = None,
    context_field: Annotated[str | None, _field("context")] = None,
    choices_field: Annotated[str | None, _field("choices")] = None,
    answer_field: Annotated[str | None, _field("answer")] = None,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Score a stored run or any Transformers model on a file. Nothing is stored."""
    keys = {"files": file, "metric": metric, "limit": limit, "text_field": text_field}
    keys |= {"context_field": context_field, "choices_field": choices_field}
    keys |= {"answer_field": answer_field}
    given = {key: value for key, value in keys.items() if value is not None}
    items = _items(validate(Evaluation, given, PLACE))

    import torch

    from trunkline.evaluate.metrics import METRICS
    from trunkline.train.device import keep_freed_memory, open_device

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    opened = open_device(device, torch.get_num_threads(), PLACE)
    keep_freed_memory()
    folder = typed_path(model)
    if folder.is_dir():
        scorable = _from_transformers(os.fspath(folder), opened, precision or "fp32")
    elif re.fullmatch(r"[0-9a-fA-F]+", model):
        store = Store(chosen_study(configfile, config)[0].store_path)
        scorable = _stored(model, store, opened, precision)
    else:
        scorable = _from_transformers(model, opened, precision or "fp32")
    scorable = replace(scorable, context=min(context or scorable.context, scorable.context))
    try:
        scores = METRICS[metric](replace(scorable, reports=False), items, file)
    except torch.OutOfMemoryError:
        raise InputError(
            f"{model} does not fit the GPU's memory. Try --precision bf16, or a shorter --context."
        ) from None
    if scores.facts.get("lossy"):
        warn(f"the tokenizer loses text in {scores.facts['lossy']:,} item(s), which flatters it")
    found = scores.result() | {"items": len(items)}
    if as_json:
        print_json(found | {"log_likelihoods": scores.log_likelihoods})
    else:
        _print_scores(found)
