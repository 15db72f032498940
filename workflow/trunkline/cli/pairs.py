"""`trunkline pairs`: the statistics of the `oom` section, for anyone's table of paired trials."""

from pathlib import Path
from typing import Annotated

import typer

from trunkline.cli import columns
from trunkline.cli.options import AsJson, print_json


def pairs(
    table: Annotated[Path, typer.Argument(help="A table with a row for each pair.")],
    release: Annotated[str | None, columns.column("Whether the first arm finished.")] = None,
    resident: Annotated[str | None, columns.column("Whether the second arm finished.")] = None,
    configuration: Annotated[
        list[str] | None, columns.column("What the repeats of one set-up share.")
    ] = None,
    where: columns.Where = None,
    ignore: columns.Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Give the statistics of paired OOM trials, with the configuration as the observation."""
    from trunkline.importing.recorded_pairs import recorded_pairs
    from trunkline.report import prose
    from trunkline.studies.oom.statistics import pair_statistics
    from trunkline.studies.oom.words import pair_blocks

    rows = columns.chosen_rows(table, where, ignore)
    found = recorded_pairs(rows, release, resident, configuration or [])
    if as_json:
        print_json(pair_statistics(found))
    else:
        print(*pair_blocks(found, prose.aligned, prose.printable, bold=""), sep="\n\n")
