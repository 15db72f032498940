"""The summary's part on all stages. It gives scores, and each stage's own part the verdicts."""

from collections.abc import Iterator

import pandas as pd

from trunkline.report.claims import value_words
from trunkline.report.prose import Answer, NextStep, Tables, escape, listed, table
from trunkline.report.sweeps import at_most
from trunkline.studies.evaluations.comparison import main_metrics, of_metric
from trunkline.studies.evaluations.scored_runs import BASE
from trunkline.studies.stages.tables import named
from trunkline.sweep.measure import TITLES


def _courses(rows: pd.DataFrame) -> Iterator[str]:
    """Follow one metric from the first stage to each winner that no other starts from."""
    by_name = {(row["stage"], row["line"]): row for row in rows.to_dict("records")}
    taken = {(row["from_stage"], row["from_line"]) for row in by_name.values()}
    for key, last in by_name.items():
        course = [last]
        while before := by_name.get((course[0]["from_stage"], course[0]["from_line"])):
            course.insert(0, before)
        if key in taken or len(course) == 1:
            continue
        steps = (
            f"{value_words(row['mean'])} "
            + ("at the start" if row["stage"] == BASE else f"after {escape(row['stage'])}")
            for row in course
        )
        title, whose = escape(TITLES.get(last["metric"], last["metric"])), escape(last["line"])
        subject = f'The {title}{whose and " of "}{whose} on "{escape(last["evaluation"])}"'
        yield f"{subject} is {listed(steps, most=len(course))}."


def stages_section(tables: Tables) -> Iterator[str]:
    stages = named(tables("stages"))
    yield "## All stages"
    if stages.empty:
        yield NextStep("To follow a score through the stages, add an entry to `evaluations`.")
        return
    metrics = main_metrics(stages)
    yield Answer(at_most([each for pair in metrics for each in _courses(of_metric(stages, *pair))]))
    yield "These are the mean scores of each stage's winners, on any fresh seeds that they have."
    means = stages.set_index(["stage", "line", "evaluation", "metric"])["mean"].to_dict()
    winners = stages.drop_duplicates(["stage", "line"]).to_dict("records")
    yield table(
        [
            "stage",
            "line",
            "starts from",
            *(escape(f"{e} ({TITLES.get(m, m)})") for e, m in metrics),
        ],
        (
            [
                *map(
                    escape, (row["stage"], row["line"], f"{row['from_stage']} {row['from_line']}")
                ),
                *(
                    "" if mean is None else value_words(mean)
                    for mean in (means.get((row["stage"], row["line"], *pair)) for pair in metrics)
                ),
            ]
            for row in winners
        ),
    )
