import json
import shutil

import pytest


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A tiny Llama checkpoint that a test may change."""
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.fixture
def edit(folder):
    """Set keys in one of that checkpoint's JSON files."""

    def set_keys(name, **keys):
        file = folder / name
        file.write_text(json.dumps(json.loads(file.read_text()) | keys))

    return set_keys
