"""What a page of the built site shows."""

from bs4 import BeautifulSoup
from chapters import ROOT, address
from conftest import require


def page_of(chapter):
    page = ROOT / "_docs" / address(chapter)
    require(page.exists(), "needs the site: run .ci/site")
    return BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser").main


def shown_code(chapter):
    """Every block of Python on the chapter's page, folded or not, apart from the package's own source."""
    blocks = page_of(chapter).select("pre.sourceCode.python")
    shown = [block.get_text() for block in blocks if not block.find_parent(class_="exported")]
    # One block needs RecTools. test_environments.py runs it where that is installed.
    return "\n".join(code for code in shown if "class RecToolsSVD" not in code)
