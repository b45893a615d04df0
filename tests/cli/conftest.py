"""Ways to run the command: in this process, and on a terminal."""

import io
import os
import sys
from types import SimpleNamespace

import pytest

import mlxrt
from mlxrt.cli import main
from mlxrt.system import paths
from tests.cli.support import Terminal
from tests.server.pickling import PicklingLoader
from tests.server.steering import write_thinker


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty data folder for each test. The cache stays shared, as it is slow to make."""
    home = tmp_path / "home"
    home.mkdir()
    paths.cache_dir().mkdir(parents=True, exist_ok=True)
    (home / "cache").symlink_to(paths.cache_dir())
    monkeypatch.setenv("MLXRT_HOME", str(home))
    monkeypatch.setenv("TERM", "xterm-256color")
    for name in ("NO_COLOR", "COLUMNS", "LINES"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=b"", terminal=False, typed=False):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            patch.setattr(sys.stdin, "isatty", lambda: typed)
            patch.setattr(sys.stdout, "isatty", lambda: terminal)
            patch.setattr(sys.stderr, "isatty", lambda: terminal)
            patch.setattr("mlxrt.worker.supervisor.Supervisor", PicklingLoader)
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit.value.code, out=out, err=err)

    return run


@pytest.fixture
def terminal():
    opened = []

    def start(*arguments):
        opened.append(Terminal([sys.executable, "-m", "mlxrt", *map(os.fspath, arguments)]))
        return opened[-1]

    yield start
    for each in opened:
        each.child.close(force=True)


@pytest.fixture(scope="module")
def model(checkpoint):
    with mlxrt.load(checkpoint()) as loaded:
        yield loaded


@pytest.fixture
def thinker(checkpoint, tmp_path):
    return write_thinker(checkpoint(), tmp_path / "thinker")
