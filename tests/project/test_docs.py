"""The manual's examples run, and its links lead somewhere."""

import re
from importlib.resources import files

import pytest
from helpers import REPO

import fastimg

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]
EXAMPLES = [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fastimg.convert(files("fastimg") / "sample" / "fashion-mnist.parquet", "mnist.zarr")
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        text = path.read_text(encoding="utf-8") if anchor else ""
        headings = [
            re.sub(r"[^\w-]", "", line.lower().replace(" ", "-"))
            for line in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings


def test_each_guarantee_names_a_test_that_exists():
    named = re.findall(
        r"`(\w+/test_\w+\.py)(?:::(\w+))?`", (REPO / "docs/reference/guarantees.md").read_text()
    )
    assert len(named) > 10
    for file, test in named:
        assert f"def {test or 'test_'}" in (REPO / "tests" / file).read_text()
