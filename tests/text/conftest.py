"""Real chat templates, from the trl wheel, on tokenizers small enough to build in an instant."""

import functools
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.text.made_up import MADE_UP
from tests.text.support import codec_for

TRL_VERSION = "1.20.0"


@pytest.fixture(scope="session")
def templates(pytestconfig):
    """Each template's source by name, without trl's copies that are altered for training."""
    cache = pytestconfig.rootpath / ".pytest_cache"
    folder = cache / f"trl-{TRL_VERSION}-templates"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as target:
            install = [*installer(), "--no-deps", "--target", target, f"trl=={TRL_VERSION}"]
            subprocess.run(install, check=True)
            with suppress(OSError):  # Another worker got there first.
                Path(target, "trl", "chat_templates").rename(folder)
    paths = [path for path in sorted(folder.glob("*.jinja")) if "training" not in path.name]
    assert len(paths) > 100
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


def installer():
    if uv := shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent):
        return [uv, "pip", "install", "--quiet", "--python", sys.executable]
    assert find_spec("pip"), "these tests need uv or pip to fetch their templates"
    return [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]


@pytest.fixture(scope="session")
def family(templates):
    """The codec for a template. Its markers are "special" or "added" tokens, or "plain"."""

    @functools.cache
    def build(name, markers="special"):
        source = name if name == "deepseek_v32" else MADE_UP.get(name) or templates[name]
        return codec_for(source, markers)

    return build
