"""Fixtures for every test."""

import os
import tempfile

import pytest

# Set before mlxrt is imported, which compiles the BLAS bridge into this folder.
_home = tempfile.TemporaryDirectory(prefix="mlxrt-test-")
os.environ["MLXRT_HOME"] = _home.name

from mlxrt.loading import blas  # noqa: E402

blas.bind()  # Before anything imports MLX.

from tests import tiny  # noqa: E402


def pytest_unconfigure():
    _home.cleanup()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`tiny.write_checkpoint`, once for each set of arguments. Copy a folder to change it."""
    folders = {}

    def write(architecture="llama", **options):
        key = repr((architecture, sorted(options.items())))
        if key not in folders:
            folder = tmp_path_factory.mktemp("checkpoint") / f"tiny-{architecture}"
            folders[key] = tiny.write_checkpoint(folder, architecture, **options)
        return folders[key]

    return write
