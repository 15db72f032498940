"""The generated page of columns."""

import re

from tests.support.studies import ROOT
from trunkline.studies.kinds import KINDS
from trunkline.studies.reference import TABLES, columns_page, unexplained


def test_the_page_of_columns_is_up_to_date():
    page = (ROOT / "docs/columns.md").read_text(encoding="utf-8")
    assert page == columns_page(), "run `make docs`"


def test_the_page_has_just_the_tables_that_are_written():
    written = {name for kind in KINDS.values() for name in kind.table_names}
    assert set(TABLES) == written | {"provenance", "reproduction"}


def test_every_link_within_the_page_has_its_heading():
    page = columns_page()
    headings = re.findall(r"^#+ (.*)", page, re.MULTILINE)
    anchors = [heading.strip("`").lower().replace(" ", "-") for heading in headings]
    assert len(set(anchors)) == len(anchors)
    assert set(re.findall(r"\]\(#([^)]+)\)", page)) <= set(anchors)


def test_only_a_column_without_a_meaning_is_reported():
    known = ["loss", "optimizer", "weight_decay", "passes_my corpus", "option_x", "partial"]
    assert unexplained("horizon_runs", [*known, "luck", "passes_"]) == ["luck", "passes_"]
    assert unexplained("provenance", ["loss"]) == ["loss"]
