"""The manual's Python examples run, and its links lead somewhere."""

import pickle
import re
import shlex

import pytest
import typer

import mlxrt
from mlxrt.cli import app, main, settings
from tests import tiny
from tests.manual import PAGES, ROOT, USER_PAGES, blocks, examples, run_examples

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
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/dev/architecture.md").read_text())
    assert len(named) > 50
    assert not [name for name in named if not any(each.endswith(f"/{name}") for each in files)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_only_flags_that_exist(page):
    text = page.read_text().replace("\\\n", "")
    lines = re.findall(r"(?m)^(?:mlxrt|scripts/run) (\w.*)", "\n".join(blocks(text, "sh")))
    for line in lines + re.findall(r"`mlxrt (\w[^`]*)`", text):
        name, *words = shlex.split(line, comments=True)
        if name != "launch":  # what it does not know is the agent's
            command = typer.main.get_command(app).commands[name]
            known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
            assert {word for word in words if re.match(r"--?\w", word)} <= {*known, "--help"}, line


def test_messages_name_only_commands_that_exist():
    sources = "".join(path.read_text() for path in (ROOT / "mlxrt").rglob("*.py"))
    named = set(re.findall(r"`mlxrt ([a-z]+)", sources))
    assert {"pull", "doctor"} <= named <= set(typer.main.get_command(app).commands)


def test_our_side_of_the_commands_for_newcomers_parses():
    text = (ROOT / "docs/coming-over.md").read_text()
    commands = re.findall(r"`mlxrt (\w+)(.*?)` \|", text)
    assert len(commands) == 10
    for name, words in commands:
        with pytest.raises(SystemExit) as ended:
            main([name, *words.split(), "--help"])
        assert not ended.value.code


def test_the_example_of_settings_is_read(tmp_path, monkeypatch):
    (example,) = blocks((ROOT / "docs/settings.md").read_text(), "toml")
    monkeypatch.setenv("MLXRT_HOME", str(tmp_path))
    (tmp_path / "settings.toml").write_text(example)
    kept = settings.read()
    assert kept.of(kept.aliases["reviewer"], "reviewer")["temperature"] == 0.3
    assert "temperature" not in kept.of(kept.aliases["coder"], "coder")


def test_the_manual_for_users_is_short():
    assert sum(len(page.read_text().split()) for page in USER_PAGES) <= 20_000
