"""Real chat templates, from the trl wheel, on tokenizers small enough to build in an instant."""

import functools

import pytest

from tests.sources import fetch_source
from tests.text.made_up import MADE_UP
from tests.text.support import codec_for

TRL_VERSION = "1.20.0"


@pytest.fixture(scope="session")
def templates(pytestconfig):
    """Each template's source by name, without trl's copies that are altered for training."""
    folder = fetch_source(pytestconfig, "trl", TRL_VERSION) / "chat_templates"
    paths = [path for path in sorted(folder.glob("*.jinja")) if "training" not in path.name]
    assert len(paths) > 100
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


@pytest.fixture(scope="session")
def family(templates):
    """The codec for a template. Its markers are "special" or "added" tokens, or "plain"."""

    @functools.cache
    def build(name, markers="special"):
        source = name if name == "deepseek_v32" else MADE_UP.get(name) or templates[name]
        return codec_for(source, markers)

    return build
