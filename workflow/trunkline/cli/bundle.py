"""`trunkline bundle`: pack a study with its records. `bundle/pack.py` does the work."""

from pathlib import Path
from typing import Annotated

import typer

from trunkline.base.errors import InputError, warn
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, print_json, size, study_in_hand
from trunkline.spec.load import parse_overrides
from trunkline.studies.planner import make_plan, study_files
from trunkline.studies.study import study_content


def bundle(
    output: Annotated[Path, typer.Argument(metavar="OUT.zip")],
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_is: Annotated[
        bool, typer.Option("--as-is", help="Pack it even if it holds a path or a secret.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Pack a study with its records, so that it can be redrawn without its corpus or weights."""
    from trunkline.bundle.pack import write_bundle

    if output.suffix.lower() != ".zip":
        raise InputError(f"{output}: a bundle's name must end in .zip")
    if not output.parent.is_dir():
        raise InputError(f"{output}: there is no folder {output.parent}")
    plan = make_plan(*study_in_hand(configfile, config))
    content = study_content(study_files(configfile or []), parse_overrides(config or []))
    names = write_bundle(plan, content, output, as_is)
    runs, written = sum(run.cached for run in plan.runs), output.stat().st_size
    if not plan.is_finished:
        warn(
            "the study is not finished, so only `trunkline partial` can draw this bundle. It has "
            "the stored runs that the study asks for now, and none that a later round may choose."
        )
    if as_json:
        print_json({"bundle": str(output), "bytes": written, "runs": runs, "files": names})
    else:
        print(f"{output}: {runs:,} run(s) in {size(written)}")
