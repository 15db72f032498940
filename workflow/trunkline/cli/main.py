"""The `trunkline` command: it registers the users' commands, and hidden ones for the rules."""

import io
import sys

import typer

from trunkline.base.errors import exit_on_error
from trunkline.cli import (
    bundle,
    check,
    compare,
    doctor,
    evaluate,
    export,
    fit,
    forecast,
    init,
    logs,
    mix,
    pairs,
    partial,
    plan,
    records,
    replay,
    rows,
    run,
    samples,
    status,
    steps,
    upkeep,
)

app = typer.Typer(
    help="Controlled studies of language-model training. Run a study with `snakemake`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(init.init, init.schema),
    *(plan.plan, check.check, status.status, partial.partial, records.show, records.diff),
    *(upkeep.verify, upkeep.gc, upkeep.forget, fit.fit, replay.replay, pairs.pairs, export.export),
):
    app.command()(command)
app.command()(bundle.bundle)
app.command()(compare.compare)
app.command()(forecast.forecast)
app.command()(mix.mix)
app.command()(evaluate.evaluate)
app.command()(rows.rows)
app.command()(samples.samples)
app.command()(doctor.doctor)
app.command("import")(logs.import_)
app.command()(logs.audit)
app.command()(logs.plot)
# What the rules call.
for step in (
    run.run,
    run.task,
    run.confirm,
    doctor.probe,
    steps.tabulate,
    steps.analyse,
    steps.typeset,
    steps.draw,
    steps.summarize,
    steps.page,
):
    app.command(hidden=True)(step)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A study's names must not end a job on a node whose locale cannot spell them.
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_error():
        app(prog_name="trunkline")
