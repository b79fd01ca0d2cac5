"""The Python blocks of each page run, in order, as one program."""

import re

import pytest
from matplotlib import pyplot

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
