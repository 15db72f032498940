"""`trunkline import`, `audit` and `plot`: any tool's logs as a table, a verdict or a figure.

All three take files, folders or the identities of stored runs, and read them into the same logged
runs. `importing/logs/` has the readers, and `report/` the checks and the figure.
"""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trunkline.base.errors import InputError, warn
from trunkline.cli.options import (
    AsJson,
    ConfigFiles,
    Overrides,
    chosen_study,
    only_match,
    print_json,
    writing_figure,
)
from trunkline.spec.base import unknown_key
from trunkline.spec.figures import FigureOptions
from trunkline.store.store import Store

if TYPE_CHECKING:
    from trunkline.importing.logs.runs import LoggedRun

Logs = Annotated[
    list[Path], typer.Argument(metavar="LOG...", help="Files, folders, or stored runs' identities.")
]
Patterns = Annotated[
    list[str] | None,
    typer.Option(
        "--pattern",
        metavar="REGEX",
        help="For an unknown format: a line's form, with a named group for step and each metric.",
    ),
]
Step = Annotated[
    str | None,
    typer.Option(metavar="NAME", help='The number that is the step. "none" counts the points.'),
]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A metric or a column to leave out.")
]
MOST_LISTED = 40
IDENTITY = re.compile(r"[0-9a-fA-F]{4,64}")


def _read(
    logs: list[Path],
    patterns: list[str] | None,
    step: str | None,
    ignore: list[str] | None,
    configfile: list[Path] | None,
    config: list[str] | None,
) -> "list[LoggedRun]":
    """Read the runs in these logs. A hexadecimal name that is no file stands for a stored run."""
    from trunkline.importing.logs.patterned import compiled
    from trunkline.importing.logs.read import read_logs
    from trunkline.importing.logs.runs import Reading

    names = [str(log) for log in logs if IDENTITY.fullmatch(str(log)) and not log.exists()]
    paths = [log for log in logs if str(log) not in names]
    runs = read_logs(paths, Reading(compiled(patterns or [], "--pattern"), step, ignore or []))
    if not names:
        return runs
    from trunkline.studies.stored_logs import stored_runs

    store = Store(chosen_study(configfile, config)[0].store_path)
    for name in names:
        identity = only_match(name, store.identities())
        found = list(stored_runs(store, store.read(identity))) if identity else []
        if not any(run.metrics for run in found):
            raise InputError(f"{name}: this is no file, and no run with a log in {store.root}")
        runs += [run for run in found if run.metrics]
    return runs


def import_(
    logs: Logs,
    pattern: Patterns = None,
    step: Step = None,
    ignore: Ignore = None,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Print any tool's logs as one CSV: run, attempt, step, metric, value."""
    from trunkline.importing.logs.tidy import csv_parts

    runs = _read(logs, pattern, step, ignore, configfile, config)
    if not as_json:
        sys.stdout.writelines(csv_parts(runs))
        return
    listed = [
        {"run": run.name, "metric": name}
        | {
            key: column.tolist()
            for key, column in zip(("attempt", "step", "value"), points, strict=True)
        }
        for run in runs
        for name, points in run.metrics.items()
    ]
    print_json({"series": listed})


def audit(
    logs: Logs,
    pattern: Patterns = None,
    step: Step = None,
    ignore: Ignore = None,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Say which runs cannot be trusted, and why. Exits with 1 on an error or a warning."""
    from trunkline.report import audit as checks
    from trunkline.report.prose import aligned, count, number, printable

    runs = _read(logs, pattern, step, ignore, configfile, config)
    findings, rows = checks.audit(runs), list(map(checks.overview, runs))
    serious = sum(finding.severity != "note" for finding in findings)
    if as_json:
        print_json({"findings": [finding._asdict() for finding in findings], "runs": rows})
    else:
        lines = (
            [printable(row["run"]), *(f"{row[key]:,}" for key in ("last_step", "losses"))]
            + [number(row[key], ".4f") for key in ("tail_loss", "val_loss")]
            for row in rows[:MOST_LISTED]
        )
        print(aligned(["run", "last step", "losses", "tail mean", "validation"], lines))
        print(f"and {len(rows) - MOST_LISTED:,} more\n" if len(rows) > MOST_LISTED else "")
        for run, check, severity, message in findings:
            print(printable(f"{severity}: {run}: {message} [{check}]"))
        verdict = f"{count(serious, 'finding')} to look into" if serious else "no error or warning"
        print(f"{count(len(runs), 'run')} checked: {verdict}")
    if serious:
        raise typer.Exit(1)


def plot(
    logs: Logs,
    output: Annotated[Path, typer.Option("--output", "-o", help="Written as PDF and as PNG.")],
    metric: Annotated[
        list[str] | None, typer.Option(help="A panel. Without any, the losses.", show_default=False)
    ] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Against tokens, not steps.")] = False,
    log_x: Annotated[bool, typer.Option("--log-x", help="On a logarithmic axis.")] = False,
    smooth: Annotated[int, typer.Option(min=1, help="Average over this many points.")] = 1,
    pattern: Patterns = None,
    step: Step = None,
    ignore: Ignore = None,
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Draw the loss curves of any tool's logs."""
    from trunkline.importing.logs.tidy import drawn_curves
    from trunkline.report.log_figure import draw_logs
    from trunkline.report.venue import Venue, drawing_for
    from trunkline.tables.folder import TableFolder

    with writing_figure("--output", output):
        runs = _read(logs, pattern, step, ignore, configfile, config)
        known = list(dict.fromkeys(name for run in runs for name in run.metrics))
        unknown = [name for name in metric or () if name not in known]
        if unknown:
            raise InputError(f"--metric: {unknown_key(unknown[0], known)}")
        # A sweep's rows are single points, which only tokens set apart.
        tokens = tokens or all(run.settings and "tokens" in run.metrics for run in runs)
        looks, options = {}, FigureOptions()
        if any(IDENTITY.fullmatch(str(log)) and not log.exists() for log in logs):
            from trunkline.studies.stored_logs import as_in_the_study

            study, _ = chosen_study(configfile, config)
            options = study.figures
            with drawing_for(Venue(options)):
                looks = as_in_the_study(runs, TableFolder(study.results_path))
        curves = drawn_curves(runs, metric or (), tokens, smooth)
        drawn = curves["run"].unique().tolist()
        if not drawn:
            lacking = "running count of tokens" if tokens else "loss. Name a --metric"
            raise InputError(f"{logs[0]}: no run has a {lacking}. It has: {', '.join(known[:30])}.")
        if len(drawn) < len(runs):
            warn(f"{len(runs) - len(drawn):,} of {len(runs):,} runs have nothing to draw")
        with drawing_for(Venue(options)):
            draw_logs(curves, output, "Training tokens" if tokens else "Step", log_x, looks)
    if as_json:
        print_json({"runs": drawn, "files": [str(output.with_suffix(s)) for s in (".pdf", ".png")]})
