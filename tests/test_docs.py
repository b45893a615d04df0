"""The manual's Python examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import mlxrt
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a server or a vision model, and are run by those rooms' tests.
RUN_ELSEWHERE = {"clients.md", "images.md"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def model():
    with mlxrt.load(tiny.SMOL, progress=False) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_examples_run(page, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"mlxrt": mlxrt, "model": model, "__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_imports():
    assert all(getattr(mlxrt, name).__name__ == name for name in mlxrt.__all__)
