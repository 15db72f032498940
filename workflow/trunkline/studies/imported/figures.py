"""The loss curves of the outside runs that a study lists."""

from pathlib import Path

from trunkline.report.log_figure import draw_logs
from trunkline.report.venue import shown
from trunkline.tables.csvfile import MARK
from trunkline.tables.folder import TableFolder


def imported_figure(tables: TableFolder, stem: Path) -> None:
    curves = tables("imported_curves").rename(columns={"step": "x"})
    draw_logs(curves.assign(run=curves["run"].map(lambda run: shown(run) + MARK)), stem)
