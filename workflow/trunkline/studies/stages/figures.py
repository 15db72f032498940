"""The figure that follows each evaluation through the stages.

A winner has the colour of the line that it comes from, until a stage divides that line in several.
"""

from pathlib import Path

from trunkline.report import venue
from trunkline.report.axes import columns, facets, legend, say
from trunkline.report.lettering import SMALL, wrap
from trunkline.report.looks import GREY, Look, distinct_looks
from trunkline.report.marks import INTERVAL, interval_entry
from trunkline.report.style import figure
from trunkline.studies.evaluations.comparison import main_metrics, of_metric
from trunkline.studies.evaluations.figures import metric_label
from trunkline.studies.stages.tables import named
from trunkline.tables.folder import TableFolder

# The room between two lines within one stage, as a share of that between two stages.
APART = 0.07


def stages_figure(tables: TableFolder, stem: Path) -> None:
    table = named(tables("stages"))
    with figure(stem, table=table) as canvas:
        if table.empty:
            say(canvas, 'With "evaluations", this follows each of them through the stages.')
            return
        metrics, stages = main_metrics(table), list(table["stage"].unique())
        lines = [line for line in table["line"].unique() if line]
        looks = distinct_looks(lines or [""])
        looks.setdefault("", Look(GREY))
        across = columns(len(metrics), max(2.2, 0.55 * len(stages)))
        titles = [venue.shown(evaluation) for evaluation, _ in metrics]
        inches = 0.9 * (venue.width() / across - 0.6) / len(stages)
        for panel, measure in zip(
            facets(canvas, titles, across, x="After the stage"), metrics, strict=True
        ):
            rows = of_metric(table, *measure)
            of_stage = rows.groupby("stage")["line"]
            shift = APART * (of_stage.cumcount() - (of_stage.transform("size") - 1) / 2)
            placed = rows.assign(x=rows["stage"].map(stages.index) + shift).to_dict("records")
            by_name = {(row["stage"], row["line"]): row for row in placed}
            for row in placed:
                look, before = (
                    looks[row["line"]],
                    by_name.get((row["from_stage"], row["from_line"])),
                )
                if before:
                    panel.plot(
                        [before["x"], row["x"]], [before["mean"], row["mean"]], **look.stroke
                    )
                panel.vlines(row["x"], row["low"], row["high"], color=look.colour, **INTERVAL)
                panel.plot(row["x"], row["mean"], **look.points)
            panel.set_xticks(
                range(len(stages)), [wrap(venue.shown(s), inches, SMALL) for s in stages]
            )
            panel.set(xlim=(-0.4, len(stages) - 0.6), ylabel=metric_label(rows))
        legend(canvas, [looks[line].entry(venue.shown(line)) for line in lines], "upper")
        legend(canvas, [interval_entry("95% interval, over seeds and items")])
