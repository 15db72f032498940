"""The loss curves of the outside runs that a study lists."""

from pathlib import Path

from trunkline.report.log_figure import draw_logs
from trunkline.report.style import shorten
from trunkline.tables.csvfile import MARK
from trunkline.tables.folder import TableFolder

LONGEST_NAME = 48


def imported_figure(tables: TableFolder, stem: Path) -> None:
    curves = tables("imported_curves").rename(columns={"step": "x"})
    names = curves["run"].map(lambda run: shorten(run, LONGEST_NAME) + MARK)
    draw_logs(curves.assign(run=names), stem)
