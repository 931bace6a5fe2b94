import re
from pathlib import Path

from docs import options

ROOT = Path(__file__).parent.parent


def test_the_option_reference_is_current():
    assert options.PAGE.read_text(encoding="utf-8") == options.page(), "run: make docs"


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
