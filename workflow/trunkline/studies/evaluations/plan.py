"""The evaluations' own part of a plan: no runs, and a first look at their items."""

from trunkline.data.items import checked_items, file_rows
from trunkline.plan.context import Context
from trunkline.plan.evaluations import planned_evaluations
from trunkline.plan.section import Section
from trunkline.store.prepared import prepared_meta

# Up to this size, bad items are refused while planning. The job that stores them finds the others.
QUICK_BYTES = 2**25


def plan_evaluations(context: Context, study: object, section: str = "") -> Section:
    evaluations = planned_evaluations(context)
    for evaluation in evaluations.values():
        job = evaluation.items
        is_quick = job and job.files and evaluation.spec.files and job.bytes <= QUICK_BYTES
        if job and is_quick and not prepared_meta(context.store, job.identity):
            fields = job.recipe.choice
            checked_items(
                job.recipe.kind, file_rows(job.files, fields.text_field), fields, job.place
            )
    inputs = [[name, *each.directions] for name, each in evaluations.items()]
    return Section(runs=[], data={}, rows=[], inputs=inputs)
