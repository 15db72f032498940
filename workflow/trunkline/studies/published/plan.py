"""The published results need no run, only the tables that ship with Trunkline."""

from trunkline.base import assets
from trunkline.plan.context import Context
from trunkline.plan.section import Section
from trunkline.store.entries import file_digest
from trunkline.studies.published.spec import PublishedStudy


def plan_published(context: Context, study: PublishedStudy) -> Section:
    digests = sorted(map(file_digest, assets.PUBLISHED.glob("*.csv")))
    return Section(runs=[], data={}, rows=[], inputs=digests)
