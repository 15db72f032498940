"""`trunkline export`: write a stored run for Transformers. `train/export.py` does the work."""

from pathlib import Path
from typing import Annotated

import typer

from trunkline.base.errors import InputError
from trunkline.cli.options import (
    AsJson,
    ConfigFiles,
    Overrides,
    chosen_study,
    only_match,
    print_json,
)
from trunkline.cli.records import Identity
from trunkline.store.store import Store


def export(
    identity: Identity,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Of a LoRA run, write only the adapter, for peft.")
    ] = False,
    base: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A LoRA run's base model, if it has moved.")
    ] = None,
    one_document: Annotated[
        bool, typer.Option("--one-document", help="Leave out the model's document mask.")
    ] = False,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Write a sweep's run or a fine-tune as a model and tokenizer that Transformers loads."""
    store = Store(chosen_study(configfile, config)[0].store_path)
    found = only_match(identity, store.identities())
    if not found:
        raise InputError(
            f'no run "{identity}" in {store.root}. `trunkline plan --runs` lists them.'
        )
    from trunkline.train.export import export_run

    files = export_run(
        store, store.read(found), folder, adapter, base and base.absolute(), one_document
    )
    if as_json:
        print_json({"identity": found, "folder": str(folder), "files": files})
    else:
        print(f"{folder}: {', '.join(files)}")
