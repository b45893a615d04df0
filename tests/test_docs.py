"""The manual's Python examples run, and its links lead somewhere."""

import pickle
import re

import pytest

import mlxrt
from mlxrt.cli import main
from tests import tiny
from tests.manual import PAGES, ROOT, examples, run_examples

# These need a server or a vision model, and are run by those rooms' tests.
RUN_ELSEWHERE = {"clients.md", "images.md"}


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
    run_examples(page, {"mlxrt": mlxrt, "model": model})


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


def test_an_error_can_cross_to_another_process():
    error = pickle.loads(pickle.dumps(mlxrt.ContextOverflow(5, 4)))
    assert (type(error), error.tokens, error.limit) == (mlxrt.ContextOverflow, 5, 4)
    assert str(error) == "prompt is too long: 5 tokens > 4 maximum"


def test_the_architecture_names_only_files_that_exist():
    files = [path.as_posix() for path in (ROOT / "mlxrt").rglob("*.py")]
    files += [path.as_posix() for path in (ROOT / "tests").rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 50
    assert not [name for name in named if not any(each.endswith(f"/{name}") for each in files)]


def test_our_side_of_the_commands_for_newcomers_parses():
    text = (ROOT / "docs/coming-over.md").read_text()
    commands = re.findall(r"`mlxrt (\w+)(.*?)` \|", text)
    assert len(commands) == 8
    for name, words in commands:
        with pytest.raises(SystemExit) as ended:
            main([name, *words.split(), "--help"])
        assert not ended.value.code
