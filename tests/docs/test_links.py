"""Every relative link of the manual leads to a file, and to a heading in it."""

import re
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, inline_tokens, tokens
from tests.support.studies import ROOT

LINKING = [*PAGES, "resources/published/README.md", "results/README.md"]


def anchors(page):
    """The anchors that GitHub gives a page's headings. A repeated one gets a number."""
    found, names = set(), []
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            name = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            found.add(f"{name}-{names.count(name)}" if name in names else name)
            names.append(name)
    return found


def links(page):
    """Each relative link and picture of a page, as its address, its file and its anchor."""
    for token in inline_tokens(page):
        address = token.attrs.get("href") or token.attrs.get("src")
        parts = urlsplit(address or "")
        if address and not parts.scheme:
            file = (ROOT / page).parent / unquote(parts.path) if parts.path else ROOT / page
            yield address, file.resolve(), parts.fragment


@pytest.mark.parametrize("page", LINKING)
def test_every_link_leads_somewhere(page):
    broken = [
        address
        for address, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {file for _, file, _ in links("README.md")}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in listed] == []


def test_the_pages_that_code_and_studies_cite_exist():
    patterns = ("workflow/**/*.py", "config/**/*.yaml", "profiles/**/*.yaml")
    texts = (path.read_text(encoding="utf-8") for each in patterns for path in ROOT.glob(each))
    cited = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert cited
    assert cited - set(PAGES) == set()
