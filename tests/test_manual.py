"""The manual's links lead somewhere, and the README leads to every page."""

import re

import pytest

from support.paths import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = sorted((CHECKOUT / "docs").rglob("*.md"))


def prose(page):
    """Without fenced code, where a comment would pass for a heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link or picture."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [README, CHECKOUT / "CHANGELOG.md", *PAGES],
    ids=lambda page: str(page.relative_to(CHECKOUT)),
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readmes_table_lists_every_page():
    listed = re.findall(r"(?m)^\|.*\]\((docs/[^)#]+)\)", prose(README))
    assert PAGES
    assert sorted(CHECKOUT / path for path in listed) == PAGES
