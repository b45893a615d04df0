"""Vision checkpoints, and a count of the work that images cause."""

import functools
from collections import Counter

import pytest

from mlxrt.engine import thread
from mlxrt.vision import decoding
from mlxrt.vision.encoder import Encoder
from tests.vision import seeing


@pytest.fixture(scope="session")
def sighted(tmp_path_factory):
    """`seeing.write_checkpoint`, once for each set of arguments. Copy a folder to change it."""

    @functools.cache
    def write(architecture, **settings):
        folder = tmp_path_factory.mktemp("vision") / architecture
        return seeing.write_checkpoint(folder, architecture, **settings)

    return write


@pytest.fixture
def work(monkeypatch):
    """How often an image has been through "decode", and through the tower's "encode"."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments):
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(decoding, "decode")
    count(Encoder, "encode")
    return counts


@pytest.fixture
def instant_tasks(monkeypatch):
    """Towers seem to take no time, so their requests keep up with those that have no image."""
    monkeypatch.setattr(thread, "clock", lambda: 0)
