"""The Python blocks of each page run, in order, as one program."""

import re

import pytest
from matplotlib import pyplot

import jaxcox
from tests.support import HERE

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [HERE.parent / "README.md", *sorted((HERE.parent / "docs").glob("*.md"))]


@pytest.mark.filterwarnings("ignore::jaxcox.DataWarning", "ignore::jaxcox.ConvergenceWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), names)
    pyplot.close("all")
    assert "jaxcox" in names


def test_the_api_page_has_every_public_name():
    words = set(re.findall(r"\w+", (HERE.parent / "docs" / "api.md").read_text("utf-8")))
    assert [name for name in jaxcox.__all__ if name not in words or not getattr(jaxcox, name)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
