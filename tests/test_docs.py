import re
from pathlib import Path

import pytest

from docs import options

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_option_reference_is_current():
    assert options.PAGE.read_text(encoding="utf-8") == options.page(), "run: make docs"


def prose(page):
    """Returns the page without its code blocks, in which a comment would look like a heading."""
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Returns the file and the anchor of each local link. The anchor is empty if the link has none."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target, anchor in links(page):
        assert target.exists(), f"{page.name} links to {target}, which does not exist"
        assert not anchor or anchor in anchors(target), (
            f"{page.name} links to a missing heading, {target.name}#{anchor}"
        )


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    assert {page.resolve() for page in manual} <= {target for target, _ in links(readme)}
